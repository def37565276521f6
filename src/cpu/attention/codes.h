// How the products read a run of a tile: two vectors of channels at a time, which is a "twin".
#pragma once

#include "cpu/attention/tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kTwin = 2 * kLanes;

enum class Scales : uint8_t { kNone, kPerKey, kPerChannel, kPerGroup, kInWeights };

constexpr int kMaxBlockHeads = kBlockRows / padded_rows(1);

// A reader uses `scales` only if they lie apart from the codes, and the compiler drops it otherwise.
struct KeyRow {
  const char* codes;
  const char* scales;
};

// A run of a tile, for one or more KV heads, which count from 0 here. Channel c of key k is its code times
// key_scales[head][k], or else plus an offset and times a scale, both at head * channel_pitch() + c, or else
// times its group's scale, which is looked up from the bits that the cache holds.
struct Codes {
  const char* const* rows;
  int64_t head_offset;  // of the first head
  int64_t head_stride;
  const int64_t* vector_offsets;
  const char* const* scale_rows;  // for groups, with these two
  const int64_t* scale_offsets;   // by vector
  const float* scale_values;
  Nibbles nibbles;
  int vectors;
  DType type;
  Scales scales;
  bool adjacent;  // each twin is whole, and in one piece; always so for one-byte codes
  bool split;     // see Run
  bool unit;      // every key's scale is 1
  alignas(kCacheLine) float key_scales[kMaxBlockHeads][kMaxTile + kLanes];
  alignas(kCacheLine) float channel_scales[kBlockChannels];
  alignas(kCacheLine) float channel_offsets[kBlockChannels];

  ATTNKIT_INLINE int channel_pitch() const { return vectors * kLanes; }
  ATTNKIT_INLINE int twins() const { return (vectors + 1) / 2; }
};

// What finds one head's twins. It is a copy, so that it stays in registers across stores.
struct HeadCodes {
  int64_t offset;
  const int64_t* vector_offsets;
  const int64_t* scale_offsets;
  const float* scale_values;
  int64_t last_vector;
  const float* scales;
  const float* offsets;

  ATTNKIT_INLINE HeadCodes(const Codes& codes, int64_t head)
      : offset(codes.head_offset + head * codes.head_stride),
        vector_offsets(codes.vector_offsets),
        scale_offsets(codes.scale_offsets),
        scale_values(codes.scale_values),
        last_vector(codes.vectors - 1),
        scales(codes.channel_scales + head * codes.channel_pitch()),
        offsets(codes.channel_offsets + head * codes.channel_pitch()) {}
};

// Where a twin lies in any row of the run.
struct Place {
  int64_t first;
  int64_t second;
  const float* scales;
  const float* offsets;
  int64_t group_scales[2];  // for groups: where each vector's scale lies
  int nibble_shift;
};

// Two keys' channels as bfloat16, with channel c of both in word c. kCarry is added to their bits before those are cut.
template <uint32_t kCarry = 0>
ATTNKIT_INLINE Twin pair_up(Twin low, Twin high) {
  for (int i = 0; i < 2; ++i) {
    low.half[i] =
        bits_as<Floats>(cut_to_pairs(bits_as<Words>(low.half[i]) + kCarry, bits_as<Words>(high.half[i]) + kCarry));
  }
  return low;
}

template <DType kCodeType, Scales kCodeScales, bool kAdjacent = kSizeOf<kCodeType> == 1, bool kIsSplit = false>
struct Reader {
  static constexpr DType kType = kCodeType;
  static constexpr Scales kScales = kCodeScales;
  static constexpr bool kSplit = kIsSplit;
  static constexpr int kTwinBytes = kTwin * kSizeOf<kType>;
  static constexpr bool kExactInPairs = kType == DType::kBFloat16 || kScales == Scales::kPerKey;

  // An odd last vector is read twice. Queries are halved to match, and no result is taken from the repeat.
  ATTNKIT_INLINE static Place place(const HeadCodes& codes, int64_t twin, int64_t row) {
    const int64_t first = row + codes.vector_offsets[2 * twin];
    const int64_t second =
        kAdjacent ? first + kTwinBytes / 2 : row + codes.vector_offsets[min_of(2 * twin + 1, codes.last_vector)];
    return {first, second, codes.scales + twin * kTwin, codes.offsets + twin * kTwin};
  }
  ATTNKIT_INLINE static Place place(const Codes& codes, int64_t twin) {
    return place(HeadCodes(codes, 0), twin, codes.head_offset);
  }

  // With the scales of channels, but not those of keys.
  ATTNKIT_INLINE static Twin floats(KeyRow key, const Place& at) {
    const char* row = key.codes;
    Twin twin;
    if constexpr (kSplit) {
      const Words both = in_register(pairs(key, at));
      twin = {low_halves(both), high_halves(both)};
    } else if constexpr (kType == DType::kFloat8E4M3) {
      twin = load_small_float8(row + at.first);
    } else {
      twin = {load<kType>(row + at.first), load<kType>(row + at.second)};
    }
    for (int i = 0; kScales == Scales::kPerChannel && i < 2; ++i) {
      // Not one multiply-add: a code that cancels its offset must give exactly 0.
      twin.half[i] = (twin.half[i] + load(at.offsets + i * kLanes)) * load(at.scales + i * kLanes);
    }
    return twin;
  }

