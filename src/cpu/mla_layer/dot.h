// One step of a product of tiled weights: a 32-bit lane of each row, times the same columns of a token.
#pragma once

#include "cpu/mla_layer/projection.h"
#include "cpu/products/matrix.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kLineBytes = 64;
constexpr int kTileVectors = kTileRows / kLanes;

template <DType kType>
struct Dot {
  static constexpr bool kInteger = kType == DType::kInt8;
  static constexpr bool kPairs = kType == DType::kBFloat16;
  static constexpr int kLaneBytes = tile_columns(kType) * size_of(kType);
  // Whether the MatrixEngine takes all that is not streamed.
  static constexpr bool kOnMatrix = kHasMatrixEngine && (kInteger || kPairs);
  // Without an instruction for a whole lane, a step takes its even columns and then its odd ones.
  static constexpr int kParts = !kOnMatrix && ((kInteger && !kHasByteDot) || (kPairs && !kHasPairDot)) ? 2 : 1;
  static constexpr Operands kOperands = kInteger                ? (kParts == 1 ? Operands::kQuads : Operands::kShorts)
                                        : kPairs && kParts == 1 ? Operands::kPairs
                                                                : Operands::kFloats;
  using Sums = typename Engine<kOperands>::Sums;
  using Running = RunningSums<kOperands>;
  // Where a tile is several vectors, float8 is widened two at a time. It then comes out divided by kUnit, which the
  // scales make up for.
  static constexpr bool kInTwins = kType == DType::kFloat8E4M3 && kTileVectors > 1;
  static constexpr float kUnit = kInTwins ? kSmallFloat8Scale : 1;

  // One vector of the sixteen lanes at `from`, widened to 32 bits.
  static ATTNKIT_INLINE Words lanes(const char* from, int vector) {
    if constexpr (kInTwins) return bits_as<Words>(load_small_float8(from + vector / 2 * 2 * kLanes).half[vector % 2]);
    from += vector * kLanes * kLaneBytes;
    if constexpr (!kInteger && !kPairs) return bits_as<Words>(load<kType>(from));
    return load_as<Words>(from);
  }

  static ATTNKIT_INLINE Words part_of(Words lanes, int part) {
    // The bias adds its multiple of the token's codes to each sum.
    if constexpr (kParts == 1) return kInteger ? lanes ^ 0x01010101 * kByteDotBias : lanes;
    if constexpr (kPairs) return bits_as<Words>(part == 0 ? low_halves(lanes) : high_halves(lanes));
    // Bytes go to the top of 16 bits, which takes one instruction less than extending their signs.
    return part == 0 ? bits_as<Words>(bits_as<Shorts>(lanes) << 8) : lanes & 0xFF00FF00;
  }

  // What a chunk's sums come to.
  static ATTNKIT_INLINE Sums finish(Running sums) { return finish(sums.total()); }
  static ATTNKIT_INLINE Sums finish(Sums sums) {
    static_assert(int64_t{kChunkSteps} * 4 * 128 * 128 * 256 <= INT32_MAX);
    if constexpr (kInteger && kParts == 2) return sums >> 8;
    return sums;
  }
};

// Keeps the compiler from holding what it has loaded for a later use, in registers that the sums need.
ATTNKIT_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// Fetches the scales of some float8 rows, if the chunk at `column` is the first under them.
ATTNKIT_INLINE void update_scales(const Linear& linear, int row, int rows, int column, float* scales) {
  static_assert((1 << kScaleBlockShift) % kChunkSteps == 0, "a float8 chunk has one scale for each row");
  if (column % (1 << kScaleBlockShift) != 0) return;
  for (int r = 0; r < rows; ++r) scales[r] = *linear.scale_at(row + r, column) * Dot<DType::kFloat8E4M3>::kUnit;
}

// Adds a chunk's sums to `totals`, which are [token][kPanelRows]. With kScaled, each row has a factor in `scales`.
template <DType kType, bool kScaled = kType == DType::kFloat8E4M3, class Sums, int kTokens, int kVectors>
ATTNKIT_INLINE void add_chunk(const Sums (&sums)[kTokens][kVectors], const float* scales, bool first,
                              uint32_t* totals) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kTokens * kVectors; ++i) {
    const int token = i / kVectors;
    const int row = i % kVectors * kLanes;
    auto sum = Dot<kType>::finish(sums[token][i % kVectors]);
    if constexpr (kScaled) sum *= load(scales + row);
    uint32_t* total = totals + token * kPanelRows + row;
    store_as(total, first ? sum : sum + load_as<decltype(sum)>(total));
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
