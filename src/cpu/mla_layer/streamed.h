// Products with a few tokens. Memory limits them, so they read a matrix from end to end, in a few streams. Each sum is
// still taken chunk by chunk, so it has the same bits as when more tokens come along.
#pragma once

#include "cpu/mla_layer/dot.h"

namespace attnkit::cpu::ATTNKIT_ISA::streamed {

// Some rows of a head's matrix, times all the tokens.
struct Job {
  const Linear& linear;
  int head;
  int row;
  const TokenRows& operands;
  uint32_t* totals;  // [token][kPanelRows], at the first row
};

template <class Running, int kTokens, int kVectors>
ATTNKIT_INLINE void close_groups(Running (&sums)[kTokens][kVectors], int steps_done) {
  if constexpr (Running::kGroup > 0) {
    if (steps_done % Running::kGroup != 0) return;
    ATTNKIT_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) sums[i / kVectors][i % kVectors].close_group();
  }
}

// ---- Tiles

// Sums in groups take more registers and more arithmetic, and the engine for which they stand in is the sooner ahead.
template <DType kType>
constexpr int kMostTileTokens = Dot<kType>::Running::kGroup > 0 ? 3 : min_of(kSumRegisters / kTileVectors, 6);

// One stream cannot keep enough lines in flight, so several tiles advance together, as far as registers allow. They
// also hide the latency of each other's sums. Zen 5 loses bandwidth to more than two.
constexpr int tiles_for(int sums) {
  if (4 * sums <= kRegisters / 2 && !kHasPairDot && kLanes > 4) return 4;
  return 2 * sums <= kSumRegisters ? 2 : 1;
}

template <DType kType, int kTokens, int kTiles>
[[gnu::noinline]] void multiply_tiles(const Job& job) {
  using Step = Dot<kType>;
  constexpr int kStepBytes = kTileRows * Step::kLaneBytes;
  constexpr int kLineSteps = kLineBytes / kStepBytes;  // a tiled matrix is whole lines
  constexpr int kLead = 12 * kLineBytes;
  const Matrix& matrix = job.linear.weight;
  const int steps = matrix.columns / tile_columns(kType);
  const int64_t tile_stride = matrix.row.outer;
  const int64_t pitch = job.operands.pitch;
  const char* tiles = matrix.at(job.head, job.row, 0);
  const char* operands = job.operands.row(0);
  float scales[kTiles * kTileRows];
  for (int first = 0; first < steps; first += kChunkSteps) {
    if constexpr (kType == DType::kFloat8E4M3) update_scales(job.linear, job.row, kTiles * kTileRows, first, scales);
    typename Step::Running sums[kTokens][kTiles * kTileVectors] = {};
    const int chunk_steps = min_of(steps - first, kChunkSteps);
    for (int left = chunk_steps; left > 0; left -= kLineSteps, tiles += kLineBytes) {
      close_groups(sums, chunk_steps - left);
      ATTNKIT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) prefetch<Level::kFirst>(tiles + tile * tile_stride + kLead);
      ATTNKIT_UNROLL
      for (int i = 0; i < kLineSteps * Step::kParts; ++i, operands += 4) {
        ATTNKIT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const char* step = tiles + tile * tile_stride + i / Step::kParts * kStepBytes;
          Words weights[kTileVectors];
          ATTNKIT_UNROLL
          for (int v = 0; v < kTileVectors; ++v) weights[v] = Step::part_of(Step::lanes(step, v), i % Step::kParts);
          ATTNKIT_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            const Words token = splat(load_as<uint32_t>(operands + t * pitch));
            ATTNKIT_UNROLL
            for (int v = 0; v < kTileVectors; ++v) sums[t][tile * kTileVectors + v].add(weights[v], token);
          }
        }
        if constexpr (kTokens > 2) forget_loads();
      }
    }
    add_chunk<kType>(sums, scales, first == 0, job.totals);
  }
}

// ---- Rows that each lie in one piece, as in a checkpoint

// The sums share the registers with a square of weights.
constexpr int kMostRowTokens = kMostTileTokens<DType::kFloat32> / 2;

inline bool takes_rows(const Matrix& matrix, int rows) {
  return matrix.row.linear() && rows % kTileRows == 0 && matrix.column.linear() &&
         matrix.column.inner == size_of(matrix.dtype) && matrix.columns % (kTileRows * tile_columns(matrix.dtype)) == 0;
}

// Adds the products of kLanes rows and as many steps: the given vector of the sixteen steps from `row` on.
template <DType kType, int kTokens>
ATTNKIT_INLINE void add_square(const char* row, int64_t stride, int vector, const char* operands, int64_t pitch,
                               typename Dot<kType>::Running (&sums)[kTokens][kTileVectors], int own) {
  using Step = Dot<kType>;
  Words square[kLanes];
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i, row = opaque(row + stride)) square[i] = Step::lanes(row, vector);
  transpose(square);
  operands += vector * kVectorBytes * Step::kParts;
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes * Step::kParts; ++i, operands += 4) {
    const Words weights = Step::part_of(square[i / Step::kParts], i % Step::kParts);
    ATTNKIT_UNROLL
    for (int t = 0; t < kTokens; ++t) sums[t][own].add(weights, splat(load_as<uint32_t>(operands + t * pitch)));
  }
  forget_loads();
}

