// Streamed products for KV heads of three slices. With AVX2 a conversion takes its time from the multiply-adds, so
// these convert codes once for all slices, a few keys at a time, into a small buffer.
#pragma once

#include "cpu/attention/streamed.h"
#include "cpu/products/engine.h"

namespace attnkit::cpu::ATTNKIT_ISA::staged {

using streamed::kRows;
using streamed::kScorePitch;
using Product = VectorEngine<Operands::kFloats>;

constexpr bool kRuns = kLanes == 8;
constexpr int kSlices = 3;  // two gain nothing
constexpr bool suit(int slices_per_head) { return kRuns && slices_per_head == kSlices; }

// Calls visit(keys, head, pace) for each kKeys keys of each head.
template <int kKeys, class Visit>
ATTNKIT_INLINE void for_each_head(const streamed::Sweep& sweep, int count, Prefetches& pending, Visit visit) {
  streamed::for_each_slice(sweep.by_heads(), count, pending,
                           [&](Range keys, int64_t head, int64_t, streamed::Pace& pace) ATTNKIT_INLINE_LAMBDA {
                             for (int first = keys.begin; first < keys.end; first += kKeys)
                               visit(Range{first, min_of(first + kKeys, keys.end)}, head, pace);
                           });
}

// ---- Scores

// A vector of queries holds this many adjacent channels of two rows, and those of a key are broadcast to both.
constexpr int kWords = kLanes / 2;
constexpr int kScoreKeys = 4;
constexpr int kWidestKeys = 384;  // or the queries of all slices would not stay in the first-level cache

// A vector of each row of a slice becomes two steps. Rows 0 and 2 share a vector, and so do 1 and 3.
inline void pack(float* rows) {
  for (int row = 0; row < 2; ++row) {
    const Floats low = load(rows + row * kLanes), high = load(rows + (row + 2) * kLanes);
    store(rows + row * kLanes, shuffle<lanes::halves<kWords, 0>>(low, high));
    store(rows + (row + 2) * kLanes, shuffle<lanes::halves<kWords, 1>>(low, high));
  }
}

constexpr int by_key_then_row(int lane) { return lane / kRows * 2 + lane % 2 + lane % kRows / 2 * kWords; }

template <class Reader>
ATTNKIT_INLINE void stage_keys(const Codes& keys, int64_t head, int64_t first, float* staged) {
  const HeadCodes codes(keys, head);
  KeyRow rows[kScoreKeys];
  ATTNKIT_UNROLL
  for (int key = 0; key < kScoreKeys; ++key)
    rows[key] = {opaque(keys.rows[first + key] + codes.offset), keys.scale_rows[first + key]};
  for (int64_t twin = 0; 2 * twin <= codes.last_vector; ++twin) {
    const Place place = Reader::place(codes, twin, 0);
    ATTNKIT_UNROLL
    for (int key = 0; key < kScoreKeys; ++key)
      store_twin(staged + key * kWidestKeys + twin * kTwin, Reader::floats(rows[key], place));
  }
}

template <class Reader>
[[gnu::flatten, gnu::noinline]] void score(const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  alignas(kCacheLine) float staged[kScoreKeys * kWidestKeys];
  const int64_t twins = step.keys.twins();
  const auto visit = [&](Range keys, int64_t head, streamed::Pace& pace) ATTNKIT_INLINE_LAMBDA {
    stage_keys<Reader>(step.keys, head, keys.begin, staged);
    const auto take = [&](int64_t slice, auto ask) ATTNKIT_INLINE_LAMBDA {
      Floats sums[kScoreKeys][2] = {};
      Product::multiply<kTwin / kWords>(sums, Rows<kWords>{opaque(staged), kWidestKeys},
                                        Panel{step.queries + slice * sweep.query_pitch, kTwin}, twins, ask);
      ATTNKIT_UNROLL
      for (int key = 0; key < kScoreKeys; key += 2) {
        Floats both[] = {sums[key][0], sums[key][1], sums[key + 1][0], sums[key + 1][1]};
        const Floats dots = sum_each<kWords>(both);
        streamed::add_to_scores<Reader>(step, head, slice, keys.begin + key, shuffle<by_key_then_row>(dots, dots));
      }
    };
    const auto ask = [&]() ATTNKIT_INLINE_LAMBDA { pace.keep<kScoreKeys * Reader::kTwinBytes / 2>(); };
    take(head * kSlices, ask);
    take(head * kSlices + 1, [] {});
    take(head * kSlices + 2, ask);
  };
  for_each_head<kScoreKeys>(sweep, step.count, pending, visit);
}

inline void score(const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  if constexpr (kRuns) with_reader(step.keys, [&]<class Reader>(Reader) { score<Reader>(step, sweep, pending); });
}

// ---- Values

// Their products join the running sums so many keys at a time, whatever the sweep's shape.
constexpr int kValueKeys = 32;
constexpr int kTurnKeys = 4;

// A twin of values as the right side of the first slice's product, which also keeps them for the others.
template <class Reader>
struct StagingValues {
  const char* const* rows;
  const char* const* scale_rows;
  float* staged;
  Place place;
  Twin twin;

  ATTNKIT_INLINE Floats operator()(int key, int vector) {
    if (vector == 0) twin = Reader::floats({rows[key], scale_rows[key]}, place);
    store(staged + key * kTwin + vector * kLanes, twin.half[vector]);
    return twin.half[vector];
  }
  ATTNKIT_INLINE void advance(int keys) {
    rows += keys;
    scale_rows += keys;
    staged += keys * kTwin;
  }
};

template <class Reader>
[[gnu::flatten, gnu::noinline]] void weigh(const ValueStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  alignas(kCacheLine) float staged[kValueKeys * kTwin];
  alignas(kCacheLine) float scaled[kBlockRows * streamed::kTile];
  const Codes& values = step.values;
  const float* weights = streamed::apply_key_scales<Reader>(step, sweep, scaled);
  const int64_t twins = values.twins();
  const auto visit = [&](Range keys, int64_t head, streamed::Pace& pace) ATTNKIT_INLINE_LAMBDA {
    const HeadCodes codes(values, head);
    const float* factors = weights + head * kSlices * kScorePitch + keys.begin * kRows;
    const int64_t turns = ceil_div(keys.size(), kTurnKeys);
    for (int64_t twin = 0; twin < twins; ++twin) {
      const RowSums totals = step.sums.from(head * kSlices * kRows, twin * kTwin);
      const auto take = [&](int slice, auto right, auto ask) ATTNKIT_INLINE_LAMBDA {
        Floats sums[kRows][2] = {};
        Product::multiply<kTurnKeys>(sums, Rows<>{factors + slice * kScorePitch, 1, kRows}, right, turns, ask);
        add_to_sums(sums, totals.from(slice * kRows, 0));
      };
      const auto ask = [&]() ATTNKIT_INLINE_LAMBDA { pace.keep<kTurnKeys * Reader::kTwinBytes / 2>(); };
      const Place place = Reader::place(codes, twin, codes.offset);
      take(0, StagingValues<Reader>{values.rows + keys.begin, values.scale_rows + keys.begin, staged, place}, [] {});
      take(1, Panel{staged, kTwin}, ask);
      take(2, Panel{staged, kTwin}, ask);
    }
  };
  for_each_head<kValueKeys>(sweep, step.count, pending, visit);
}

inline void weigh(const ValueStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  if constexpr (kRuns) with_reader(step.values, [&]<class Reader>(Reader) { weigh<Reader>(step, sweep, pending); });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::staged
