// Every cache layout and format as data. A row is one or two parts laid end to end, and in each part
//
//   channel c = (code[c] + offset[head, c]) * scale[page, slot, head, c >> group_shift].
//
// DeepSeek's packed rows are a float8 part with a scale per group, then a bfloat16 part; NZ is one more stride.
// The scalar functions here define what the bytes mean. A writer's code is x / scale - offset, or 0 if the scale is 0.
#pragma once

#include "core/view.h"

namespace attnkit {

// As a shift: the whole row is one strip, or one scale group.
constexpr int kWholeRow = 30;

struct Slot {
  int page = -1;
  int offset = 0;

  ATTNKIT_INLINE explicit operator bool() const { return page >= 0; }
};

// Who chooses a part's scales, and by which rule. A writer's rule starts from a group's largest magnitude.
enum class Scaling : uint8_t {
  kNone,        // floats
  kFixed,       // the caller: per tensor, head or channel
  kPerToken,    // it becomes the largest code
  kPowerOfTwo,  // the least power of two that fits it
  kFloat8,      // the float8 nearest to kPerToken's
  kGgml,        // as kPerToken, but 4-bit codes keep its sign and map it to -8. Codes round as in ggml
};

// Codes of four bits.
enum class Nibbles : uint8_t {
  kNone,
  kFloat4Pairs,  // E2M1. An even channel has the low half of a byte, and the next one the high half
  kInt4Halves,   // the nibble less 8. Of a block of 32 channels, the first 16 have the low halves
};

// As a scale's type: E8M0.
constexpr DType kExponentByte = DType::kUInt8;

struct Encoding {
  DType code_type;  // uint8 for nibbles
  int group_shift;
  Scaling scaling;
  Nibbles nibbles = Nibbles::kNone;
  bool spreads_nan = false;  // a NaN makes its group's scale NaN. Otherwise it plays no part in the choice
};

ATTNKIT_INLINE float load_scale(const void* at, DType type) {
  return type == kExponentByte ? from_exponent_byte(*static_cast<const uint8_t*>(at)) : load_float(at, type);
}

struct RowPart {
  View codes;    // [page, slot, head, strip]
  View scales;   // [page, slot, head, group]; if absent, `uniform_scale`
  View offsets;  // [head, channel]
  float uniform_scale = 1;
  int width = 0;  // 0: there is no such part
  int element_size = 0;
  int strip_shift = kWholeRow;  // channels are adjacent within strips of 1 << strip_shift
  int group_shift = kWholeRow;  // 1 << group_shift channels share a scale
  Scaling scaling = Scaling::kNone;
  Nibbles nibbles = Nibbles::kNone;
  bool spreads_nan = false;

  ATTNKIT_INLINE bool contiguous() const { return strip_shift == kWholeRow; }
  ATTNKIT_INLINE char* row(Slot slot, int head) const { return codes.at(slot.page, slot.offset, head); }
  ATTNKIT_INLINE int64_t bytes(int channels) const {
    return int64_t{channels} * element_size >> (nibbles != Nibbles::kNone);
  }

  // Bytes from the start of a row to a channel.
  ATTNKIT_INLINE int64_t channel_offset(int c) const {
    const int within = c & ((1 << strip_shift) - 1);
    return (c >> strip_shift) * codes.stride[3] + (nibbles == Nibbles::kInt4Halves ? within % 16 : bytes(within));
  }
  // Where its nibble starts in that byte.
  ATTNKIT_INLINE int nibble_shift(int c) const { return (nibbles == Nibbles::kInt4Halves ? c >> 4 : c) % 2 * 4; }

  ATTNKIT_INLINE float code(Slot slot, int head, int c) const {
    const char* at = row(slot, head) + channel_offset(c);
    if (nibbles == Nibbles::kNone) return load_float(at, codes.dtype);
    const int nibble = *reinterpret_cast<const uint8_t*>(at) >> nibble_shift(c) & 15;
    return nibbles == Nibbles::kFloat4Pairs ? from_float4(nibble) : static_cast<float>(nibble - 8);
  }

  ATTNKIT_INLINE float scale(Slot slot, int head, int c) const {
    return scales ? load_scale(scales.at(slot.page, slot.offset, head, c >> group_shift), scales.dtype) : uniform_scale;
  }

  ATTNKIT_INLINE float offset(int head, int c) const { return offsets ? offsets.real(head, c) : 0.F; }

  ATTNKIT_INLINE float load(Slot slot, int head, int c) const {
    const float x = code(slot, head, c);
    if (scaling == Scaling::kNone) return x;
    return (offsets ? x + offset(head, c) : x) * scale(slot, head, c);
  }

  ATTNKIT_INLINE bool scales_among_codes() const { return scaling == Scaling::kGgml; }
  ATTNKIT_INLINE bool scaled_by_channel() const { return offsets || group_shift == 0; }
  ATTNKIT_INLINE bool writer_picks_scales() const { return scaling > Scaling::kFixed; }

  // The scale from which a writer makes a group's codes. `extreme` is its largest magnitude, with the sign for int4.
  ATTNKIT_INLINE float pick_scale(float extreme) const {
    const bool float8 = codes.dtype == DType::kFloat8E4M3;
    const float code = nibbles == Nibbles::kNone         ? (float8 ? kFloat8Max : 127)
                       : nibbles == Nibbles::kInt4Halves ? -8
                                                         : kFloat4Max;
    if (spreads_nan && !(fabsf(extreme) < kInfinity)) return bits_as<float>(kNanBits);
    if (scaling == Scaling::kFloat8) return from_float8(to_float8(max_of(extreme / code, kFloat8Least)));
    if (scaling != Scaling::kPowerOfTwo) return extreme / code;
    constexpr float kFloat8Floor = 1e-4F;  // DeepSeek's
    constexpr uint32_t kFraction = 0x7FFFFF;
    const auto bits = bits_as<uint32_t>(max_of(extreme, float8 ? kFloat8Floor : 0) / code);
    return bits_as<float>(clamp_to(bits + kFraction, kFraction + 1, kInfinityBits) & ~kFraction);
  }

  // Stores the scale of the group that holds channel c.
  ATTNKIT_INLINE void store_scale(Slot slot, int head, int c, float picked) const {
    char* at = scales.at(slot.page, slot.offset, head, c >> group_shift);
    if (scales.dtype != kExponentByte) return store_float(at, scales.dtype, picked);
    *reinterpret_cast<uint8_t*>(at) = static_cast<uint8_t>(bits_as<uint32_t>(picked) >> 23);
  }
};

struct CacheRows {
  RowPart main;
  RowPart rope;  // never quantised
  int pages = 0;
  int page_size = 0;
  int heads = 0;

  ATTNKIT_INLINE int width() const { return main.width + rope.width; }
  ATTNKIT_INLINE int64_t slots() const { return int64_t{pages} * page_size; }

  // Slot page * page_size + offset, or no slot if the cache has no such one.
  ATTNKIT_INLINE Slot slot(int64_t flat) const {
    if (flat < 0 || flat >= slots()) return {};
    // A 64-bit division costs several times a 32-bit one, and this runs once per gathered row.
    const int64_t page = flat >> 32 ? flat / page_size : static_cast<uint32_t>(flat) / static_cast<uint32_t>(page_size);
    return {static_cast<int>(page), static_cast<int>(flat - page * page_size)};
  }

  ATTNKIT_INLINE float load(Slot at, int head, int c) const {
    return c < main.width ? main.load(at, head, c) : rope.load(at, head, c - main.width);
  }
};

}  // namespace attnkit
