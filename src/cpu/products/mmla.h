// MatrixEngine for Arm's BFMMLA and SMMLA, which multiply two rows by two columns, two steps deep, in one vector. Only
// matrix.h includes this. The architecture defines BFMMLA as two steps of BFDOT, so RunningSums needs nothing more.
#pragma once

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr bool kHasMatrixEngine = true;

class MatrixEngine {
 public:
  static constexpr int kRows = 4;
  static constexpr int kDepth = 4;
  static constexpr bool kArranges = true;
  struct Scope {};

  // Puts each column's two steps side by side.
  ATTNKIT_INLINE static void arrange(const float* strip, int steps, float* to) {
    for (int step = 0; step < steps; step += 2, strip += 2 * kStripColumns, to += 2 * kStripColumns) {
      Floats both[2][kStripVectors];
      ATTNKIT_UNROLL
      for (int i = 0; i < 2 * kStripVectors; ++i) both[i / kStripVectors][i % kStripVectors] = load(strip + i * kLanes);
      ATTNKIT_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        store(to + 2 * v * kLanes, vzip1q_f32(both[0][v], both[1][v]));
        store(to + (2 * v + 1) * kLanes, vzip2q_f32(both[0][v], both[1][v]));
      }
    }
  }

  // A block is four rows by a strip. Its turn takes 32 products, 4 shuffles to pair the rows, and 20 loads.
  template <Operands kOperands, class Pace, class Take>
  ATTNKIT_INLINE static void multiply(const MatrixProduct& given, Pace pace, Take take) {
    using Sums = typename VectorEngine<kOperands>::Sums;
    const MatrixProduct product = given;  // a copy cannot alias what `take` stores
    for (int strip = 0; strip < product.strips; ++strip) {
      for (int row = 0; row < product.rows; row += kRows) {
        const float* left = product.left + row * product.row_pitch;
        const float* right = product.right + strip * product.strip_pitch;
        Sums sums[kRows / 2][kColumnPairs] = {};
        for (const float* end = left + product.steps; left < end; left += kDepth, right += kDepth * kStripColumns) {
          pace(kRows * kStripColumns * kDepth);
          turn(left, product.row_pitch, right, sums);
        }
        ATTNKIT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (row + r >= product.rows) break;
          ATTNKIT_UNROLL
          for (int v = 0; v < kStripVectors; ++v) {
            take(row + r, strip * kStripColumns + v * kLanes,
                 halves(r % 2, sums[r / 2][2 * v], sums[r / 2][2 * v + 1]));
          }
        }
      }
    }
  }

 private:
  static constexpr int kStripVectors = kStripColumns / kLanes;
  static constexpr int kColumnPairs = kStripColumns / 2;

  // The low halves of a and b, or the high ones.
  template <class Vector>
  ATTNKIT_INLINE static Vector halves(int which, Vector a, Vector b) {
    return which == 0 ? __builtin_shufflevector(a, b, 0, 1, 4, 5) : __builtin_shufflevector(a, b, 2, 3, 6, 7);
  }

  ATTNKIT_INLINE static Floats add(Floats rows, Floats columns, Floats sums) {
    return vbfmmlaq_f32(sums, vreinterpretq_bf16_f32(rows), vreinterpretq_bf16_f32(columns));
  }
  ATTNKIT_INLINE static Ints add(Floats rows, Floats columns, Ints sums) {
    return vmmlaq_s32(sums, vreinterpretq_s8_f32(rows), vreinterpretq_s8_f32(columns));
  }

  template <class Sums>
  ATTNKIT_INLINE static void turn(const float* left, int64_t pitch, const float* right,
                                  Sums (&sums)[kRows / 2][kColumnPairs]) {
    const Floats rows[kRows] = {load(left), load(left + pitch), load(left + 2 * pitch), load(left + 3 * pitch)};
    ATTNKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Floats upper = halves(half, rows[0], rows[1]);
      const Floats lower = halves(half, rows[2], rows[3]);
      ATTNKIT_UNROLL
      for (int pair = 0; pair < kColumnPairs; ++pair) {
        const Floats columns = load(right + (half * kColumnPairs + pair) * kLanes);
        sums[0][pair] = add(upper, columns, sums[0][pair]);
        sums[1][pair] = add(lower, columns, sums[1][pair]);
      }
    }
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
