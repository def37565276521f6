// Products of small int8 numbers above the dot product's peak rate, by Winograd's inner product of 1968. For channels
// a and b of a key, and x and y of a head,
//
//     a x + b y = (a + y)(b + x) - a b - x y.
//
// The last two terms belong to the key alone and to the head alone, so two steps take one dot product and two
// additions. That pays on Zen, where four pipes add and only two multiply. Half of the steps are crossed in this way,
// which gives all four work. The sums are the same integers as the plain product's.
#pragma once

#include "cpu/index/product.h"
#include "cpu/isa/bytes.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr bool kWinogradPays = kForZen;

// A head's steps are its words from kFirstWord on. All numbers must be below 64 in magnitude, so that a byte holds the
// sum of two.
template <int kFirstWord, int kSteps>
class WinogradProduct {
  using Plain = HeadProduct<Operands::kQuads>;
  static constexpr int kVectors = Plain::kVectors;
  static constexpr int kHeads = 4;  // of a block, which leaves registers for two steps' operands
  static constexpr int kRound = 4;  // steps: two crossed, and two plain
  static constexpr int kTurn = 2 * kRound;
  static_assert(kSteps % kTurn == 0 && kFirstWord + kSteps <= kMaxIndexWidth);

 public:
  static bool suits(int heads) { return kWinogradPays && heads % kHeads == 0; }

  // What the keys' bytes of a step have added. b + x is the dot product's signed side.
  static constexpr uint8_t bias_of(int step) { return step % kRound == 1 ? 0 : kByteDotBias; }

  // What a head's sums start from: less its product with a key of zeros.
  static int32_t correction(const PackedHead& head) {
    const auto* bytes = reinterpret_cast<const int8_t*>(head.words + kFirstWord);
    int32_t sum = 0;
    for (int round = 0; round < kSteps / kRound; ++round, bytes += 4 * kRound) {
      for (int c = 0; c < 4; ++c) {
        sum += (bytes[4 + c] + int{kByteDotBias}) * bytes[c] + int{kByteDotBias} * (bytes[8 + c] + bytes[12 + c]);
      }
    }
    return -sum;
  }

  // Sets each query's scores of the panel's keys, as HeadProduct::score() does.
  [[gnu::noinline]] static void score(Plain& plain, const IndexGroup& group, int heads, TileScores& scores, int key) {
    const Panel keys{plain.panel(), Plain::kKeys};
    Ints key_terms[kVectors] = {};
    ATTNKIT_UNROLL
    for (int step = 0; step < kSteps; step += kRound) {
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) key_terms[v] = Dot::add(keys(step, v), keys(step + 1, v), key_terms[v]);
    }
    auto ahead = plain.lookahead();
    const PackedHead* block = group.heads;
    for (int query = 0; query < group.size; ++query) {
      float* totals = &scores[query][key];
      for (int v = 0; v < kVectors; ++v) store(totals + v * kLanes, Floats{});
      for (const PackedHead* end = block + heads; block < end; block += kHeads) {
        Ints sums[kHeads][kVectors];
        for_each_sum([&](int head, int v)
                         ATTNKIT_INLINE_LAMBDA { sums[head][v] = block[head].winograd_correction - key_terms[v]; });
        Rows<> left{block->words + kFirstWord, sizeof(PackedHead) / sizeof(float)};
        Panel right = keys;
        _Pragma("GCC unroll 1") for (int step = 0; step < kSteps; step += kTurn) {
          ahead.turn();
          add_round(left, right, sums);
          add_round(left, right, sums);
        }
        weigh(sums, block, plain.floor(), totals);
      }
    }
    plain.lookahead().follow(ahead);
  }

 private:
  using Dot = Engine<Operands::kQuads>;

  template <class Visitor>
  ATTNKIT_INLINE static void for_each_sum(Visitor visit) {
    ATTNKIT_UNROLL
    for (int i = 0; i < kHeads * kVectors; ++i) visit(i / kVectors, i % kVectors);
  }

  ATTNKIT_INLINE static Floats add_bytes(Floats a, Floats b) {
    return pinned(bits_as<Floats>(bits_as<Bytes>(a) + bits_as<Bytes>(b)));
  }

  ATTNKIT_INLINE static void add_round(Rows<>& left, Panel& right, Ints (&sums)[kHeads][kVectors]) {
    Floats a[kVectors];
    Floats b[kVectors];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      a[v] = right(0, v);
      b[v] = right(1, v);
    }
    for_each_sum([&](int head, int v) ATTNKIT_INLINE_LAMBDA {
      sums[head][v] = Dot::add(add_bytes(a[v], left(head, 1)), add_bytes(b[v], left(head, 0)), sums[head][v]);
    });
    left.advance(2);
    right.advance(2);
    Dot::multiply<2>(sums, left, right, 1, [] {});
  }

  ATTNKIT_INLINE static void weigh(const Ints (&sums)[kHeads][kVectors], const PackedHead* heads, float floor,
                                   float* scores) {
    Floats totals[kVectors];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[v] = load(scores + v * kLanes);
    for_each_sum([&](int head, int v) ATTNKIT_INLINE_LAMBDA {
      totals[v] =
          add_product(max(to_floats(sums[head][v]), splat(floor)), splat(heads[head].winograd_weight), totals[v]);
    });
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(scores + v * kLanes, totals[v]);
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
