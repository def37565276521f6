// MatrixEngine for AMX, whose eight tiles are 16 rows of 16 words here. Only matrix.h includes this.
//
// On Sapphire Rapids a product of tiles can start every 16 cycles and takes 52, and a load can start every 8. So a
// block is 2 x 2 tiles of sums, which makes four independent products for four loads. Sums leave through memory, some
// 200 cycles later. They are therefore handed over during the next block, whose products also hide that work.
#pragma once

#include "cpu/isa/tiles.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr bool kHasMatrixEngine = true;

class MatrixEngine {
 public:
  static constexpr int kRows = 16;
  static constexpr int kDepth = 16;
  static constexpr bool kArranges = false;
  static void arrange(const float* /*strip*/, int /*steps*/, float* /*to*/) {}

  // Puts back the thread's own configuration, as ggml loads its one only once. A thread that had none gets its tiles
  // released, so that the kernel need not save them. No caller may count on what the tiles hold.
  class Scope {
   public:
    ATTNKIT_INLINE Scope() {
      static constexpr Configuration kSquares{
          .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
      tiles::read_configuration(&saved_);
      tiles::configure(&kSquares);
    }
    ATTNKIT_INLINE ~Scope() { tiles::configure(&saved_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    struct alignas(64) Configuration {
      uint8_t palette;
      uint8_t reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    Configuration saved_;
  };

  template <Operands kOperands, class Pace, class Take>
  ATTNKIT_INLINE static void multiply(const MatrixProduct& given, Pace pace, Take take) {
    using Sums = typename VectorEngine<kOperands>::Sums;
    const MatrixProduct product = given;  // a copy stays in registers across the instructions that touch memory
    alignas(64) float stored[kSide][kSide];
    Block waiting;
    const float* next = stored[0];
    const auto hand_over = [&](int rows) ATTNKIT_INLINE_LAMBDA {
      for (const int end = min_of(waiting.row + rows, waiting.end); waiting.row < end; ++waiting.row, next += kSide) {
        ATTNKIT_UNROLL
        for (int c = 0; c < kSide; c += kLanes) {
          if (c < kStripColumns || waiting.wide) take(waiting.row, waiting.column + c, load_as<Sums>(next + c));
        }
      }
    };

    // A block's first turn comes too soon after the stores.
    const int rows_per_turn = ceil_div(kSide, max_of(product.steps / kDepth - 1, 1));
    for (int row = 0; row < product.rows; row += kSide) {
      for (int strip = 0; strip < product.strips; strip += 2) {
        const Block block{row, min_of(row + kSide, product.rows), strip * kStripColumns, strip + 1 < product.strips};
        const float* left = product.left + row * product.row_pitch;
        const float* right = product.right + strip * product.strip_pitch;
        clear_sums();
        for (int step = 0; step < product.steps; step += kDepth) {
          turn<kOperands>(product, block, left + step, right + step * kStripColumns);
          pace(kRows * kStripColumns * kDepth << (int{block.tall()} + int{block.wide}));
          if (step > 0 || product.steps == kDepth) hand_over(rows_per_turn);
        }
        store_sums(block, stored);
        waiting = block;
        next = stored[0];
      }
    }
    hand_over(kSide);
  }

 private:
  static constexpr int kSide = 2 * kRows;
  static constexpr int64_t kWordBytes = sizeof(float);

  // Tiles 0 to 3 are the sums, row by row.
  enum Tile : uint8_t { kUpper = 4, kLower, kFirstStrip, kSecondStrip };

  struct Block {
    int row = 0;
    int end = 0;
    int column = 0;
    bool wide = false;

    ATTNKIT_INLINE bool tall() const { return end - row > kRows; }
  };

  ATTNKIT_INLINE static void clear_sums() {
    tiles::clear<0>();
    tiles::clear<1>();
    tiles::clear<2>();
    tiles::clear<3>();
  }

  template <Operands kOperands, int kSums, int kLeft, int kRight>
  ATTNKIT_INLINE static void dot() {
    static_assert(kOperands == Operands::kPairs || kOperands == Operands::kQuads);
    if constexpr (kOperands == Operands::kPairs) tiles::dot_pairs<kSums, kLeft, kRight>();
    if constexpr (kOperands == Operands::kQuads) tiles::dot_bytes<kSums, kLeft, kRight>();
  }

  // Tiles are not renamed, so each is loaded as late as may be, when the last turn's products have let go of it.
  template <Operands kOperands>
  ATTNKIT_INLINE static void turn(const MatrixProduct& product, const Block& block, const float* left,
                                  const float* right) {
    tiles::load<kUpper>(left, product.row_pitch * kWordBytes);
    tiles::load<kFirstStrip>(right, kStripColumns * kWordBytes);
    dot<kOperands, 0, kUpper, kFirstStrip>();
    if (block.wide) {
      tiles::load<kSecondStrip>(right + product.strip_pitch, kStripColumns * kWordBytes);
      dot<kOperands, 1, kUpper, kSecondStrip>();
    }
    if (!block.tall()) return;
    tiles::load<kLower>(left + kRows * product.row_pitch, product.row_pitch * kWordBytes);
    dot<kOperands, 2, kLower, kFirstStrip>();
    if (block.wide) dot<kOperands, 3, kLower, kSecondStrip>();
  }

  ATTNKIT_INLINE static void store_sums(const Block& block, float (&to)[kSide][kSide]) {
    tiles::store<0>(&to[0][0], sizeof(to[0]));
    if (block.wide) tiles::store<1>(&to[0][kStripColumns], sizeof(to[0]));
    if (block.tall()) tiles::store<2>(&to[kRows][0], sizeof(to[0]));
    if (block.tall() && block.wide) tiles::store<3>(&to[kRows][kStripColumns], sizeof(to[0]));
  }
};

// By Intel's manual, an instruction sums the low and the high halves of its pairs apart, and then adds both to the
// tile.
template <>
struct RunningSums<Operands::kPairs> {
  static constexpr int kGroup = MatrixEngine::kDepth;
  static constexpr int kVectors = 3;
  Floats low, high, closed;

  // Should a processor round otherwise, a caller that needs the same bits must leave all its products to the engine.
  static bool matches_engine() {
    static const bool kMatches = compare_with_engine();
    return kMatches;
  }
  ATTNKIT_INLINE void add(Words right, Words left) {
    low = add_product(low_halves(right), low_halves(left), low);
    high = add_product(high_halves(right), high_halves(left), high);
  }
  ATTNKIT_INLINE void close_group() {
    closed = total();
    low = high = Floats{};
  }
  ATTNKIT_INLINE Floats total() const { return closed + (low + high); }

 private:
  [[gnu::noinline]] static bool compare_with_engine() {
    constexpr int kSteps = 2 * kGroup;
    // Numbers of either sign, from 2^-15 to 2, so that most additions round. Both sides are the same ones.
    alignas(64) float words[kSteps * kStripColumns];
    uint32_t random = 1;
    for (float& word : words) {
      random = random * 1664525 + 1013904223;
      word = bits_as<float>(((random ^ random >> 15) & 0x87FF87FF) | 0x38003800);
    }
    bool same = true;
    const MatrixEngine::Scope scope;
    MatrixEngine::multiply<Operands::kPairs>(
        {words, kSteps, words, 0, MatrixEngine::kRows, 1, kSteps}, [](int /*products*/) {},
        [&](int row, int column, Floats sums) {
          RunningSums own{};
          for (int step = 0; step < kSteps; ++step) {
            if (step == kGroup) own.close_group();
            own.add(load_as<Words>(words + step * kStripColumns + column),
                    bits_as<Words>(broadcast(words + row * kSteps + step)));
          }
          same = same && !any(own.total() != sums);
        });
    return same;
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
