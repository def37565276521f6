// The primitives that CPU kernels are written over. portable.h lists those that each instruction set supplies; the rest
// are built from them here.
//
// The linker keeps one copy of an inline function or template instance, whichever flags it was compiled with. So all
// that a kernel file defines must be in namespace attnkit::cpu::ATTNKIT_ISA, and what it calls from elsewhere must be
// ATTNKIT_INLINE, compiled out of line, or a template over one of that namespace's types. That rules out most of std.
#pragma once

#include <utility>

#include "cpu/isa/vector.h"

#define ATTNKIT_ISA_HEADER_portable "cpu/isa/portable.h"
#define ATTNKIT_ISA_HEADER_neon "cpu/isa/neon.h"
#define ATTNKIT_ISA_HEADER_neon_dot "cpu/isa/neon.h"
#define ATTNKIT_ISA_HEADER_neon_bf16 "cpu/isa/neon.h"
#define ATTNKIT_ISA_HEADER_neon_mmla "cpu/isa/neon.h"
#define ATTNKIT_ISA_HEADER_avx2 "cpu/isa/avx2.h"
#define ATTNKIT_ISA_HEADER_avx2_vnni "cpu/isa/avx2.h"
#define ATTNKIT_ISA_HEADER_avx512 "cpu/isa/avx512.h"
#define ATTNKIT_ISA_HEADER_avx512_vnni "cpu/isa/avx512.h"
#define ATTNKIT_ISA_HEADER_avx512_bf16 "cpu/isa/avx512.h"
#define ATTNKIT_ISA_HEADER_amx "cpu/isa/avx512.h"
#define ATTNKIT_JOIN(a, b) a##b
#define ATTNKIT_ISA_HEADER(set) ATTNKIT_JOIN(ATTNKIT_ISA_HEADER_, set)
#include ATTNKIT_ISA_HEADER(ATTNKIT_ISA)

// Before a loop over a block of registers, whose count the compiler knows.
#ifdef ATTNKIT_SANITIZED  // with a check at each access, unrolled kernels take many minutes to compile
#define ATTNKIT_UNROLL
#else
#define ATTNKIT_UNROLL _Pragma("GCC unroll 32")
#endif

// After the parameters of a lambda whose captures must stay in registers. gnu::flatten does not always reach it.
#define ATTNKIT_INLINE_LAMBDA __attribute__((always_inline))

namespace attnkit::cpu::ATTNKIT_ISA {

// ---- Lanes

using LaneSequence = std::make_integer_sequence<int, kLanes>;

// 0, 1, 2 ...
ATTNKIT_INLINE Ints lane_indices() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Ints{kLane...}; }
  (LaneSequence{});
}

ATTNKIT_INLINE bool any(Ints mask) { return lane_bits(mask) != 0; }

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <int (*kSource)(int), class Vector>
ATTNKIT_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, kSource(kLane)...);
  }
  (LaneSequence{});
}

// Element i of the result is element sources[i] of x, modulo their number.
template <class Vector, class Indices>
ATTNKIT_INLINE Vector permute(Vector x, Indices sources) {
#ifdef __clang__
  return __builtin_shufflevector(x, sources & (int{sizeof x / sizeof x[0]} - 1));
#else
  return __builtin_shuffle(x, sources);
#endif
}

namespace lanes {
template <int kBit>
constexpr int across(int i) {
  return i ^ kBit;
}
// Of a and b, the lanes whose index has kBit clear (kSet 0) or set (kSet 1); b's go where kBit is set.
template <int kBit, int kSet>
constexpr int halves(int i) {
  return (i & ~kBit) + kSet * kBit + (i & kBit ? kLanes : 0);
}
// In each group of lanes, the even (kParity 0) or odd units of a's group, and then those of b's.
template <int kUnit, int kGroup, int kParity>
constexpr int alternate(int i) {
  const int source = (i % kGroup / kUnit * 2 + kParity) * kUnit + i % kUnit;
  return i / kGroup * kGroup + source % kGroup + source / kGroup * kLanes;
}
template <int kHalf>
constexpr int interleave(int i) {
  return kHalf * kLanes / 2 + i / 2 + i % 2 * kLanes;
}
}  // namespace lanes

