// Every cache layout and format as data. A row is one or two parts laid end to end, and in each part
//
//   channel c = (code[c] + offset[head, c]) * scale[page, slot, head, c >> group_shift].
//
// DeepSeek's packed rows are a float8 part with a scale per group, then a bfloat16 part; NZ is one more stride.
// The scalar functions here define the formats. Vector loaders and writers must agree with them.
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

enum class Scaling : uint8_t {
  kNone,        // floats
  kFixed,       // the caller's scales: per tensor, head or channel
  kPerToken,    // a writer maps the row's largest magnitude to the largest code
  kPowerOfTwo,  // a writer picks the least power of two that fits each group
};

struct RowPart {
  View codes;    // [page, slot, head, strip]
  View scales;   // [page, slot, head, group]: float32, or uint8 exponents; if absent, `uniform_scale`
  View offsets;  // [head, channel]
  float uniform_scale = 1;
  int width = 0;  // 0: there is no such part
  int element_size = 0;
  int strip_shift = kWholeRow;  // channels are adjacent within strips of 1 << strip_shift
  int group_shift = kWholeRow;  // 1 << group_shift channels share a scale
  Scaling scaling = Scaling::kNone;

  ATTNKIT_INLINE bool contiguous() const { return strip_shift == kWholeRow; }
  ATTNKIT_INLINE char* row(Slot slot, int head) const { return codes.at(slot.page, slot.offset, head); }

  // Bytes from the start of a row to a channel.
  ATTNKIT_INLINE int64_t channel_offset(int c) const {
    return (c >> strip_shift) * codes.stride[3] + int64_t{c & ((1 << strip_shift) - 1)} * element_size;
  }

  ATTNKIT_INLINE float scale(Slot slot, int head, int c) const {
    if (!scales) return uniform_scale;
    const char* at = scales.at(slot.page, slot.offset, head, c >> group_shift);
    if (scales.dtype == DType::kUInt8) return from_exponent_byte(*reinterpret_cast<const uint8_t*>(at));
    return *reinterpret_cast<const float*>(at);
  }

  ATTNKIT_INLINE float offset(int head, int c) const { return offsets ? offsets.real(head, c) : 0.F; }

  ATTNKIT_INLINE float load(Slot slot, int head, int c) const {
    const float code = load_float(row(slot, head) + channel_offset(c), codes.dtype);
    if (scaling == Scaling::kNone) return code;
    return (offsets ? code + offset(head, c) : code) * scale(slot, head, c);
  }

  ATTNKIT_INLINE bool scaled_by_channel() const { return offsets || group_shift == 0; }
  ATTNKIT_INLINE bool writer_picks_scales() const { return scaling > Scaling::kFixed; }

  // The scale that a writer gives a group whose largest magnitude is `largest`.
  ATTNKIT_INLINE float pick_scale(float largest) const {
    if (scaling == Scaling::kPerToken) return largest / (codes.dtype == DType::kInt8 ? 127.F : kFloat8Max);
    const auto bits = bits_as<uint32_t>(max_of(largest, 1e-4F) / kFloat8Max);
    return bits_as<float>(min_of(bits + 0x7FFFFF, 0x7F800000U) & 0x7F800000);
  }

  // Stores the scale of the group that holds channel c.
  ATTNKIT_INLINE void store_scale(Slot slot, int head, int c, float picked) const {
    char* at = scales.at(slot.page, slot.offset, head, c >> group_shift);
    if (scales.dtype == DType::kUInt8) {
      *reinterpret_cast<uint8_t*>(at) = static_cast<uint8_t>(bits_as<uint32_t>(picked) >> 23);
    } else {
      *reinterpret_cast<float*>(at) = picked;
    }
  }

  // Stores x as channel c, whose scale is `with_scale`. A zero scale gives a zero code.
  ATTNKIT_INLINE void store(Slot slot, int head, int c, float x, float with_scale) const {
    if (scaling != Scaling::kNone) x = with_scale == 0 ? 0.F : x / with_scale - offset(head, c);
    store_float(row(slot, head) + channel_offset(c), codes.dtype, x);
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
