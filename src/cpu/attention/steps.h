// What the blocked and the streamed products have in common. A slice is the rows of one KV head that a product takes at
// once. Its scores and weights are [key][row].
#pragma once

#include "cpu/attention/loader.h"
#include "cpu/attention/prefetch.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// scores = (first ? 0 : scores) + row_scales * dot(queries, keys), over one run of channels.
struct ScoreStep {
  const Codes& keys;
  int count;  // of keys
  const float* queries;
  int query_words;  // of a whole row
  const float* row_scales;
  float* scores;
  int stride;  // the slice's rows, with padding
  bool is_band;
  bool first;
};

// The running sums of some rows, from a channel on. Each row has an address of its own, as in a convoy they belong to
// different results.
struct RowSums {
  float* const* rows;
  int64_t run_pitch;  // from the sums of one kRunWidth channels to those of the next
  int64_t offset = 0;

  ATTNKIT_INLINE float* operator[](int64_t row) const { return rows[row] + offset; }
  // Of sums that start with a run.
  ATTNKIT_INLINE RowSums from(int64_t row, uint64_t channel) const {
    return {rows + row, run_pitch,
            offset + static_cast<int64_t>(channel / kRunWidth * run_pitch + channel % kRunWidth)};
  }
};

// sums += weights * values, for one run of channels.
struct ValueStep {
  const Codes& values;
  int count;  // of keys
  const float* weights;
  RowSums sums;
  int stride;
  int rows;
};

// A twin of keys as operands. Narrow operands take only the first half.
template <class Reader, Operands kOperands>
ATTNKIT_INLINE Twin read_keys(KeyRow row, const Place& at) {
  if constexpr (kOperands == Operands::kFloats) return Reader::floats(row, at);
  if constexpr (kOperands == Operands::kPairs) return {bits_as<Floats>(Reader::pairs(row, at))};
  if constexpr (kOperands == Operands::kShorts) return {bits_as<Floats>(load_int8_as_shorts(row.codes + at.first))};
}

// Calls visit.template operator()<Reader, operands>(). Only the combinations that the Loader picks are instantiated.
template <bool kBlocked = false, class Visitor>
ATTNKIT_INLINE void with_key_reader(const Codes& keys, Operands operands, Visitor visit) {
  with_reader(keys, [&]<class Reader>(Reader) {
    if constexpr (Reader::kType == DType::kInt8 && Reader::kScales == Scales::kPerKey) {
      if (operands == Operands::kShorts) return visit.template operator()<Reader, Operands::kShorts>();
    }
    if constexpr (kHasPairDot && (Reader::kExactInPairs || (kBlocked && kSizeOf<Reader::kType> == 1))) {
      if (operands == Operands::kPairs) return visit.template operator()<Reader, Operands::kPairs>();
    }
    visit.template operator()<Reader, Operands::kFloats>();
  });
}

// A tile's products start from zero and join the running sums once, which keeps the rounding error of long sums low.
// Two vectors are kTwinPitch channels from the next two, and kHalvesApart from each other.
template <int kTwinPitch = kTwin, int kHalvesApart = kLanes, int kRows, int kVectors>
ATTNKIT_INLINE void add_to_sums(const Floats (&tile)[kRows][kVectors], RowSums sums) {
  ATTNKIT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float* first = sums[row];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* at = first + v / 2 * kTwinPitch + v % 2 * kHalvesApart;
      store(at, load(at) + pinned(tile[row][v]));
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