// Sixteen rows, sixteen steps at a turn. They become a tile in registers.
template <DType kType, int kTokens>
[[gnu::noinline]] void multiply_rows(const Job& job) {
  using Step = Dot<kType>;
  constexpr int kTurnBytes = kTileRows * Step::kLaneBytes;
  constexpr int kTurnLines = kTileRows * kTurnBytes / kLineBytes;
  constexpr int kLead = 4 * kLineBytes;
  const Matrix& matrix = job.linear.weight;
  const int steps = matrix.columns / tile_columns(kType);
  const int64_t row_bytes = int64_t{steps} * Step::kLaneBytes;
  const int64_t stride = matrix.row.inner;
  const int64_t pitch = job.operands.pitch;
  const char* rows = matrix.at(job.head, job.row, 0);
  const char* operands = job.operands.row(0);
  float scales[kTileRows];
  int64_t at = 0;
  for (int first = 0; first < steps; first += kChunkSteps) {
    if constexpr (kType == DType::kFloat8E4M3) update_scales(job.linear, job.row, kTileRows, first, scales);
    typename Step::Running sums[kTokens][kTileVectors] = {};
    for (int left = min_of(steps - first, kChunkSteps); left > 0; left -= kTileRows, at += kTurnBytes) {
      // Rows that take several turns over a line also take turns to ask for one. Near their end, the next sixteen do.
      const char* ahead = rows + at + kLead + at % kLineBytes / kTurnBytes * kTurnLines * stride;
      if (at + kLead >= row_bytes) ahead += kTileRows * stride - row_bytes;
      ATTNKIT_UNROLL
      for (int i = 0; i < kTurnLines; ++i, ahead = opaque(ahead + stride)) prefetch<Level::kFirst>(ahead);
      ATTNKIT_UNROLL
      for (int i = 0; i < kTileVectors * kTileVectors; ++i) {
        const int v = i % kTileVectors;
        add_square<kType>(rows + at + v * kLanes * stride, stride, i / kTileVectors, operands, pitch, sums, v);
      }
      operands += 4 * kTileRows * Step::kParts;
      close_groups(sums, kTileRows);
    }
    add_chunk<kType>(sums, scales, first == 0, job.totals);
  }
}

// ---- A panel of either

inline bool takes(const Matrix& matrix, int rows, int tokens) {
  return with_type(matrix.dtype, [&]<DType kType>() {
    if (!Dot<kType>::Running::matches_engine()) return false;
    return matrix.tiled ? tokens <= kMostTileTokens<kType> : tokens <= kMostRowTokens && takes_rows(matrix, rows);
  });
}

inline void multiply_panel(Job job, int rows, int tokens) {
  const Matrix& matrix = job.linear.weight;
  for (const int end = job.row + rows; job.row < end;) {
    int tiles = 1;
    with_type(matrix.dtype, [&]<DType kType>() {
      if (matrix.tiled) {
        with_count<kMostTileTokens<kType>>(tokens, [&]<int kTokens>() {
          constexpr int kTiles = tiles_for(kTokens * kTileVectors * Dot<kType>::Running::kVectors);
          if (end - job.row <= (kTiles - 1) * kTileRows) return multiply_tiles<kType, kTokens, 1>(job);
          multiply_tiles<kType, kTokens, kTiles>(job);
          tiles = kTiles;
        });
      } else {
        with_count<kMostRowTokens>(tokens, [&]<int kTokens>() { multiply_rows<kType, kTokens>(job); });
      }
    });
    job.row += tiles * kTileRows;
    job.totals += tiles * kTileRows;
  }
}

// ---- Absorption, whose matrix is transposed: a column lies in one piece

constexpr int kTurnColumns = 8;
// How far the prefetches lead. Both this much and what is being read fit the first-level cache.
constexpr int kLeadBytes = 16 << 10;
// Each token makes a pass of its own, the second from the cache.
constexpr int kMostColumnTokens = 2;
constexpr int kMostRows = kPanelRows * kChunkSteps / kMostColumnTokens;

template <int kLines>
ATTNKIT_INLINE void prefetch_on(const char*& ahead) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kLines; ++i, ahead += kLineBytes) prefetch<Level::kFirst>(ahead);
}

inline bool takes_columns(const Matrix& matrix, int rows, int tokens) {
  if (Dot<DType::kBFloat16>::Running::kGroup > 0) return false;  // a group would be too many columns at once
  return tokens <= kMostColumnTokens && !matrix.tiled && matrix.dtype == DType::kBFloat16 && matrix.row.linear() &&
         matrix.row.inner == 2 && matrix.column.linear() && rows % kTileRows == 0 && rows <= kMostRows &&
         matrix.columns % kTurnColumns == 0 && matrix.columns <= 2 * kChunkSteps;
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

}  // namespace attnkit::cpu::ATTNKIT_ISA::streamed