// The even lanes and the odd lanes of two vectors laid end to end, and back.
ATTNKIT_INLINE Twin split_alternate(Twin x) {
  return {shuffle<lanes::alternate<1, kLanes, 0>>(x.half[0], x.half[1]),
          shuffle<lanes::alternate<1, kLanes, 1>>(x.half[0], x.half[1])};
}
ATTNKIT_INLINE Twin join_alternate(Twin x) {
  return {shuffle<lanes::interleave<0>>(x.half[0], x.half[1]), shuffle<lanes::interleave<1>>(x.half[0], x.half[1])};
}

// Every lane of the result is all the lanes of x, combined.
template <int kBit = kLanes / 2, class Vector, class Combine>
ATTNKIT_INLINE Vector reduce(Vector x, Combine combine) {
  x = combine(x, shuffle<lanes::across<kBit>>(x, x));
  if constexpr (kBit > 1) x = reduce<kBit / 2>(x, combine);
  return x;
}

template <class Vector>
ATTNKIT_INLINE auto sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; })[0];
}
ATTNKIT_INLINE float max_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); })[0];
}

// Lane i of the result is the sum of the lanes of rows[i], for kLanes rows. Overwrites them. With fewer rows, the same
// holds within each group of kRows lanes. Most additions come first, while the cheap shuffles within 128 bits suffice.
template <int kRows = kLanes, int kLeft = kRows, class Vector>
ATTNKIT_INLINE Vector sum_each(Vector* rows) {
  if constexpr (kLeft > 1) {
    constexpr int kUnit = kRows / kLeft < 4 ? 1 : 4;
    constexpr int kGroup = kUnit == 1 ? min_of(kRows, 4) : kRows;
    ATTNKIT_UNROLL
    for (int i = 0; i < kLeft / 2; ++i) {
      const Vector a = rows[2 * i];
      const Vector b = rows[2 * i + 1];
      rows[i] = shuffle<lanes::alternate<kUnit, kGroup, 0>>(a, b) + shuffle<lanes::alternate<kUnit, kGroup, 1>>(a, b);
    }
    return sum_each<kRows, kLeft / 2>(rows);
  }
  return rows[0];
}

// Transposes kLanes rows in place. Squares of kSide rows and lanes move as a whole.
template <int kSide = 1, int kBit = kLanes / 2, class Vector>
ATTNKIT_INLINE void transpose(Vector* rows) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kBit) continue;
    const Vector a = rows[i];
    const Vector b = rows[i + kBit];
    rows[i] = shuffle<lanes::halves<kBit, 0>>(a, b);
    rows[i + kBit] = shuffle<lanes::halves<kBit, 1>>(a, b);
  }
  if constexpr (kBit > kSide) transpose<kSide, kBit / 2>(rows);
}

// ---- Arithmetic

ATTNKIT_INLINE Floats abs(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & 0x7FFFFFFF); }

// Adding this leaves a number below 2^22 rounded to an integer, in the low bits of the sum.
constexpr float kRounder = 0x1.8p23F;

// To nearest, ties to even, for magnitudes below 2^22.
ATTNKIT_INLINE Ints round_to_ints(Floats x) { return bits_as<Ints>(x + kRounder) - bits_as<int32_t>(kRounder); }

