// The one seam under every product of tiles: attention's scores and values, the indexer and the projections. Callers
// cut their work by an engine's block sizes, bring the operands of operands.h, and get a block of sums as vectors.
#pragma once

#include "cpu/products/operands.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Multiplies a broadcast word by a vector at a time, with the sums in registers.
template <Operands kOperands>
struct VectorEngine {
  using Sums = std::conditional_t<kOperands == Operands::kShorts || kOperands == Operands::kQuads, Ints, Floats>;

  // The best block is this many rows by vectors, and its steps come in multiples of kDepth.
  static constexpr int kVectors = kRegisters / 8;
  static constexpr int kRows = kSumRegisters / kVectors;
  static constexpr int kDepth = 1;

  // One step, lane by lane.
  ATTNKIT_INLINE static Sums add(Floats right, Floats left, Sums sums) {
    if constexpr (kOperands == Operands::kFloats) return add_product(right, left, sums);
    if constexpr (kOperands == Operands::kPairs) return dot_pairs(bits_as<Words>(right), bits_as<Words>(left), sums);
    // Integer sums may be regrouped, which would take more registers than there are.
    if constexpr (kOperands == Operands::kShorts)
      return pinned(dot_shorts(bits_as<Words>(right), bits_as<Words>(left), sums));
    if constexpr (kOperands == Operands::kQuads)
      return pinned(dot_bytes(bits_as<Words>(right), bits_as<Words>(left), sums));
  }

  // Adds one or more turns of kTurn steps each, and calls pace() before each turn, for the caller to prefetch. A sum
  // does not depend on the shape of the block that it is in.
  template <int kTurn, int kBlockRows, int kBlockVectors, class Left, class Right, class Pace>
  ATTNKIT_INLINE static void multiply(Sums (&sums)[kBlockRows][kBlockVectors], Left&& left, Right&& right,
                                      int64_t turns, Pace pace) {
    do {
      pace();
      ATTNKIT_UNROLL
      for (int step = 0; step < kTurn; ++step) {
        Floats columns[kBlockVectors];
        ATTNKIT_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) columns[v] = right(step, v);
        ATTNKIT_UNROLL
        for (int row = 0; row < kBlockRows; ++row) {
          const Floats word = left(row, step);
          ATTNKIT_UNROLL
          for (int v = 0; v < kBlockVectors; ++v) sums[row][v] = add(columns[v], word, sums[row][v]);
        }
      }
      left.advance(kTurn);
      right.advance(kTurn);
    } while (--turns > 0);
  }
};

// This kernel set's engine for each kind of operands.
template <Operands kOperands>
using Engine = VectorEngine<kOperands>;

ATTNKIT_INLINE Floats to_floats(Floats x) { return x; }

}  // namespace attnkit::cpu::ATTNKIT_ISA
