// Whole rows to and from fp32, in vectors. They give the same bits as the scalar definitions in core/cache_format.h,
// take any width and strides, and touch nothing beyond a row's own elements on either side.
#pragma once

#include "core/cache_format.h"
#include "cpu/isa/simd.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// `count` elements that lie `stride` bytes apart: any type that load_float, or store_float, takes.
void load_floats(const void* from, DType dtype, int64_t stride, int count, float* to);
void store_floats(void* to, DType dtype, int64_t stride, int count, const float* from);

// The channels of a part, or those in a range, which goes to to[0] onward.
void decode_part(const RowPart& part, Slot slot, int head, int first, int count, float* to);
ATTNKIT_INLINE void decode_part(const RowPart& part, Slot slot, int head, float* to) {
  decode_part(part, slot, head, 0, part.width, to);
}

// Also picks and stores the scales, if they are the writer's to pick.
void encode_part(const RowPart& part, Slot slot, int head, const float* from);

// Replaces kGgmlBlock floats by what they would be after a trip through Format::kQ8_0.
constexpr int kGgmlBlock = 32;
void round_to_q8_0(float* block);

ATTNKIT_INLINE void decode_row(const CacheRows& rows, Slot slot, int head, float* to) {
  decode_part(rows.main, slot, head, to);
  if (rows.rope.width != 0) decode_part(rows.rope, slot, head, to + rows.main.width);
}

ATTNKIT_INLINE void encode_row(const CacheRows& rows, Slot slot, int head, const float* from) {
  encode_part(rows.main, slot, head, from);
  if (rows.rope.width != 0) encode_part(rows.rope, slot, head, from + rows.main.width);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
