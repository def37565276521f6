// Scalar conversions that give the same bits on the host and on the device. All round to nearest, ties to even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Forced inlining also keeps a copy compiled for one instruction set from being linked into another's code.
#ifdef __CUDACC__
#define ATTNKIT_INLINE __host__ __device__ __forceinline__
#else
#define ATTNKIT_INLINE __attribute__((always_inline)) inline
#endif

namespace attnkit {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2E = 1.44269504088896341F;
constexpr float kLn2 = 0.693147180559945309F;
constexpr float kFloat8Max = 448;
constexpr float kFloat8Least = 0x1p-9F;
constexpr float kFloat4Max = 6;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kNanBits = 0x7FC00000;

template <class T>
ATTNKIT_INLINE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}
template <class T>
ATTNKIT_INLINE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}
template <class T>
ATTNKIT_INLINE constexpr T clamp_to(T x, T low, T high) {
  return min_of(max_of(x, low), high);
}
template <class T, class U>
ATTNKIT_INLINE constexpr auto ceil_div(T x, U divisor) {
  return (x + divisor - 1) / divisor;
}
template <class T, class U>
ATTNKIT_INLINE constexpr auto round_up(T x, U multiple) {
  return ceil_div(x, multiple) * multiple;
}

template <class To, class From>
ATTNKIT_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

ATTNKIT_INLINE float from_bfloat16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

ATTNKIT_INLINE uint16_t to_bfloat16(float x) {
  const auto bits = bits_as<uint32_t>(x);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// The magnitude of a finite small float, given its bits without the sign.
template <int kMantissa, int kBias>
ATTNKIT_INLINE float widen_magnitude(uint32_t bits) {
  if (bits >> kMantissa == 0) return static_cast<float>(bits) / (1 << (kBias - 1 + kMantissa));
  return bits_as<float>((bits << (23 - kMantissa)) + ((127 - kBias) << 23));
}

// The inverse, for a magnitude that does not overflow.
template <int kMantissa, int kBias>
ATTNKIT_INLINE uint32_t narrow_magnitude(float x) {
  constexpr int kDropped = 23 - kMantissa;
  const auto bits = bits_as<uint32_t>(x);
  if (bits < (128 - kBias) << 23) return static_cast<uint32_t>(rintf(x * (1 << (kBias - 1 + kMantissa))));
  return (bits - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

ATTNKIT_INLINE float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  const uint32_t rest = bits & 0x7FFF;
  const float x = rest >= 0x7C00 ? bits_as<float>(0x7F800000 | rest << 13) : widen_magnitude<10, 15>(rest);
  return bits & 0x8000 ? -x : x;
#endif
}

ATTNKIT_INLINE uint16_t to_float16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const uint32_t sign = bits_as<uint32_t>(x) >> 16 & 0x8000;
  if (x != x) return 0x7FFF;
  return static_cast<uint16_t>(sign | (fabsf(x) >= 65520 ? 0x7C00 : narrow_magnitude<10, 15>(fabsf(x))));
#endif
}

ATTNKIT_INLINE float from_float8(uint8_t bits) {
  const uint32_t rest = bits & 0x7F;
  const float x = rest == 0x7F ? bits_as<float>(kNanBits) : widen_magnitude<3, 7>(rest);
  return bits & 0x80 ? -x : x;
}

// Saturates: e4m3fn has no infinity.
ATTNKIT_INLINE uint8_t to_float8(float x) {
  const uint32_t sign = bits_as<uint32_t>(x) >> 24 & 0x80;
  if (x != x) return 0x7F;
  return static_cast<uint8_t>(sign | narrow_magnitude<3, 7>(min_of(fabsf(x), kFloat8Max)));
}

// E2M1, which has neither infinities nor NaN.
ATTNKIT_INLINE float from_float4(uint32_t bits) {
  const float x = widen_magnitude<1, 1>(bits & 7);
  return bits & 8 ? -x : x;
}

// Saturates, and NaN gives 0.
ATTNKIT_INLINE uint32_t to_float4(float x) {
  return x != x ? 0 : (bits_as<uint32_t>(x) >> 28 & 8) | narrow_magnitude<1, 1>(min_of(fabsf(x), kFloat4Max));
}

// Saturates, and NaN gives 0.
ATTNKIT_INLINE int8_t to_int8(float x) { return static_cast<int8_t>(x != x ? 0.F : rintf(clamp_to(x, -128.F, 127.F))); }

// A scale byte e stands for 2^(e - 127), and 255 for NaN.
ATTNKIT_INLINE float from_exponent_byte(uint8_t e) {
  return bits_as<float>(uint32_t{e} << 23 | (e == 0 || e == 255 ? 1U << 22 : 0));
}

}  // namespace attnkit
