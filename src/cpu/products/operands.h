// The two sides of a product, sums[row][column] += the sum over steps of left[row][step] * right[step][column]. An
// element of either is a 32-bit word, and the columns lie along the vector lanes. Each view here gives its next few
// steps, and then advances.
#pragma once

#include "cpu/isa/simd.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// What a word holds.
enum class Operands : uint8_t {
  kFloats,
  kPairs,   // two bfloat16
  kShorts,  // two int16
  kQuads,   // four int8; those on the right have kByteDotBias added
};

// For bfloat16 numbers.
constexpr Operands kBestOperands = kHasPairDot ? Operands::kPairs : Operands::kFloats;

ATTNKIT_INLINE constexpr int channels_per_word(Operands operands) {
  return operands == Operands::kFloats ? 1 : operands == Operands::kQuads ? 4 : 2;
}

// Turns whole vectors of floats, in place, into words that hold them exactly.
ATTNKIT_INLINE void pack_words(Operands operands, float* row, int channels) {
  for (int c = 0; operands != Operands::kFloats && c < channels; c += kLanes) {
    const Floats x = load(row + c);
    const auto integers = bits_as<Words>(round_to_ints(x));
    if (operands == Operands::kQuads) {
      store_uint8(row + c / 4, integers & 0xFF);
    } else {
      store_uint16(row + c / 2, operands == Operands::kPairs ? bits_as<Words>(x) >> 16 : integers & 0xFFFF);
    }
  }
}

// Turns a vector of words from each of kLanes columns into the first `steps` steps of a Panel. With kWords, a step is
// that many words of a column, in adjacent lanes, and so kWords vectors.
template <int kWords = 1, class LoadColumn>
ATTNKIT_INLINE void pack_panel(LoadColumn load_column, void* to, int64_t step_pitch, int steps = kLanes / kWords) {
  decltype(load_column(0)) square[kLanes];
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load_column(i);
  transpose<kWords>(square);
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i / kWords < steps)
      store_as(static_cast<float*>(to) + i / kWords * step_pitch + i % kWords * kLanes, square[i]);
  }
}

// A left side at fixed distances, in words. With kWords, a step is that many adjacent words.
template <int kWords = 1>
struct Rows {
  const float* data;
  int64_t row_pitch;
  int64_t step_pitch = kWords;

  ATTNKIT_INLINE Floats operator()(int row, int step) const {
    return broadcast<kWords>(data + row * row_pitch + step * step_pitch);
  }
  ATTNKIT_INLINE void advance(int steps) { data = opaque(data + steps * step_pitch); }
};

// A right side.
struct Panel {
  const float* data;
  int64_t step_pitch;

  ATTNKIT_INLINE Floats operator()(int step, int vector) const {
    return in_register(load(data + step * step_pitch + vector * kLanes));
  }
  ATTNKIT_INLINE void advance(int steps) { data += steps * step_pitch; }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