// 2^x for x up to 127, within 2 units in the last place. Exactly 1 at 0, and exactly 0 below -126.5. NaN stays NaN.
ATTNKIT_INLINE Floats exp2(Floats x) {
  constexpr float kBiasedRounder = kRounder + 127;
  x = max(x, splat(-127.F));
  const Floats shifted = x + kBiasedRounder;
  const Floats fraction = x - (shifted - kBiasedRounder);
  Floats power = splat(0.00015345810F);
  for (const float term : {0.0013399931F, 0.0096184891F, 0.055503286F, 0.24022646F, 0.69314718F, 1.F}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return power * bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

ATTNKIT_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

// exp in fewer instructions, from a shorter series. Its results can be subnormal, which is slow unless they are
// flushed.
ATTNKIT_INLINE Floats quick_exp(Floats x) {
#ifdef __AVX512DQ__
  x *= kLog2E;
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats power = splat(0.00186713F);
  for (const float term : {0.00901703F, 0.05579991F, 0.24016445F, 0.69315131F, 1.F}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return _mm512_scalef_ps(power, x);
#else
  constexpr float kBiasedRounder = kRounder + 127;
  x = max(x, splat(-88.F));
  const Floats shifted = multiply_add(x, splat(kLog2E), splat(kBiasedRounder));
  const Floats fraction = multiply_add(x, splat(kLog2E), kBiasedRounder - shifted);
  Floats power = splat(0.0013264736F);
  for (const float term : {0.0096715158F, 0.055507338F, 0.24022242F, 0.69314698F, 1.F}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return power * bits_as<Floats>(bits_as<Words>(shifted) << 23);
#endif
}

ATTNKIT_INLINE Floats tanh(Floats x) {
  // 1 - e cancels near 0, where the series takes over.
  const Floats e = exp2(abs(x) * (-2 * kLog2E));
  const Floats far = (1 - e) / (1 + e);
  const Floats square = x * x;
  Floats series = splat(62.F / 2835);
  for (const float term : {-17.F / 315, 2.F / 15, -1.F / 3, 1.F}) series = multiply_add(series, square, splat(term));
  return square < 0.09F ? series * x : x < 0 ? -far : far;
}

#ifndef ATTNKIT_ISA_PAIR_DOT
// Each lane of `sums` gains the dot product of the two bfloat16 numbers in that lane of a and of b.
ATTNKIT_INLINE Floats dot_pairs(Words a, Words b, Floats sums) {
  return multiply_add(low_halves(a), low_halves(b), multiply_add(high_halves(a), high_halves(b), sums));
}
#endif

#ifndef ATTNKIT_ISA_BYTE_DOT
// The same for four bytes, unsigned in a and signed in b. Exact.
ATTNKIT_INLINE Ints dot_bytes(Words a, Words b, Ints sums) {
  const auto odd = [](Words x) { return bits_as<Words>(bits_as<Shorts>(x) >> 8); };
  return dot_shorts(a & 0x00FF00FF, odd(b << 8), dot_shorts(a >> 8 & 0x00FF00FF, odd(b), sums));
}
#endif

// ---- Memory. These give the same bits as load_float and store_float.

// bfloat16 bits in the low half of each word.
ATTNKIT_INLINE Words round_to_bfloat16(Floats x) {
  const auto bits = bits_as<Words>(x);
  return (x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

ATTNKIT_INLINE Words round_to_float8(Floats x) {
  const Floats magnitude = min(abs(x), splat(kFloat8Max));
  const auto bits = bits_as<Words>(magnitude);
  const Words normal = (bits - (120U << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  const Words code = magnitude < 0x1p-6F ? bits_as<Words>(round_to_ints(magnitude * 0x1p9F)) : normal;
  return x != x ? splat(0x7FU) : code | (bits_as<Words>(x) >> 24 & 0x80);
}

// to_float4: the count of the midpoints that are passed. A tie goes to the even code.
ATTNKIT_INLINE Ints round_to_float4(Floats x) {
  const Floats y = abs(x);
  const Ints passed = (y > 0.25F) + (y >= 0.75F) + (y > 1.25F) + (y >= 1.75F) + (y > 2.5F) + (y >= 3.5F) + (y > 5);
  return x != x ? Ints{} : (bits_as<Ints>(x) >> 28 & 8) - passed;
}

#ifndef ATTNKIT_ISA_PAIR_DOT
// Operands of dot_pairs: two vectors end to end, or lane by lane. Subnormal numbers may become 0.
ATTNKIT_INLINE Words round_to_bfloat16(Floats first, Floats second) {
  uint16_t halves[2][kLanes];
  store_uint16(halves[0], round_to_bfloat16(first));
  store_uint16(halves[1], round_to_bfloat16(second));
  return load_as<Words>(halves);
}
ATTNKIT_INLINE Words round_to_pairs(Floats low, Floats high) {
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
}

// 2 * kLanes numbers, exactly.
ATTNKIT_INLINE Words load_float8_as_bfloat16(const void* from) {
  return round_to_bfloat16(load_float8(from), load_float8(static_cast<const char*>(from) + kLanes));
}
#endif

// round_to_pairs without the rounding.
ATTNKIT_INLINE Words cut_to_pairs(Words low, Words high) {
  return [&]<int... kHalf>(std::integer_sequence<int, kHalf...>) ATTNKIT_INLINE_LAMBDA {
    return bits_as<Words>(
        __builtin_shufflevector(bits_as<Shorts>(low), bits_as<Shorts>(high), (kHalf | 1) + kHalf % 2 * 2 * kLanes...));
  }
  (std::make_integer_sequence<int, 2 * kLanes>{});
}

// Keeps the compiler from loading a vector again for each of its uses.
template <class Vector>
ATTNKIT_INLINE Vector in_register(Vector x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

// Keeps the compiler from taking an address apart, and then spending a register and an addition on each piece.
template <class T>
ATTNKIT_INLINE T opaque(T address) {
  asm("" : "+r"(address));
  return address;
}

// Keeps a sum's steps in the order written. Left alone, GCC regroups them, and then runs out of registers.
template <class Vector>
ATTNKIT_INLINE Vector pinned(Vector x) {
#ifdef __x86_64__
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// multiply_add for a sum that lives in a register. Of x86's three forms, GCC often picks one that overwrites a factor,
// and must then copy sums about.
ATTNKIT_INLINE Floats add_product(Floats a, Floats b, Floats sums) {
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return multiply_add(a, b, sums);
#endif
}

// The kWords 32-bit words at an address, repeated across the lanes.
template <int kWords = 1>
ATTNKIT_INLINE Floats broadcast(const void* from) {
  if constexpr (kWords == 1) return splat(load_as<float>(from));
  if constexpr (kWords == 2) return bits_as<Floats>(load_as<uint64_t>(from) + Longs{});
#ifdef __AVX512F__
  if constexpr (kWords == 4) return _mm512_broadcast_f32x4(load_as<__m128>(from));
#elif defined(__AVX2__)
  if constexpr (kWords == 4) return _mm256_broadcast_ps(static_cast<const __m128*>(from));
#endif
}

template <DType kType>
constexpr int kSizeOf = size_of(kType);

// kLanes elements, at any alignment.
template <DType kType = DType::kFloat32>
ATTNKIT_INLINE Floats load(const void* from) {
  if constexpr (kType == DType::kFloat32) return load_as<Floats>(from);
  if constexpr (kType == DType::kBFloat16) return low_halves(load_uint16(from));
  if constexpr (kType == DType::kFloat16) return load_float16(from);
  if constexpr (kType == DType::kFloat8E4M3) return load_float8(from);
  if constexpr (kType == DType::kInt8) return to_floats(load_int8(from));
  if constexpr (kType == DType::kInt32) return to_floats(load_as<Ints>(from));
}

// from_float4 of kLanes nibbles, the low one of each byte first.
ATTNKIT_INLINE Floats load_float4(const void* from) {
  constexpr float kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.F, -0.5, -1, -1.5, -2, -3, -4, -6};
  Words words = splat(kLanes == 4 ? uint32_t{load_as<uint16_t>(from)} : load_as<uint32_t>(from));
  if (kLanes == 16) words = lane_indices() < 8 ? words : splat(load_as<uint32_t>(static_cast<const char*>(from) + 4));
  const Words nibbles = words >> bits_as<Words>(lane_indices() % 8 * 4);
  Floats x = permute(load(kValues), bits_as<Ints>(nibbles));
  if (kLanes == 4) x = nibbles & 4 ? permute(load(kValues + 4), bits_as<Ints>(nibbles)) : x;
  return kLanes == 16 ? x : bits_as<Floats>(bits_as<Words>(x) | (nibbles << 28 & 0x80000000));
}

// The nibbles that start at bit `shift` of kLanes bytes, less 8.
ATTNKIT_INLINE Floats load_int4(const void* from, int shift) { return to_floats((load_int8(from) >> shift & 15) - 8); }

template <DType kType = DType::kFloat32>
ATTNKIT_INLINE void store(void* to, Floats x) {
  if constexpr (kType == DType::kFloat32) store_as(to, x);
  if constexpr (kType == DType::kBFloat16) store_uint16(to, round_to_bfloat16(x));
  if constexpr (kType == DType::kFloat16) store_float16(to, x != x ? bits_as<Floats>(splat(0x7FFFFFFF)) : x);
  if constexpr (kType == DType::kFloat8E4M3) store_uint8(to, round_to_float8(x));
  if constexpr (kType == DType::kInt8) {
    const Floats bounded = x != x ? Floats{} : min(max(x, splat(-128.F)), splat(127.F));
    store_uint8(to, bits_as<Words>(round_to_ints(bounded)) & 0xFF);
  }
}

// The first `count` lanes only, for the end of a row. The other lanes load as 0.
template <DType kType = DType::kFloat32>
ATTNKIT_INLINE Floats load_first(const void* from, int count) {
  if (count >= kLanes) return load<kType>(from);
  char padded[kVectorBytes] = {};
  memcpy(padded, from, static_cast<size_t>(count) * kSizeOf<kType>);
  return load<kType>(padded);
}

template <DType kType = DType::kFloat32>
ATTNKIT_INLINE void store_first(void* to, Floats x, int count) {
  if (count >= kLanes) return store<kType>(to, x);
  char padded[kVectorBytes];
  store<kType>(padded, x);
  memcpy(to, padded, static_cast<size_t>(count) * kSizeOf<kType>);
}

constexpr bool kHasStoreWhere = kLanes == 16;  // as one instruction

// Stores the lanes in which a comparison held, one after another, and returns their count. Needs room for all lanes.
ATTNKIT_INLINE int store_where(void* to, Words x, Ints mask) {
#ifdef __AVX512DQ__
  const __mmask16 bits = _mm512_movepi32_mask(bits_as<__m512i>(mask));
  store_as(to, _mm512_maskz_compress_epi32(bits, bits_as<__m512i>(x)));
  return __builtin_popcount(bits);
#else
  int count = 0;
  for (int i = 0; i < kLanes; count -= mask[i++]) static_cast<uint32_t*>(to)[count] = x[i];
  return count;
#endif
}

// Returns visit.template operator()<dtype>(), for the three float types, int8 and float8.
template <class Visitor>
ATTNKIT_INLINE auto with_type(DType dtype, Visitor visit) {
  if (dtype == DType::kBFloat16) return visit.template operator()<DType::kBFloat16>();
  if (dtype == DType::kFloat16) return visit.template operator()<DType::kFloat16>();
  if (dtype == DType::kFloat8E4M3) return visit.template operator()<DType::kFloat8E4M3>();
  if (dtype == DType::kInt8) return visit.template operator()<DType::kInt8>();
  return visit.template operator()<DType::kFloat32>();
}

// Calls visit.template operator()<count>(), with the count clamped to between 1 and kMost.
template <int kMost, class Visitor>
ATTNKIT_INLINE void with_count(int count, Visitor visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit.template operator()<kMost>();
}

enum class Level : uint8_t { kFirst, kSecond };

// Asks for a line to be brought into a cache. Any address will do. Zen 5 is up to a third slower if it is asked for
// the second level alone.
template <Level kLevel = Level::kSecond>
ATTNKIT_INLINE void prefetch(const void* at) {
  __builtin_prefetch(at, 0, kLevel == Level::kFirst || kForZen ? 3 : 2);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
