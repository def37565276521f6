// The product of a group's heads, on the left, and a panel of keys along the lanes. So a head costs the same however
// few there are, and the sum over heads needs no shuffle.
#pragma once

#include "cpu/index/tile.h"
#include "cpu/products/engine.h"

namespace attnkit::cpu::ATTNKIT_ISA {

using TileScores = float[kMostGroupQueries][kIndexTile];

// Steps come in multiples of this.
constexpr int kIndexSteps = 16;

template <Operands kOperands>
class HeadProduct {
  using Product = Engine<kOperands>;
  // A panel of more floats would not stay in the first cache.
  static constexpr int kNarrowing = kOperands == Operands::kFloats && Product::kVectors * kLanes > 32 ? 2 : 1;
  static constexpr int kTurn = max_of(Product::kDepth, 8);
  static constexpr int kRows = Product::kRows * kNarrowing;

 public:
  static constexpr int kVectors = Product::kVectors / kNarrowing;
  static constexpr int kKeys = kVectors * kLanes;  // in a panel, which is [step, key]
  static_assert(kIndexTile % kKeys == 0 && kIndexSteps % kTurn == 0);

  HeadProduct(const IndexProblem& problem, const IndexGroup& group, int steps)
      : heads_(group.heads),
        panel_(group.staging),
        steps_(steps),
        floor_(problem.weights ? 0 : -kInfinity),
        blocks_(ceil_div(group.size * problem.heads_per_list(), kRows)),
        block_heads_(group.size * problem.heads_per_list() / blocks_),
        larger_blocks_(group.size * problem.heads_per_list() % blocks_),
        lookahead_(problem.keys.keys.main, kIndexTile / kKeys * blocks_ * steps / kTurn) {}

  float* panel() const { return panel_; }
  Lookahead& lookahead() { return lookahead_; }

  // Sets each query's scores of the panel's keys, from scores[query][key] on. A head's sums start from start(head).
  template <class Start>
  void score(TileScores& scores, int key, Start start) {
    for_each_block([&]<int kHeads>(const PackedHead* heads) __attribute__((noinline)) {
      typename Product::Sums dots[kHeads][kVectors];
      ATTNKIT_UNROLL
      for (int i = 0; i < kHeads * kVectors; ++i) dots[i / kVectors][i % kVectors] = start(heads[i / kVectors]);
      Lookahead ahead = lookahead_;
      Product::template multiply<kTurn>(dots, Rows<>{heads->words, sizeof(PackedHead) / sizeof(float)},
                                        Panel{panel_, kKeys}, steps_ / kTurn,
                                        [&]() ATTNKIT_INLINE_LAMBDA { ahead.turn(); });
      lookahead_.follow(ahead);
      weigh(dots, heads, scores, key);
    });
  }

  // Calls visit<count>(first) for blocks of heads. They are even, since a small one would wait for its own sums.
  template <class Visitor>
  ATTNKIT_INLINE void for_each_block(Visitor visit) const {
    const PackedHead* first = heads_;
    for (int block = 0; block < blocks_; ++block) {
      const int count = block_heads_ + (block < larger_blocks_ ? 1 : 0);
      with_count<kRows>(count, [&]<int kHeads>() { visit.template operator()<kHeads>(first); });
      first += count;
    }
  }

  // Adds a block's heads to their queries' scores. They go in order, so a score does not depend on the blocks.
  template <class Sums, int kHeads>
  ATTNKIT_INLINE void weigh(const Sums (&dots)[kHeads][kVectors], const PackedHead* heads, TileScores& scores,
                            int key) const {
    const Floats floor = splat(floor_);
    const bool continues = heads != heads_ && heads[-1].query == heads->query;
    Floats sums[kVectors];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = continues ? load(&scores[heads->query][key + v * kLanes]) : Floats{};
    ATTNKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      const Floats weight = splat(heads[head].weight);
      const int query = heads[head].query;
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] = add_product(max(to_floats(dots[head][v]), floor), weight, sums[v]);
      if (head + 1 < kHeads && heads[head + 1].query == query) continue;
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(&scores[query][key + v * kLanes], sums[v]);
        sums[v] = Floats{};
      }
    }
  }

 private:
  const PackedHead* const heads_;
  float* const panel_;
  const int steps_;
  const float floor_;  // the rectifier's
  const int blocks_;
  const int block_heads_;
  const int larger_blocks_;  // have one head more
  Lookahead lookahead_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