  // The same as bfloat16, in the order of their channels. Unless kExactInPairs, they are rounded.
  ATTNKIT_INLINE static Words pairs(KeyRow key, const Place& at) {
    const char* row = key.codes;
    if constexpr (kType == DType::kBFloat16) {
      return kAdjacent ? load_as<Words>(row + at.first) : load_halves(row + at.first, row + at.second);
    } else if constexpr (kType == DType::kFloat8E4M3 && kExactInPairs) {
      return load_float8_as_bfloat16(row + at.first);
    } else {
      const Twin twin = floats(key, at);
      return round_to_bfloat16(twin.half[0], twin.half[1]);
    }
  }

  // Only if kExactInPairs.
  ATTNKIT_INLINE static Twin paired_keys(KeyRow first, KeyRow second, const Place& at) {
    if constexpr (!kSplit) return pair_up(floats(first, at), floats(second, at));
    const Words low = in_register(pairs(first, at)), high = in_register(pairs(second, at));
    return {bits_as<Floats>((low & 0xFFFF) | high << 16), bits_as<Floats>(low >> 16 | (high & 0xFFFF0000))};
  }
};

// For codes with a scale for every 16 or 32 channels. Looking a scale up costs no vector instruction, where converting
// a float16 would take three. ggml's scales are float16 and lie among the codes, and the others are bytes.
template <DType kCodeType, Nibbles kNibbles, bool kGgml>
struct GroupReader {
  static constexpr DType kType = kCodeType;
  static constexpr Scales kScales = Scales::kPerGroup;
  static constexpr bool kSplit = false;
  static constexpr int kTwinBytes =
      kNibbles == Nibbles::kNone ? kTwin + kGgml * kTwin / 16 : kTwin / 2 + kGgml * kTwin / 16;
  static constexpr bool kExactInPairs = !kGgml;

  ATTNKIT_INLINE static Place place(const HeadCodes& codes, int64_t twin, int64_t row) {
    const int64_t first = row + codes.vector_offsets[2 * twin];
    Place at{first, 0, codes.scale_values};
    if constexpr (kGgml) {
      at.group_scales[0] = kTwin == kGgmlBlock ? first - 2 : row + codes.scale_offsets[2 * twin] - 2;
      at.nibble_shift = static_cast<int>(twin) * kTwin / 16 % 2 * 4;
    } else {
      for (int i = 0; i < 2; ++i) at.group_scales[i] = codes.scale_offsets[2 * twin + (kTwin > 16 ? i : 0)];
    }
    return at;
  }
  ATTNKIT_INLINE static Place place(const Codes& codes, int64_t twin) {
    return place(HeadCodes(codes, 0), twin, codes.head_offset);
  }

  ATTNKIT_INLINE static Twin floats(KeyRow key, const Place& at) {
    const char* from = key.codes + at.first;
    if constexpr (kGgml) {
      const Floats scale = block_scale(key, at);
      if constexpr (kNibbles == Nibbles::kNone) {
        return {load<DType::kInt8>(from) * scale, load<DType::kInt8>(from + kLanes) * scale};
      } else if constexpr (kLanes == 16) {
        const Floats values = nibble_values() * scale;
        const Ints bytes = load_int8(from);
        return {permute(values, bytes), permute(values, bytes >> 4)};
      } else {
        return {load_int4(from, at.nibble_shift) * scale, load_int4(from + kLanes, at.nibble_shift) * scale};
      }
    } else {
      Twin twin = kNibbles == Nibbles::kNone ? load_small_float8(from)
                                             : Twin{load_float4(from), load_float4(from + kLanes / 2)};
      for (int i = 0; i < 2; ++i) twin.half[i] *= at.scales[load_as<uint8_t>(key.scales + at.group_scales[i])];
      return twin;
    }
  }

  ATTNKIT_INLINE static Words pairs(KeyRow key, const Place& at) {
    const Twin twin = floats(key, at);
    return round_to_bfloat16(twin.half[0], twin.half[1]);
  }

  ATTNKIT_INLINE static Twin paired_keys(KeyRow first, KeyRow second, const Place& at) {
    if constexpr (kNibbles == Nibbles::kInt4Halves && kLanes == 16) {
      const auto values = bits_as<Shorts>(
          round_to_bfloat16(nibble_values() * block_scale(first, at), nibble_values() * block_scale(second, at)));
      const auto bytes = [&](KeyRow key) { return bits_as<Words>(load_int8(key.codes + at.first)); };
      const Words both = (bytes(first) & 0xFFFF) | bytes(second) << 16;
      const auto look_up = [&](Words nibbles) {
        return bits_as<Floats>(permute(values, bits_as<Shorts>((nibbles & 0x000F000F) | 16 << 16)));
      };
      return {look_up(both), look_up(both >> 4)};
    }
    // Rounding ties away from 0 takes fewer shuffles. The scales' NaN has no low bits to carry.
    return pair_up<(kExactInPairs ? 0 : 0x8000)>(floats(first, at), floats(second, at));
  }

