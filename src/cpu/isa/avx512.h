// portable.h for AVX-512 (F, BW, DQ and VL), with or without VNNI and bfloat16.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/isa/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

ATTNKIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ATTNKIT_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(b, a); }
ATTNKIT_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(b, a); }
ATTNKIT_INLINE uint32_t lane_bits(Ints mask) { return _mm512_movepi32_mask(bits_as<__m512i>(mask)); }

ATTNKIT_INLINE Words load_uint16(const void* from) {
  return bits_as<Words>(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
}
ATTNKIT_INLINE Ints load_int8(const void* from) { return bits_as<Ints>(_mm512_cvtepi8_epi32(load_as<__m128i>(from))); }
ATTNKIT_INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
ATTNKIT_INLINE Floats load_float8(const void* from) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  const auto codes = bits_as<Halves>(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
  return _mm512_cvtph_ps(bits_as<__m256i>(float8_as_float16(codes))) * kFloat8AsFloat16Scale;
}
constexpr float kSmallFloat8Scale = kFloat8AsFloat16Scale;
ATTNKIT_INLINE Twin load_small_float8(const void* from) {
  const auto halves =
      bits_as<__m512i>(float8_as_float16(bits_as<Shorts>(_mm512_cvtepi8_epi16(load_as<__m256i>(from)))));
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(halves)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
}
ATTNKIT_INLINE Words load_halves(const void* low, const void* high) {
  return bits_as<Words>(_mm512_inserti64x4(_mm512_castsi256_si512(load_as<__m256i>(low)), load_as<__m256i>(high), 1));
}
ATTNKIT_INLINE Words load_int8_as_shorts(const void* from) {
  return bits_as<Words>(_mm512_cvtepi8_epi16(load_as<__m256i>(from)));
}

ATTNKIT_INLINE void store_uint16(void* to, Words x) { store_as(to, _mm512_cvtepi32_epi16(bits_as<__m512i>(x))); }
ATTNKIT_INLINE void store_uint8(void* to, Words x) { store_as(to, _mm512_cvtepi32_epi8(bits_as<__m512i>(x))); }
ATTNKIT_INLINE void store_float16(void* to, Floats x) { store_as(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#ifdef __AVX512VNNI__
#define ATTNKIT_ISA_BYTE_DOT
// With the intrinsics for these and for dot_pairs, GCC 12 copies sums from register to register, and then spills them.
ATTNKIT_INLINE Ints dot_shorts(Words a, Words b, Ints sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
ATTNKIT_INLINE Ints dot_bytes(Words a, Words b, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
ATTNKIT_INLINE Ints dot_shorts(Words a, Words b, Ints sums) {
  return sums + bits_as<Ints>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
}
#endif

#ifdef __AVX512BF16__
#define ATTNKIT_ISA_PAIR_DOT
ATTNKIT_INLINE Floats dot_pairs(Words a, Words b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

ATTNKIT_INLINE Words round_to_bfloat16(Floats first, Floats second) {
  return bits_as<Words>(_mm512_cvtne2ps_pbh(second, first));
}
// Moving the fields leaves a difference in the exponent's bias. NaN, zero and the subnormal codes each have their own.
ATTNKIT_INLINE Words load_float8_as_bfloat16(const void* from) {
  constexpr Shorts kDifferences = {0x77D0, 0x0000, 0x3AF0, 0x3B60, 0x3B90, 0x3BC0, 0x3BD0, 0x3BE0, 0x3BF0, 0x3C00};
  const auto codes = bits_as<Shorts>(_mm512_cvtepi8_epi16(load_as<__m256i>(from)));
  const __m512i kind = _mm512_min_epi16(bits_as<__m512i>((codes + 1) & 0x7F), _mm512_set1_epi16(9));
  const __m512i difference = _mm512_permutexvar_epi16(kind, bits_as<__m512i>(kDifferences));
  return bits_as<Words>(_mm512_add_epi16(bits_as<__m512i>(codes << 4 & ~0x780F), difference));
}
ATTNKIT_INLINE Words round_to_pairs(Floats low, Floats high) {
  const auto x = bits_as<Shorts>(round_to_bfloat16(low, high));
  return bits_as<Words>(__builtin_shufflevector(x, x, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9,
                                                25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
}
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
