// Products with a single token. Memory limits them, so they read a matrix from end to end, in a few streams. Each sum
// is still taken chunk by chunk, so it has the same bits as when other tokens come along.
#pragma once

#include "cpu/kernels/projection/dot.h"

namespace attnkit::cpu::ATTNKIT_ISA::one_token {

template <int kLines>
ATTNKIT_INLINE void prefetch_on(const char*& ahead) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kLines; ++i, ahead += kLineBytes) prefetch<Level::kFirst>(ahead);
}

// Zen 5 loses bandwidth to more than two streams, and with 4 lanes there are no registers for more.
constexpr int kStreams = kHasPairDot || kLanes == 4 ? 2 : 4;

// For tiles whose steps are a cache line each. One stream cannot keep enough lines in flight, so several advance
// together, and they also hide the latency of each other's sums.
template <DType kType, int kTiles>
[[gnu::noinline]] void multiply_together(const char* tiles, int64_t tile_stride, const char* token, int steps,
                                         uint32_t* totals) {
  using Step = Dot<kType>;
  constexpr int kVectors = kTileRows / kLanes;
  constexpr int kLead = 12 * kLineBytes;
  for (int first = 0; first < steps; first += kChunkSteps) {
    typename Step::Sums sums[kTiles * kVectors] = {};
    for (int left = min_of(steps - first, kChunkSteps); left > 0;
         --left, tiles += kLineBytes, token += 4 * Step::kParts) {
      ATTNKIT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) prefetch<Level::kFirst>(tiles + tile * tile_stride + kLead);
      ATTNKIT_UNROLL
      for (int i = 0; i < kTiles * kVectors; ++i) {
        const char* at = tiles + i / kVectors * tile_stride + i % kVectors * kVectorBytes;
        ATTNKIT_UNROLL
        for (int part = 0; part < Step::kParts; ++part) {
          sums[i] = Step::add(Step::weights(at, part), splat(load_as<uint32_t>(token + 4 * part)), sums[i]);
        }
      }
    }
    ATTNKIT_UNROLL
    for (int i = 0; i < kTiles * kVectors; ++i) {
      uint32_t* total = totals + i * kLanes;
      const auto sum = Step::finish(sums[i]);
      store_as(total, first == 0 ? sum : sum + load_as<typename Step::Sums>(total));
    }
  }
}

inline bool takes_tiles(const Matrix& matrix) {
  return matrix.tiled && tile_columns(matrix.dtype) * size_of(matrix.dtype) == 4;
}

inline void multiply_tiles(const Matrix& matrix, int head, int row, int rows, const char* token, uint32_t* totals) {
  const int steps = ceil_div(matrix.columns, tile_columns(matrix.dtype));
  with_type(matrix.dtype, [&]<DType kType>() {
    if constexpr (Dot<kType>::kLaneBytes == 4) {
      for (int r = 0; r < rows;) {
        const bool together = rows - r > (kStreams - 1) * kTileRows;
        const auto multiply = together ? multiply_together<kType, kStreams> : multiply_together<kType, 1>;
        multiply(matrix.at(head, row + r, 0), matrix.row.outer, token, steps, totals + r);
        r += (together ? kStreams : 1) * kTileRows;
      }
    }
  });
}

// ---- Absorption, whose matrix is transposed: a column lies in one piece

constexpr int kTurnColumns = 8;
// How far the prefetches lead. Both this much and what is being read fit the first-level cache.
constexpr int kLeadBytes = 16 << 10;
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
    Floats factors[kTurnColumns];
    ATTNKIT_UNROLL
    for (int c = 0; c < kTurnColumns; ++c) {
      factors[c] = broadcast(token + 4 * (kHasPairDot ? (first + c) / 2 : first + c));
    }
    for (int64_t r = 0; r < rows; r += kLanes) {
      prefetch_on<kTurnColumns * kLanes * 2 / kLineBytes>(ahead);
      Floats sums = first == 0 ? Floats{} : load(totals + r);
      ATTNKIT_UNROLL
      for (int c = 0; c < kTurnColumns; c += 2) {
        const Words even = load_uint16(columns + c * stride + 2 * r);
        const Words odd = load_uint16(columns + (c + 1) * stride + 2 * r) << 16;
        if constexpr (kHasPairDot) {
          sums = dot_pairs(even | odd, bits_as<Words>(factors[c]), sums);
        } else {
          sums = multiply_add(low_halves(even), factors[c], sums);
          sums = multiply_add(bits_as<Floats>(odd), factors[c + 1], sums);
        }
      }
      store(totals + r, sums);
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::one_token
