// The vector types of the kernel set being compiled. They are the compiler's own, so operators, comparisons, ?: and []
// work on them, and a scalar operand is broadcast.
#pragma once

#include "core/view.h"
#include "cpu/runtime/dispatch.h"

#ifndef ATTNKIT_ISA
#error "Only a *kernel.cpp is compiled per kernel set, and only it may include src/cpu/isa"
#endif

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr KernelSet kThisSet = KernelSet::ATTNKIT_ISA_ENUMERATOR;
constexpr bool kIsArm = traits_of(kThisSet).family == Family::kArm;
constexpr int kLanes = lanes_of(kThisSet);
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kRegisters = kLanes == 16 || kIsArm ? 32 : 16;
constexpr int kSumRegisters = kRegisters * 3 / 4;  // the rest hold a product's operands

// Whose caches and prefetchers a set is tuned for.
constexpr bool kForSkylake = kThisSet == KernelSet::kAvx512;
constexpr bool kForIceLake = kThisSet == KernelSet::kAvx512Vnni || kThisSet == KernelSet::kAmx;
constexpr bool kForZen = kThisSet == KernelSet::kAvx512Bf16;  // from Zen 4 on

// Whether dot_pairs and dot_bytes are single instructions. They are correct either way.
constexpr bool kHasPairDot = traits_of(kThisSet).dots >= Dots::kPairs;
constexpr bool kHasByteDot = traits_of(kThisSet).dots >= Dots::kBytes;
// dot_bytes wants this added to the bytes of its first operand, because x86 takes them as unsigned.
#ifdef __ARM_FEATURE_DOTPROD
constexpr uint32_t kByteDotBias = kIsArm ? 0 : 128;
#else
constexpr uint32_t kByteDotBias = 128;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));    // a comparison gives -1 or 0 in each lane
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));  // bits, or the packed operands of a dot product
using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

struct Twin {
  Floats half[2];
};

// Any type from, or to, memory of any alignment.
template <class T>
ATTNKIT_INLINE T load_as(const void* from) {
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
}
template <class T>
ATTNKIT_INLINE void store_as(void* to, T value) {
  memcpy(to, &value, sizeof(T));
}

ATTNKIT_INLINE Floats splat(float x) { return x - Floats{}; }
ATTNKIT_INLINE Ints splat(int32_t x) { return x + Ints{}; }
ATTNKIT_INLINE Words splat(uint32_t x) { return x + Words{}; }

ATTNKIT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The two bfloat16 numbers in each word.
ATTNKIT_INLINE Floats low_halves(Words pairs) { return bits_as<Floats>(pairs << 16); }
ATTNKIT_INLINE Floats high_halves(Words pairs) { return bits_as<Floats>(pairs & 0xFFFF0000); }

// Moves float8 codes, sign-extended to 16 bits, into the fields of a float16, for sets that can widen those. The value
// is then too small by kFloat8AsFloat16Scale. The exponent's top bit starts as the sign, and must end as whether the
// code is NaN, which alone carries into it.
constexpr float kFloat8AsFloat16Scale = 256;
template <class Halves>
ATTNKIT_INLINE Halves float8_as_float16(Halves codes) {
  const Halves fields = codes << 7;
  return fields ^ ((fields + 0x80) & 0x4000);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
