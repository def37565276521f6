// Products for slices of four rows, as in GQA decode. Memory limits them, so they convert codes in registers as they
// come from the cache. The lanes hold channels.
#pragma once

#include "cpu/kernels/attention/products.h"

namespace attnkit::cpu::ATTNKIT_ISA::narrow {

constexpr int kRows = 4;
constexpr int kTile = 32;

// A vector of scores holds all the rows of this many keys.
constexpr int kKeysPerVector = kLanes / kRows;

constexpr int key_of_lane(int lane) { return lane / kRows; }

// A number for each key, laid out like the scores.
ATTNKIT_INLINE Floats spread(const float* per_key) {
  const Floats keys = load(per_key);
  return shuffle<key_of_lane>(keys, keys);
}

// As many lines as a turn of a loop consumes.
constexpr int lines_in(int bytes) { return ceil_div(bytes, int{kCacheLine}); }

// The queries are [vector][row][lane].
template <DType kType, Scales kScales, Operands kOperands>
void score(const ScoreStep& step, Prefetches& pending) {
  constexpr int kKeys = kPanel;
  constexpr int kStride = kOperands == Operands::kShorts ? 2 : 1;
  const Codes& keys = step.keys;
  const int vectors = keys.width / kLanes;
  const Floats row_scales = load(step.row_scales);
  Prefetches prefetches = pending;
  for (int first = 0; first < step.count; first += kKeys) {
    const char* rows[kKeys];
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) rows[key] = keys.row(first + key);
    SumsOf<kOperands> sums[kKeys * kRows] = {};
    int v = 0;
    do {
      prefetches.issue<lines_in(kKeys * kStride * kLanes * kSizeOf<kType>)>();
      const int64_t offset = keys.vector_offsets[v];
      Floats queries[kRows];
      ATTNKIT_UNROLL
      for (int row = 0; row < kRows; ++row) queries[row] = load(step.queries + (v * kRows + row) * kLanes);
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const Floats channels = kOperands == Operands::kShorts
                                    ? bits_as<Floats>(load_int8_as_shorts(rows[key] + offset))
                                    : keys.scaled<kType, kScales == Scales::kPerChannel>(rows[key] + offset, v);
        ATTNKIT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[key * kRows + row] = accumulate<kOperands>(channels, queries[row], sums[key * kRows + row]);
        }
      }
    } while ((v += kStride) < vectors);
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; key += kKeysPerVector) {
      Floats dots = to_floats(sum_each(sums + key * kRows));
      if constexpr (kScales == Scales::kPerKey) dots *= spread(keys.key_scales + first + key);
      float* at = step.scores + (first + key) * kRows;
      store(at, multiply_add(dots, row_scales, step.first ? Floats{} : load(at)));
    }
  }
  pending = prefetches;
}

inline void score(Operands operands, const ScoreStep& step, Prefetches& pending) {
  if (operands == Operands::kShorts) return score<DType::kInt8, Scales::kPerKey, Operands::kShorts>(step, pending);
  with_format(step.keys.type, step.keys.scales,
              [&]<DType kType, Scales kScales>() { score<kType, kScales, Operands::kFloats>(step, pending); });
}

template <DType kType, Scales kScales, int kVectors>
ATTNKIT_INLINE void weigh_panel(const ValueStep& step, const float* weights, int first, Prefetches& prefetches) {
  const Codes& values = step.values;
  int64_t offsets[kVectors];
  ATTNKIT_UNROLL
  for (int v = 0; v < kVectors; ++v) offsets[v] = values.head_offset + values.vector_offsets[first + v];
  Floats sums[kRows][kVectors] = {};
  int key = 0;
  do {
    prefetches.issue<lines_in(kVectors * kLanes * kSizeOf<kType>)>();
    Floats channels[kVectors];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      channels[v] = values.scaled<kType, kScales == Scales::kPerChannel>(values.rows[key] + offsets[v], first + v);
    }
    ATTNKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats weight = splat(weights[key * kRows + row]);
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(weight, channels[v], sums[row][v]);
    }
  } while (++key < step.count);
  add_to_sums(sums, step.corrections, step.sums + first * kLanes);
}

template <DType kType, Scales kScales>
void weigh(const ValueStep& step, Prefetches& pending) {
  const float* weights = step.weights;
  alignas(kCacheLine) float scaled[kTile * kRows];
  if constexpr (kScales == Scales::kPerKey) {
    for (int key = 0; key < step.count; key += kKeysPerVector) {
      store(scaled + key * kRows, load(weights + key * kRows) * spread(step.values.key_scales + key));
    }
    weights = scaled;
  }
  Prefetches prefetches = pending;
  const int vectors = step.values.width / kLanes;
  int v = 0;
  for (; v + kPanel <= vectors; v += kPanel) weigh_panel<kType, kScales, kPanel>(step, weights, v, prefetches);
  for (; v < vectors; ++v) weigh_panel<kType, kScales, 1>(step, weights, v, prefetches);
  pending = prefetches;
}

inline void weigh(const ValueStep& step, Prefetches& pending) {
  with_format(step.values.type, step.values.scales,
              [&]<DType kType, Scales kScales>() { weigh<kType, kScales>(step, pending); });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::narrow
