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

// The queries are [vector][row][lane], with room for floats whatever their operands.
template <class Reader, Operands kOperands>
void score(const ScoreStep& step, Prefetches& pending) {
  constexpr int kKeys = kPanel;
  constexpr int kVectors = kOperands == Operands::kFloats ? 2 : 1;
  const Codes& keys = step.keys;
  const int twins = keys.twins();
  Prefetches prefetches = pending;
  for (int first = 0; first < step.count; first += kKeys) {
    const char* rows[kKeys];
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) rows[key] = keys.rows[first + key];
    SumsOf<kOperands> sums[kKeys * kRows] = {};
    const float* queries = step.queries;
    int64_t twin = 0;
    do {
      prefetches.issue<lines_in(kKeys * Reader::kTwinBytes)>();
      const Place place = Reader::place(keys, twin);
      Twin channels[kKeys];
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; ++key) channels[key] = read_keys<Reader, kOperands>(rows[key], place);
      ATTNKIT_UNROLL
      for (int i = 0; i < kVectors * kRows; ++i) {
        const Floats query = in_register(load(queries + i * kLanes));
        ATTNKIT_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          auto& sum = sums[key * kRows + i % kRows];
          sum = accumulate<kOperands>(channels[key].half[i / kRows], query, sum);
        }
      }
      queries += kRows * kTwin;
    } while (++twin < twins);
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; key += kKeysPerVector) {
      Floats dots = to_floats(sum_each(sums + key * kRows));
      if constexpr (Reader::kScales == Scales::kPerKey) dots *= spread(keys.key_scales + first + key);
      float* at = step.scores + (first + key) * kRows;
      store(at, multiply_add(dots, load(step.row_scales), step.first ? Floats{} : load(at)));
    }
  }
  pending = prefetches;
}

inline void score(Operands operands, const ScoreStep& step, Prefetches& pending) {
  with_key_reader(step.keys, operands,
                  [&]<class Reader, Operands kOperands>() { score<Reader, kOperands>(step, pending); });
}

template <class Reader, int kTwins>
ATTNKIT_INLINE void weigh_panel(const ValueStep& step, const float* weights, int first, Prefetches& prefetches) {
  constexpr int kKeys = 2;
  Place places[kTwins];
  ATTNKIT_UNROLL
  for (int twin = 0; twin < kTwins; ++twin) places[twin] = Reader::place(step.values, first + twin);
  Floats sums[kRows][2 * kTwins] = {};
  const char* const* rows = step.values.rows;
  const char* const* end = rows + step.count;
  do {
    prefetches.issue<lines_in(kKeys * kTwins * Reader::kTwinBytes)>();
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key, ++rows, weights += kRows) {
      Twin channels[kTwins];
      ATTNKIT_UNROLL
      for (int twin = 0; twin < kTwins; ++twin) channels[twin] = Reader::floats(*rows, places[twin]);
      ATTNKIT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats weight = broadcast(weights + row);
        ATTNKIT_UNROLL
        for (int v = 0; v < 2 * kTwins; ++v)
          sums[row][v] = multiply_add(weight, channels[v / 2].half[v % 2], sums[row][v]);
      }
    }
  } while (rows < end);
  add_to_sums(sums, step.corrections, step.sums + first * kTwin);
}

template <class Reader>
void weigh(const ValueStep& step, Prefetches& pending) {
  constexpr int kTwins = kPanel / 2;
  const float* weights = step.weights;
  alignas(kCacheLine) float scaled[kTile * kRows];
  if constexpr (Reader::kScales == Scales::kPerKey) {
    for (int key = 0; key < round_up(step.count, 2); key += kKeysPerVector) {
      store(scaled + key * kRows, load(weights + key * kRows) * spread(step.values.key_scales + key));
    }
    weights = scaled;
  }
  Prefetches prefetches = pending;
  const int twins = step.values.twins();
  int twin = 0;
  for (; twin + kTwins <= twins; twin += kTwins) weigh_panel<Reader, kTwins>(step, weights, twin, prefetches);
  if (kTwins > 1 && twin < twins) weigh_panel<Reader, 1>(step, weights, twin, prefetches);
  pending = prefetches;
}

inline void weigh(const ValueStep& step, Prefetches& pending) {
  with_reader(step.values, [&]<class Reader>(Reader) { weigh<Reader>(step, pending); });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::narrow
