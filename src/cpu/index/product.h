// The product of a group's heads, on the left, and a panel of keys along the lanes. So a head costs the same however
// few there are, and the sum over heads needs no shuffle.
#pragma once

#include "cpu/index/tile.h"
#include "cpu/products/matrix.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using TileScores = float[kMostGroupQueries][kIndexTile];

// Steps come in multiples of this.
constexpr int kIndexSteps = 16;

// Takes the even and the odd units of vectors that are kDistance apart.
template <int kUnit, int kGroup, int kDistance>
ATTNKIT_INLINE void deal(Floats (&square)[kLanes]) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Floats a = square[i];
    const Floats b = square[i + kDistance];
    square[i] = shuffle<lanes::alternate<kUnit, kGroup, 0>>(a, b);
    square[i + kDistance] = shuffle<lanes::alternate<kUnit, kGroup, 1>>(a, b);
  }
}

// Calls take(i, word i of every key) for a vector of words from each of kLanes keys. Unlike transpose()'s, each of
// these shuffles is one instruction that overwrites no operand and needs no register for its indices.
template <class LoadKey, class Take>
ATTNKIT_INLINE void transpose_square(LoadKey load_key, Take take) {
  Floats square[kLanes];
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load_key(i);
  deal<1, 4, 1>(square);
  deal<1, 4, 2>(square);
  if constexpr (kLanes > 4) deal<4, kLanes, 4>(square);
  if constexpr (kLanes > 8) deal<4, kLanes, 8>(square);
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) take(i, square[i]);
}

template <Operands kOperands>
class HeadProduct {
  using Product = Engine<kOperands>;
  using Ahead = Lookahead<kOperands == Operands::kQuads>;
  // A wider panel of floats takes fewer loads, but must stay in the first cache.
  static constexpr int kMostFloatKeys = kForIceLake ? 64 : 32;
  static constexpr int kNarrowing =
      kOperands == Operands::kFloats && Product::kVectors * kLanes > kMostFloatKeys ? 2 : 1;
  static constexpr int kTurn = max_of(Product::kDepth, kLanes == 8 ? 16 : 8);
  static constexpr int kFewBlocks = 3;
  static constexpr int kRows = Product::kRows * kNarrowing;

 public:
  static constexpr int kVectors = Product::kVectors / kNarrowing;
  static constexpr int kKeys = kVectors * kLanes;  // in a panel, which is [step, key], or strips for a matrix engine
  static constexpr bool kOnMatrix = kHasMatrixEngine && kOperands != Operands::kFloats;
  static constexpr int kStepPitch = kOnMatrix ? kStripColumns : kKeys;
  static_assert(kKeys % kStepPitch == 0 && kIndexSteps % MatrixEngine::kDepth == 0 &&
                MatrixEngine::kRows <= kSpareHeads + 1);
  static_assert(kIndexTile % kKeys == 0 && kIndexSteps % kTurn == 0);
  using Dots = Floats[kVectors];  // of one head

  // The caller calls staging_turn() that many times for each tile.
  HeadProduct(const IndexProblem& problem, const IndexGroup& group, int steps, int staging_turns)
      : heads_(group.heads),
        panel_(group.staging),
        steps_(steps),
        floor_(problem.weights ? 0 : -kInfinity),
        count_(group.size * problem.heads_per_list()),
        blocks_(ceil_div(count_, kRows)),
        block_heads_(count_ / blocks_),
        larger_blocks_(count_ % blocks_),
        lookahead_(problem.keys.keys.main, product_turns() + (waits_for_memory() ? staging_turns : 0)) {}

  float* panel() const { return panel_; }
  // Where score() wants the first step of the kLanes keys from this one on.
  float* column(int key) const { return panel_ + key / kStepPitch * kStepPitch * steps_ + key % kStepPitch; }
  float floor() const { return floor_; }
  Ahead& lookahead() { return lookahead_; }

  // A prefetch that misses the TLB stalls, which only a product has enough work in flight to hide.
  ATTNKIT_INLINE void staging_turn() {
    if (waits_for_memory()) lookahead_.turn();
  }

  // Sets each query's scores of the panel's keys, from scores[query][key] on. A head's sums start from start(head),
  // which undoes kByteDotBias. A matrix engine takes its bytes without that bias.
  template <class Start>
  void score(TileScores& scores, int key, Start start) {
    if constexpr (kOnMatrix) {
      MatrixEngine::arrange(panel_, kKeys / kStripColumns * steps_, panel_);
      score_with<true>(scores, key,
                       [&](const PackedHead* heads, int count, Dots* dots) { multiply_on_matrix(heads, count, dots); });
    } else {
      score_on_vectors(scores, key, start);
    }
  }

