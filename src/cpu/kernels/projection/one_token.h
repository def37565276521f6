// Products with a single token. Memory limits them, so they read a matrix from end to end, as one stream. Each sum is
// still taken chunk by chunk, so it has the same bits as when other tokens come along.
#pragma once

#include "cpu/kernels/projection/dot.h"

namespace attnkit::cpu::ATTNKIT_ISA::one_token {

// How far the prefetches lead. Both this much and what is being read fit the first-level cache.
constexpr int kLeadBytes = 16 << 10;

template <int kLines>
ATTNKIT_INLINE void prefetch_on(const char*& ahead) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kLines; ++i, ahead += kLineBytes) prefetch<Level::kFirst>(ahead);
}

// Adds kChunks adjacent chunks of a tile to its sums. They advance together, which hides the latency of each.
template <DType kType, int kChunks>
ATTNKIT_INLINE void add_chunks(const char* tile, const char* token, int64_t first, int steps, uint32_t* totals) {
  using Step = Dot<kType>;
  constexpr int kVectors = kTileRows / kLanes;
  typename Step::Sums sums[kChunks][kVectors] = {};
  const char* ahead = tile + first * kLineBytes + kLeadBytes;
  for (int64_t step = first; step < first + steps; ++step) {
    prefetch_on<kChunks>(ahead);
    ATTNKIT_UNROLL
    for (int i = 0; i < kChunks * Step::kParts; ++i) {
      const int chunk = i / Step::kParts;
      const int part = i % Step::kParts;
      const int64_t at = step + chunk * kChunkSteps;
      const Words column = splat(load_as<uint32_t>(token + (at * Step::kParts + part) * 4));
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[chunk][v] =
            Step::add(Step::weights(tile + at * kLineBytes + v * kVectorBytes, part), column, sums[chunk][v]);
      }
    }
  }
  ATTNKIT_UNROLL
  for (int i = 0; i < kChunks * kVectors; ++i) {
    const auto sum = sums[i / kVectors][i % kVectors];
    uint32_t* total = totals + i % kVectors * kLanes;
    store_as(total, first == 0 && i < kVectors ? sum : sum + load_as<typename Step::Sums>(total));
  }
}

// For a tile whose steps are a cache line each.
template <DType kType>
void multiply_tile(const char* tile, const char* token, int steps, uint32_t* totals) {
  constexpr int kChunks = min_of(kLanes / 2, 4);
  int first = 0;
  for (; first + kChunks * kChunkSteps <= steps; first += kChunks * kChunkSteps) {
    add_chunks<kType, kChunks>(tile, token, first, kChunkSteps, totals);
  }
  for (; first + 2 * kChunkSteps <= steps; first += 2 * kChunkSteps) {
    add_chunks<kType, 2>(tile, token, first, kChunkSteps, totals);
  }
  for (; first < steps; first += kChunkSteps) {
    add_chunks<kType, 1>(tile, token, first, min_of(steps - first, kChunkSteps), totals);
  }
}

inline bool takes_tiles(const Matrix& matrix) {
  return matrix.tiled && tile_columns(matrix.dtype) * size_of(matrix.dtype) == 4;
}

inline void multiply_tiles(const Matrix& matrix, int head, int row, int rows, const char* token, uint32_t* totals) {
  const int steps = ceil_div(matrix.columns, tile_columns(matrix.dtype));
  with_type(matrix.dtype, [&]<DType kType>() {
    if constexpr (Dot<kType>::kLaneBytes == 4) {
      for (int r = 0; r < rows; r += kTileRows) {
        multiply_tile<kType>(matrix.at(head, row + r, 0), token, steps, totals + r);
      }
    }
  });
}

// ---- Absorption, whose matrix is transposed: a column lies in one piece

constexpr int kTurnColumns = 8;
constexpr int kMostRows = kPanelRows * kChunkSteps;

inline bool takes_columns(const Matrix& matrix, int rows) {
  return !matrix.tiled && matrix.dtype == DType::kBFloat16 && matrix.row.linear() && matrix.row.inner == 2 &&
         matrix.column.linear() && rows % kTileRows == 0 && rows <= kMostRows && matrix.columns % kTurnColumns == 0 &&
         matrix.columns <= 2 * kChunkSteps;
}

inline void multiply_columns(const Matrix& matrix, int head, int row, int rows, const char* token, uint32_t* totals) {
  const int64_t stride = matrix.column.inner;
  const char* columns = matrix.at(head, row, 0);
  const char* ahead = columns;
  while (ahead < columns + kTurnColumns * stride && ahead < columns + kLeadBytes) prefetch_on<4>(ahead);
  for (int first = 0, end = matrix.columns; first < end; first += kTurnColumns, columns += kTurnColumns * stride) {
    for (int64_t r = 0; r < rows; r += kLanes) {
      prefetch_on<kTurnColumns * kLanes * 2 / kLineBytes>(ahead);
      Floats sums = first == 0 ? Floats{} : load(totals + r);
      ATTNKIT_UNROLL
      for (int c = 0; c < kTurnColumns; c += 2) {
        const Words even = load_uint16(columns + c * stride + 2 * r);
        const Words odd = load_uint16(columns + (c + 1) * stride + 2 * r) << 16;
        if constexpr (kHasPairDot) {
          sums = dot_pairs(even | odd, bits_as<Words>(broadcast(token + 2 * (first + c))), sums);
        } else {
          sums = multiply_add(low_halves(even), broadcast(token + 4 * (first + c)), sums);
          sums = multiply_add(bits_as<Floats>(odd), broadcast(token + 4 * (first + c + 1)), sums);
        }
      }
      store(totals + r, sums);
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::one_token
