// The engine for a set's matrix instructions, if it has any. Those want their operands in memory and keep their sums
// in a form of their own, so this engine takes a whole product, and hands the sums back a vector at a time.
//
//   struct MatrixEngine {
//     // The left side must be readable up to a multiple of kRows rows. Steps come in multiples of kDepth.
//     static constexpr int kRows, kDepth;
//     // Whether a strip must go through arrange() first, which may work in place.
//     static constexpr bool kArranges;
//     static void arrange(const float* strip, int steps, float* to);
//     // Must be alive, on this thread, around any product.
//     class Scope;
//     // Calls take(row, first column, sums) once for each vector of sums, and every so often pace(products), with the
//     // count of words multiplied since the last. For kPairs and kQuads, whose bytes are signed on both sides.
//     template <Operands> static void multiply(const MatrixProduct&, Pace pace, Take take);
//   };
//
// A sum depends on its own row and column alone.
#pragma once

#include "cpu/products/engine.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// The right side is strips of this many columns, each [step][column].
constexpr int kStripColumns = 16;

// Distances are in words.
struct MatrixProduct {
  const float* left;  // [row][step]
  int64_t row_pitch;
  const float* right;
  int64_t strip_pitch;
  int rows;
  int strips;
  int steps;
};

// A vector of sums that is taken step by step, with the bits that MatrixEngine would give it.
template <Operands kOperands>
struct RunningSums {
  using Sums = typename VectorEngine<kOperands>::Sums;
  // If not 0, close_group() is due after each so many steps, and subnormal numbers must be flushed.
  static constexpr int kGroup = 0;
  static constexpr int kVectors = 1;  // the registers that it takes
  Sums sums;

  ATTNKIT_INLINE static bool matches_engine() { return true; }
  ATTNKIT_INLINE void add(Words right, Words left) {
    sums = pinned(VectorEngine<kOperands>::add(bits_as<Floats>(right), bits_as<Floats>(left), sums));
  }
  ATTNKIT_INLINE void close_group() {}
  ATTNKIT_INLINE Sums total() const { return sums; }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA

// cmake/Cpu.cmake names a set's engine. Each defines kHasMatrixEngine too.
#if defined(ATTNKIT_ENGINE_AMX)
#include "cpu/products/amx.h"
#elif defined(ATTNKIT_ENGINE_MMLA)
#include "cpu/products/mmla.h"
#else
namespace attnkit::cpu::ATTNKIT_ISA {

constexpr bool kHasMatrixEngine = false;

// Lets the callers compile. They never get as far as a product.
struct MatrixEngine {
  static constexpr int kRows = 1;
  static constexpr int kDepth = 1;
  static constexpr bool kArranges = false;
  static void arrange(const float* /*strip*/, int /*steps*/, float* /*to*/) {}
  struct Scope {};
  template <Operands, class Pace, class Take>
  static void multiply(const MatrixProduct& /*product*/, Pace /*pace*/, Take /*take*/) {}
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
#endif
