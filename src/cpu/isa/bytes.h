// Primitives on vectors of bytes.
#pragma once

#include "cpu/isa/simd.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

// 2 * kLanes of them.
ATTNKIT_INLINE Shorts load_uint8_as_shorts(const void* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would widen each half apart
  return bits_as<Shorts>(_mm256_cvtepu8_epi16(load_as<__m128i>(from)));
#else
  return bits_as<Shorts>(load_int8_as_shorts(from)) & 0xFF;
#endif
}

constexpr int by_place_in_word(int word) { return word % (kLanes / 4) * 4 + word / (kLanes / 4); }

// The first byte of every word, then the second, and so on. Each of the two shuffles is one instruction.
ATTNKIT_INLINE Words split_bytes(Words words) {
  const auto within_128_bits = []<int... kByte>(Bytes x, std::integer_sequence<int, kByte...>) ATTNKIT_INLINE_LAMBDA {
    return __builtin_shufflevector(x, x, kByte / 16 * 16 + kByte % 4 * 4 + kByte / 4 % 4 ...);
  };
  words = bits_as<Words>(within_128_bits(bits_as<Bytes>(words), std::make_integer_sequence<int, kVectorBytes>{}));
  return shuffle<by_place_in_word>(words, words);
}

// Replaces each byte, which must be below 16, by that entry of a table.
ATTNKIT_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
#if defined(__AVX512BW__)
  return bits_as<Words>(_mm512_shuffle_epi8(bits_as<__m512i>(broadcast<4>(table)), bits_as<__m512i>(indices)));
#elif defined(__AVX2__)
  return bits_as<Words>(_mm256_shuffle_epi8(bits_as<__m256i>(load_halves(table, table)), bits_as<__m256i>(indices)));
#else
  auto bytes = bits_as<Bytes>(indices);
#if defined(__clang__)
  bytes = __builtin_shufflevector(load_as<Bytes>(table), bytes);
#else
  bytes = __builtin_shuffle(load_as<Bytes>(table), bytes);
#endif
  return bits_as<Words>(bytes);
#endif
}

// The dot product of each two bytes, unsigned in a and signed in b. It must fit 16 bits.
ATTNKIT_INLINE Shorts multiply_bytes(Words a, Words b) {
#if defined(__AVX512BW__)
  return bits_as<Shorts>(_mm512_maddubs_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif defined(__AVX2__)
  return bits_as<Shorts>(_mm256_maddubs_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#else
  return bits_as<Shorts>(a & 0x00FF00FF) * (bits_as<Shorts>(b << 8) >> 8) +
         bits_as<Shorts>(a >> 8 & 0x00FF00FF) * (bits_as<Shorts>(b) >> 8);
#endif
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
