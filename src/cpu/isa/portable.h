// What each instruction set must supply, in plain C++.
#pragma once

#include "cpu/isa/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// a * b + c, fused where the set can.
ATTNKIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// Like max_of and min_of, these give `a` if either is NaN.
ATTNKIT_INLINE Floats max(Floats a, Floats b) { return a < b ? b : a; }
ATTNKIT_INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }

// A bit for each lane in which a comparison held.
ATTNKIT_INLINE uint32_t lane_bits(Ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

// kLanes narrow numbers from memory.
ATTNKIT_INLINE Words load_uint16(const void* from) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load_as<Narrow>(from), Words);
}
ATTNKIT_INLINE Ints load_int8(const void* from) {
  return bits_as<Ints>(splat(load_as<uint32_t>(from)) * Words{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
}
ATTNKIT_INLINE Floats load_float16(const void* from) {
  const Words bits = load_uint16(from);
  const Words rest = bits & 0x7FFF;
  const auto normal = (rest << 13) + (rest >= 0x7C00 ? splat(224U << 23) : splat(112U << 23));
  const auto subnormal = bits_as<Words>(to_floats(bits_as<Ints>(rest)) * 0x1p-24F);
  return bits_as<Floats>((rest < 0x400 ? subnormal : normal) | (bits ^ rest) << 16);
}
ATTNKIT_INLINE Floats load_float8(const void* from) {
  const auto bits = bits_as<Words>(load_int8(from));
  const Words rest = bits & 0x7F;
  const Words normal = rest == 0x7F ? splat(0x7FC00000U) : (rest << 20) + (120U << 23);
  const auto subnormal = bits_as<Words>(to_floats(bits_as<Ints>(rest)) * 0x1p-9F);
  return bits_as<Floats>((rest < 8 ? subnormal : normal) | (bits & 0x80000000));
}

// 2 * kLanes float8 numbers, each divided by kSmallFloat8Scale if that saves a multiplication.
constexpr float kSmallFloat8Scale = 1;
ATTNKIT_INLINE Twin load_small_float8(const void* from) {
  return {load_float8(from), load_float8(static_cast<const char*>(from) + kLanes)};
}

// Half a vector from each address.
ATTNKIT_INLINE Words load_halves(const void* low, const void* high) {
  return bits_as<Words>(Longs{load_as<uint64_t>(low), load_as<uint64_t>(high)});
}

// 2 * kLanes int8 numbers from memory, as the int16 operands of dot_shorts.
ATTNKIT_INLINE Words load_int8_as_shorts(const void* from) {
  using Narrow = int8_t __attribute__((vector_size(2 * kLanes)));
  return bits_as<Words>(__builtin_convertvector(load_as<Narrow>(from), Shorts));
}

// kLanes numbers to memory. They must fit the narrow type.
ATTNKIT_INLINE void store_uint16(void* to, Words x) {
  for (int i = 0; i < kLanes; ++i) static_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(x[i]);
}
ATTNKIT_INLINE void store_uint8(void* to, Words x) {
  for (int i = 0; i < kLanes; ++i) static_cast<uint8_t*>(to)[i] = static_cast<uint8_t>(x[i]);
}
ATTNKIT_INLINE void store_float16(void* to, Floats x) {
  for (int i = 0; i < kLanes; ++i) static_cast<uint16_t*>(to)[i] = to_float16(x[i]);
}

// Each lane of `sums` gains the dot product of the two int16 numbers in that lane of a and of b.
ATTNKIT_INLINE Ints dot_shorts(Words a, Words b, Ints sums) {
  const auto low = [](Words x) { return bits_as<Ints>(x << 16) >> 16; };
  const auto high = [](Words x) { return bits_as<Ints>(x) >> 16; };
  return sums + low(a) * low(b) + high(a) * high(b);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