  // The same, with the dot products of each block of heads from multiply<count>(heads, dots). Blocks are even, since a
  // small one would wait for its own sums. Heads are added in order, so a score does not depend on the blocks.
  template <bool kMatrix = false, class Multiply>
  ATTNKIT_INLINE void score_with(TileScores& scores, int key, Multiply multiply) const {
    const PackedHead* heads = heads_;
    int query = 0;
    Dots sums = {};
    const auto finish_query = [&]() ATTNKIT_INLINE_LAMBDA {
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(&scores[query][key + v * kLanes], sums[v]);
        sums[v] = Floats{};
      }
      ++query;
    };
    for (int block = 0; block < (kMatrix ? ceil_div(count_, kMatrixHeads) : blocks_); ++block) {
      const int count = kMatrix ? min_of(count_ - block * kMatrixHeads, kMatrixHeads)
                                : block_heads_ + (block < larger_blocks_ ? 1 : 0);
      // Through memory: weighing them in registers makes GCC spill sums inside the product's loop.
      Dots dots[kMatrix ? kMatrixHeads : kRows];
      if constexpr (kMatrix) {
        multiply(heads, count, dots);
      } else {
        with_count<kRows>(count, [&]<int kHeads>() { multiply.template operator()<kHeads>(heads, dots); });
      }
      const Floats floor = splat(floor_);
      for (int i = 0; i < count; ++i, ++heads) {
        if (heads->query != query) finish_query();
        const Floats weight = splat(heads->weight);
        ATTNKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = add_product(max(dots[i][v], floor), weight, sums[v]);
      }
    }
    finish_query();
  }

 private:
  static constexpr int kMatrixHeads = 64;      // to a product
  static constexpr int kMatrixTurn = 8 << 10;  // in products of two words

  bool waits_for_memory() const { return kOnMatrix || blocks_ <= kFewBlocks; }

  int product_turns() const {
    if (!kOnMatrix) return kIndexTile / kKeys * blocks_ * steps_ / kTurn;
    return round_up(count_, MatrixEngine::kRows) * steps_ / (kMatrixTurn / kIndexTile);
  }

  template <class Start>
  void score_on_vectors(TileScores& scores, int key, Start start) {
    score_with(
        scores, key, [&]<int kHeads>(const PackedHead* heads, Dots* dots) __attribute__((noinline)) {
          typename Product::Sums sums[kHeads][kVectors];
          ATTNKIT_UNROLL
          for (int i = 0; i < kHeads * kVectors; ++i) sums[i / kVectors][i % kVectors] = start(heads[i / kVectors]);
          Ahead ahead = lookahead_;
          Product::template multiply<kTurn>(sums, Rows<>{heads->words, sizeof(PackedHead) / sizeof(float)},
                                            Panel{panel_, kKeys}, steps_ / kTurn,
                                            [&]() ATTNKIT_INLINE_LAMBDA { ahead.turn(); });
          lookahead_.follow(ahead);
          ATTNKIT_UNROLL
          for (int i = 0; i < kHeads * kVectors; ++i)
            dots[i / kVectors][i % kVectors] = to_floats(sums[i / kVectors][i % kVectors]);
        });
  }

  [[gnu::noinline]] void multiply_on_matrix(const PackedHead* heads, int count, Dots* dots) {
    Ahead ahead = lookahead_;
    int due = due_;
    MatrixEngine::multiply<kOperands>(
        {heads->words, sizeof(PackedHead) / sizeof(float), panel_, int64_t{steps_} * kStripColumns, count,
         kKeys / kStripColumns, steps_},
        [&](int work) ATTNKIT_INLINE_LAMBDA {
          for (due += work; due >= kMatrixTurn; due -= kMatrixTurn) ahead.turn();
        },
        [=](int head, int key, auto sums) ATTNKIT_INLINE_LAMBDA { dots[head][key / kLanes] = to_floats(sums); });
    lookahead_.follow(ahead);
    due_ = due;
  }

  const PackedHead* const heads_;
  float* const panel_;
  const int steps_;
  const float floor_;  // the rectifier's
  const int count_;    // of heads
  const int blocks_;
  const int block_heads_;
  const int larger_blocks_;  // have one head more
  Ahead lookahead_;
  int due_ = 0;  // a matrix engine's work since the lookahead's last turn
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
