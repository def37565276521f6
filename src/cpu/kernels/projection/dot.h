// One step of a product of tiled weights: a 32-bit lane of each row, times the same columns of a token.
#pragma once

#include <type_traits>

#include "cpu/kernels/projection.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kLineBytes = 64;

template <DType kType>
struct Dot {
  static constexpr bool kInteger = kType == DType::kInt8;
  static constexpr bool kPairs = kType == DType::kBFloat16;
  static constexpr int kLaneBytes = tile_columns(kType) * size_of(kType);
  // Without an instruction for a whole lane, a step takes its even columns and then its odd ones.
  static constexpr int kParts = (kInteger && !kHasByteDot) || (kPairs && !kHasPairDot) ? 2 : 1;
  using Sums = std::conditional_t<kInteger, Ints, Floats>;

  static ATTNKIT_INLINE Words weights(const char* from, int part) {
    if constexpr (!kInteger && !kPairs) return bits_as<Words>(load<kType>(from));
    const auto lanes = load_as<Words>(from);
    // The bias adds its multiple of the token's codes to each sum.
    if constexpr (kParts == 1) return kInteger ? lanes ^ 0x01010101 * kByteDotBias : lanes;
    if constexpr (kPairs) return bits_as<Words>(part == 0 ? low_halves(lanes) : high_halves(lanes));
    // Bytes go to the top of 16 bits, which takes one instruction less than extending their signs.
    return part == 0 ? bits_as<Words>(bits_as<Shorts>(lanes) << 8) : lanes & 0xFF00FF00;
  }

  static ATTNKIT_INLINE Sums add(Words weight, Words token, Sums sums) {
    if constexpr (kInteger) {
      return kParts == 1 ? dot_bytes(weight, token, sums) : dot_shorts(weight, token, sums);
    } else if constexpr (kPairs && kParts == 1) {
      return dot_pairs(weight, token, sums);
    } else {
      return add_product(bits_as<Floats>(weight), bits_as<Floats>(token), sums);
    }
  }

  // What a chunk's sums come to.
  static ATTNKIT_INLINE Sums finish(Sums sums) {
    static_assert(int64_t{kChunkSteps} * 4 * 128 * 128 * 256 <= INT32_MAX);
    if constexpr (kInteger && kParts == 2) return sums >> 8;
    return sums;
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