 private:
  ATTNKIT_INLINE static Floats block_scale(KeyRow key, const Place& at) {
    return splat(at.scales[load_as<uint16_t>(key.codes + at.group_scales[0])]);
  }
  // With 16 lanes, a vector holds them all.
  ATTNKIT_INLINE static Floats nibble_values() { return to_floats(lane_indices() - 8); }
};

// ggml's values without their scales, which go into the weights instead: with short vectors, that takes fewer products.
// A twin of nibbles is the two halves of some bytes, left where they are cheapest to convert.
template <Nibbles kNibbles>
struct UnscaledReader {
  static constexpr bool kWhole = kNibbles == Nibbles::kNone;
  static constexpr DType kType = DType::kInt8;
  static constexpr Scales kScales = Scales::kInWeights;
  static constexpr bool kSplit = false;
  static constexpr int kTwinBytes = GroupReader<kType, kNibbles, true>::kTwinBytes;
  static constexpr int kBlockTwins = kGgmlBlock / kTwin;
  static constexpr float kUnits[2] = {kWhole ? 1 : 0x1p-28F, kWhole ? 1 : 0x1p-4F};
  static constexpr int kHalvesApart = kWhole ? kLanes : kGgmlBlock / 2;

  ATTNKIT_INLINE static int64_t channel(int64_t twin) {
    return kWhole ? twin * kTwin : twin / kBlockTwins * kGgmlBlock + twin % kBlockTwins * kLanes;
  }
  ATTNKIT_INLINE static Place place(const HeadCodes& codes, int64_t twin, int64_t row) {
    return {row + codes.vector_offsets[channel(twin) / kLanes]};
  }

  ATTNKIT_INLINE static Twin floats(KeyRow key, const Place& at) {
    const char* from = key.codes + at.first;
    if constexpr (kWhole) return {load<kType>(from), load<kType>(from + kLanes)};
    // Flipping a nibble's top bit takes away its offset of 8.
    const Words both = bits_as<Words>(load_int8(from)) ^ 0xFFFFFF88;
    return {to_floats(bits_as<Ints>(both << 28)), to_floats(bits_as<Ints>(both & ~15U))};
  }
};

// What makes up for load_small_float8, as part of the scales.
ATTNKIT_INLINE float code_unit(DType type) { return type == DType::kFloat8E4M3 ? kSmallFloat8Scale : 1; }

// from_exponent_byte, in vectors.
ATTNKIT_INLINE Floats powers_of_two(Words bytes) {
  return bits_as<Floats>(((bytes == 0) | (bytes == 255)) ? bytes << 23 | 0x400000 : bytes << 23);
}

// Calls visit(reader) with the Reader for these codes.
template <bool kUnscaled = false, class Visitor>
ATTNKIT_INLINE void with_reader(const Codes& codes, Visitor visit) {
  const auto visit_ggml = [&]<DType kType, Nibbles kNibbles>() {
    visit(std::conditional_t<kUnscaled, UnscaledReader<kNibbles>, GroupReader<kType, kNibbles, true>>{});
  };
  if (codes.scales == Scales::kPerGroup) {
    if (codes.nibbles == Nibbles::kInt4Halves)
      return visit_ggml.template operator()<DType::kUInt8, Nibbles::kInt4Halves>();
    if (codes.nibbles == Nibbles::kFloat4Pairs)
      return visit(GroupReader<DType::kUInt8, Nibbles::kFloat4Pairs, false>{});
    if (codes.type == DType::kInt8) return visit_ggml.template operator()<DType::kInt8, Nibbles::kNone>();
    return visit(GroupReader<DType::kFloat8E4M3, Nibbles::kNone, false>{});
  }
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

// A vector at a time: GCC copies a whole Twin in smaller pieces, which a load of a vector must then wait for.
ATTNKIT_INLINE Twin load_twin(const float* from) { return {load(from), load(from + kLanes)}; }
ATTNKIT_INLINE void store_twin(float* to, Twin twin) {
  store(to, twin.half[0]);
  store(to + kLanes, twin.half[1]);
}

// Between the order of channels and the split order.
ATTNKIT_INLINE void split_twin(float* twin) { store_twin(twin, split_alternate(load_twin(twin))); }
ATTNKIT_INLINE void unsplit_twin(float* twin) { store_twin(twin, join_alternate(load_twin(twin))); }

}  // namespace attnkit::cpu::ATTNKIT_ISA
