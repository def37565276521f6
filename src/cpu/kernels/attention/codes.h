// How the products read a run of a tile: two vectors of channels at a time, which is a "twin".
#pragma once

#include "cpu/kernels/attention/tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kTwin = 2 * kLanes;

enum class Scales : uint8_t { kNone, kPerKey, kPerChannel };

// Channel c of key k is its code times key_scales[k], or else times channel_scales[c] plus channel_biases[c].
struct Codes {
  const char* const* rows;
  int64_t head_offset;
  const int64_t* vector_offsets;
  int vectors;
  DType type;
  Scales scales;
  bool adjacent;  // each twin is whole, and in one piece; always so for one-byte codes
  bool split;     // see Run
  alignas(kCacheLine) float key_scales[kMaxTile + kLanes];
  alignas(kCacheLine) float channel_scales[kMaxWidth];
  alignas(kCacheLine) float channel_biases[kMaxWidth];

  ATTNKIT_INLINE int twins() const { return (vectors + 1) / 2; }
};

// Where a twin lies in any row of the run.
struct Place {
  int64_t first;
  int64_t second;
  const float* scales;
  const float* biases;
};

template <DType kCodeType, Scales kCodeScales, bool kAdjacent = kSizeOf<kCodeType> == 1, bool kIsSplit = false>
struct Reader {
  static constexpr DType kType = kCodeType;
  static constexpr Scales kScales = kCodeScales;
  static constexpr bool kSplit = kIsSplit;
  static constexpr int kTwinBytes = kTwin * kSizeOf<kType>;

  // An odd last vector is read twice. Queries are 0 there, and no result is taken from there.
  ATTNKIT_INLINE static Place place(const Codes& codes, int64_t twin) {
    const int64_t first = codes.head_offset + codes.vector_offsets[2 * twin];
    const int64_t second =
        kAdjacent ? first + kTwinBytes / 2
                  : codes.head_offset + codes.vector_offsets[min_of<int64_t>(2 * twin + 1, codes.vectors - 1)];
    return {first, second, codes.channel_scales + twin * kTwin, codes.channel_biases + twin * kTwin};
  }

  // With the scales of channels, but not those of keys.
  ATTNKIT_INLINE static Twin floats(const char* row, const Place& at) {
    Twin twin;
    if constexpr (kSplit) {
      const Words both = in_register(pairs(row, at));
      twin = {low_halves(both), high_halves(both)};
    } else if constexpr (kType == DType::kFloat8E4M3) {
      twin = load_small_float8(row + at.first);
    } else {
      twin = {load<kType>(row + at.first), load<kType>(row + at.second)};
    }
    for (int i = 0; kScales == Scales::kPerChannel && i < 2; ++i) {
      twin.half[i] = multiply_add(twin.half[i], load(at.scales + i * kLanes), load(at.biases + i * kLanes));
    }
    return twin;
  }

  // The same numbers as bfloat16, in the order of their channels. It holds them exactly, unless channels have scales.
  ATTNKIT_INLINE static Words pairs(const char* row, const Place& at) {
    if constexpr (kType == DType::kBFloat16) {
      return kAdjacent ? load_as<Words>(row + at.first) : load_halves(row + at.first, row + at.second);
    } else {
      const Twin twin = floats(row, at);
      return round_to_bfloat16(twin.half[0], twin.half[1]);
    }
  }
};

// What makes up for load_small_float8, as part of the scales.
ATTNKIT_INLINE float code_unit(DType type) { return type == DType::kFloat8E4M3 ? kSmallFloat8Scale : 1; }

// Calls visit(reader) with the Reader for these codes.
template <class Visitor>
ATTNKIT_INLINE void with_reader(const Codes& codes, Visitor visit) {
  with_type(codes.type, [&]<DType kType>() {
    if constexpr (kSizeOf<kType> == 1) {
      if (codes.scales == Scales::kPerChannel) return visit(Reader<kType, Scales::kPerChannel>{});
      visit(Reader<kType, Scales::kPerKey>{});
    } else {
      if constexpr (kType == DType::kBFloat16) {
        if (codes.split && codes.adjacent) return visit(Reader<kType, Scales::kNone, true, true>{});
        if (codes.split) return visit(Reader<kType, Scales::kNone, false, true>{});
      }
      visit(Reader<kType, Scales::kNone>{});
    }
  });
}

// Between the order of channels and the split order.
namespace order {
template <int kParity>
constexpr int alternate(int lane) {
  return 2 * lane + kParity;
}
template <int kHalf>
constexpr int interleave(int lane) {
  return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}
}  // namespace order

ATTNKIT_INLINE void split_twin(float* twin) {
  const Floats low = load(twin);
  const Floats high = load(twin + kLanes);
  store(twin, shuffle<order::alternate<0>>(low, high));
  store(twin + kLanes, shuffle<order::alternate<1>>(low, high));
}

ATTNKIT_INLINE void unsplit_twin(float* twin) {
  const Floats even = load(twin);
  const Floats odd = load(twin + kLanes);
  store(twin, shuffle<order::interleave<0>>(even, odd));
  store(twin + kLanes, shuffle<order::interleave<1>>(even, odd));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
