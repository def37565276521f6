// portable.h for NEON, as every AArch64 processor has it, or with its int8 and bfloat16 dot products.
#pragma once

#include <arm_neon.h>

#include "cpu/isa/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

ATTNKIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
ATTNKIT_INLINE Floats max(Floats a, Floats b) { return a < b ? b : a; }
ATTNKIT_INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
ATTNKIT_INLINE uint32_t lane_bits(Ints mask) { return vaddvq_u32(bits_as<uint32x4_t>(mask & Ints{1, 2, 4, 8})); }

ATTNKIT_INLINE int16x4_t load_four_int8(const void* from) {
  return vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(from))));
}
ATTNKIT_INLINE Words load_uint16(const void* from) { return vmovl_u16(load_as<uint16x4_t>(from)); }
ATTNKIT_INLINE Ints load_int8(const void* from) { return vmovl_s16(load_four_int8(from)); }
ATTNKIT_INLINE Floats load_float16(const void* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
ATTNKIT_INLINE Floats load_float8(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_s16(float8_as_float16(load_four_int8(from)))) * kFloat8AsFloat16Scale;
}
constexpr float kSmallFloat8Scale = kFloat8AsFloat16Scale;
ATTNKIT_INLINE Twin load_small_float8(const void* from) {
  const float16x8_t halves = vreinterpretq_f16_s16(float8_as_float16(vmovl_s8(load_as<int8x8_t>(from))));
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
ATTNKIT_INLINE Words load_halves(const void* low, const void* high) {
  return vcombine_u32(load_as<uint32x2_t>(low), load_as<uint32x2_t>(high));
}
ATTNKIT_INLINE Words load_int8_as_shorts(const void* from) { return bits_as<Words>(vmovl_s8(load_as<int8x8_t>(from))); }

ATTNKIT_INLINE void store_uint16(void* to, Words x) { store_as(to, vmovn_u32(x)); }
ATTNKIT_INLINE void store_uint8(void* to, Words x) {
  const uint16x4_t halves = vmovn_u32(x);
  store_as(to, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0));
}
ATTNKIT_INLINE void store_float16(void* to, Floats x) { store_as(to, vcvt_f16_f32(x)); }

ATTNKIT_INLINE Ints dot_shorts(Words a, Words b, Ints sums) {
  const int16x8_t left = vreinterpretq_s16_u32(a);
  const int16x8_t right = vreinterpretq_s16_u32(b);
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

#ifdef __ARM_FEATURE_DOTPROD
#define ATTNKIT_ISA_BYTE_DOT
ATTNKIT_INLINE Ints dot_bytes(Words a, Words b, Ints sums) {
  return vdotq_s32(sums, vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
}
#endif

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define ATTNKIT_ISA_PAIR_DOT
ATTNKIT_INLINE Floats dot_pairs(Words a, Words b, Floats sums) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}

ATTNKIT_INLINE Words round_to_bfloat16(Floats first, Floats second) {
  return vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}
ATTNKIT_INLINE Words load_float8_as_bfloat16(const void* from) {
  const Twin small = load_small_float8(from);
  return round_to_bfloat16(small.half[0] * kSmallFloat8Scale, small.half[1] * kSmallFloat8Scale);
}
ATTNKIT_INLINE Words round_to_pairs(Floats low, Floats high) {
  const auto x = bits_as<Shorts>(round_to_bfloat16(low, high));
  return bits_as<Words>(__builtin_shufflevector(x, x, 0, 4, 1, 5, 2, 6, 3, 7));
}
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
