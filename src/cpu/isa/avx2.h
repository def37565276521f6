// portable.h for AVX2 with FMA and F16C, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/isa/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

ATTNKIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ATTNKIT_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(b, a); }
ATTNKIT_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(b, a); }
ATTNKIT_INLINE uint32_t lane_bits(Ints mask) { return _mm256_movemask_ps(bits_as<__m256>(mask)); }

ATTNKIT_INLINE Words load_uint16(const void* from) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
}
ATTNKIT_INLINE Ints load_int8(const void* from) { return bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
ATTNKIT_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
ATTNKIT_INLINE Floats load_float8(const void* from) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  const auto codes = bits_as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
  return _mm256_cvtph_ps(bits_as<__m128i>(float8_as_float16(codes))) * kFloat8AsFloat16Scale;
}
constexpr float kSmallFloat8Scale = kFloat8AsFloat16Scale;
ATTNKIT_INLINE Twin load_small_float8(const void* from) {
  const auto halves =
      bits_as<__m256i>(float8_as_float16(bits_as<Shorts>(_mm256_cvtepi8_epi16(load_as<__m128i>(from)))));
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
ATTNKIT_INLINE Words load_halves(const void* low, const void* high) {
  return bits_as<Words>(_mm256_set_m128i(load_as<__m128i>(high), load_as<__m128i>(low)));
}
ATTNKIT_INLINE Words load_int8_as_shorts(const void* from) {
  return bits_as<Words>(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}

ATTNKIT_INLINE __m128i narrow_to_uint16(Words x) {
  const auto wide = bits_as<__m256i>(x);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}
ATTNKIT_INLINE void store_uint16(void* to, Words x) { store_as(to, narrow_to_uint16(x)); }
ATTNKIT_INLINE void store_uint8(void* to, Words x) {
  _mm_storeu_si64(to, _mm_packus_epi16(narrow_to_uint16(x), _mm_setzero_si128()));
}
ATTNKIT_INLINE void store_float16(void* to, Floats x) { store_as(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#ifdef __AVXVNNI__
#define ATTNKIT_ISA_BYTE_DOT
// In assembly, so that the sums stay in their registers, as in add_product.
ATTNKIT_INLINE Ints dot_shorts(Words a, Words b, Ints sums) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
ATTNKIT_INLINE Ints dot_bytes(Words a, Words b, Ints sums) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
#else
ATTNKIT_INLINE Ints dot_shorts(Words a, Words b, Ints sums) {
  return sums + bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
}
#endif

}  // namespace attnkit::cpu::ATTNKIT_ISA
