// Scores MXFP4 keys against MXFP4 queries with int8 products. Doubled, a code is an integer up to 12, so a byte holds
// it shifted left by up to 3. A row whose four scales are within that factor of 8 is therefore *folded*: its scales go
// into its codes, and a dot product is one integer sum. Within a factor of 4 it can be folded to half the size, which
// Winograd's product needs. Other rows take a sum for each group, and add those as floats.
//
// All ways count in units of an eighth of each row's largest scale. There the floats' sum is exact for rows that could
// be folded, so a key's score does not depend on which way its neighbours make it take. The units are multiplied out
// last, so a tiny scale on one side is not flushed before it meets a huge one on the other.
#pragma once

#include "cpu/index/winograd.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Lanes of two vectors in turn, from lane kFirst of each.
template <int kFirst>
constexpr int interleaved(int i) {
  return kFirst + i / 2 + i % 2 * kLanes;
}

class Mxfp4Scorer {
  using Product = HeadProduct<Operands::kQuads>;
  static constexpr int kRowWords = 16;  // of eight codes. Each gives a step of even channels, and one of odd channels
  static constexpr int kSteps = 2 * kRowWords;
  static constexpr int kGroupSteps = kSteps / kMxfp4Groups;
  static constexpr int kMostShift = 3;
  static constexpr int kNanExponent = 255;
  static constexpr int kUnitsShift = 2 * (kMostShift + 1);  // from a product of codes to one of units
  static constexpr int kVectors = Product::kVectors;

  // Where a head's words have it folded, as it is, and folded to half the size.
  static constexpr int kFoldedAt = 0;
  static constexpr int kUnfoldedAt = kSteps;
  static constexpr int kHalvedAt = 2 * kSteps;
  using Winograd = WinogradProduct<kHalvedAt, kSteps>;

  enum class Way : uint8_t { kByGroups, kFolded, kHalved };

 public:
  static void pack(const IndexProblem& problem, IndexGroup& group) {
    group.spread = 0;
    const int count = problem.heads_per_list();
    for (int query = 0; query < group.size; ++query) {
      PackedHead* heads = group.heads + int64_t{query} * count;
      int* tops = reinterpret_cast<int*>(group.staging);
      int& exponent = group.members[query].exponent = 0;
      for (int i = 0; i < count; ++i) {
        tops[i] = pack_head(problem.keys.keys.main, heads[i], group.spread);
        exponent = max_of(exponent, tops[i]);
      }
      for (int i = 0; i < count; ++i) {
        heads[i].weight *= powers_of_two(splat(tops[i] - exponent - kUnitsShift))[0];
        if (exponent == kNanExponent) heads[i].weight = bits_as<float>(kNanBits);
        heads[i].winograd_weight = 4 * heads[i].weight;  // both sides are halved
      }
    }
  }

  Mxfp4Scorer(const IndexProblem& problem, const IndexGroup& group)
      : part_(problem.keys.keys.main),
        group_(group),
        heads_(problem.heads_per_list()),
        product_(problem, group, kSteps, kIndexTile / kLanes) {}

  void score(const KeyTile& tile, const KeyTile& next, TileScores& scores) {
    uint32_t exponents[kIndexTile];
    tile.copy_scales(part_, exponents);
    product_.lookahead().aim(next);
    for (int first = 0; first < tile.count; first += Product::kKeys) {
      Scales scales[kVectors];
      auto spreads = bits_as<Bytes>(splat(static_cast<uint32_t>(group_.spread)));
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = Scales(load_as<Words>(exponents + first + v * kLanes));
        spreads = larger(spreads, scales[v].drops);
      }
      const auto within = [&](uint8_t spread) { return !any(bits_as<Ints>(spreads > spread) != 0); };
      const char* const* rows = tile.rows + first;
      if (Winograd::suits(heads_) && within(kMostShift - 1)) {
        stage_keys<Way::kHalved>(rows, scales);
        Winograd::score(product_, group_, heads_, scores, first);
      } else if (kHasByteDot && within(kMostShift)) {
        stage_keys<Way::kFolded>(rows, scales);
        product_.score(scores, first, [](const PackedHead& head) { return splat(head.corrections[kMxfp4Groups]); });
      } else {
        stage_keys<Way::kByGroups>(rows, scales);
        score_by_groups(scales, scores, first);
      }
      for (int query = 0; query < group_.size; ++query) {
        for (int v = 0; v < kVectors; ++v) {
          apply_units(scales[v].top, group_.members[query].exponent, &scores[query][first + v * kLanes]);
        }
      }
    }
  }

 private:
  ATTNKIT_INLINE static Bytes larger(Bytes a, Bytes b) { return a < b ? b : a; }

  // Of a row in each lane: its largest exponent, and how far below that each group's is.
  struct Scales {
    Ints top;
    Bytes drops;

    Scales() = default;
    ATTNKIT_INLINE explicit Scales(Words exponents) {
      Words tops = exponents;
      for (const int by : {8, 16}) {
        tops = bits_as<Words>(larger(bits_as<Bytes>(tops), bits_as<Bytes>(tops << by | tops >> (32 - by))));
      }
      top = bits_as<Ints>(tops & 0xFF);
      drops = bits_as<Bytes>(tops - exponents);
    }

    // A group's exponent, from the row's units.
    ATTNKIT_INLINE Ints shifts(int group) const {
      return kMostShift - bits_as<Ints>(bits_as<Words>(drops) >> 8 * group & 0xFF);
    }
  };

  // For exponents up to 127. Those below the normal range give 0.
  ATTNKIT_INLINE static Floats powers_of_two(Ints exponents) {
    return bits_as<Floats>((exponents < -127 ? Ints{} : exponents + 127) << 23);
  }

  // The low nibble of each byte as an integer, shifted left, plus a bias.
  ATTNKIT_INLINE static Words widen(Words nibbles, Ints shifts, uint8_t bias = 0) {
    // 12 is added so that nothing is negative while whole words are shifted.
    static constexpr uint8_t kDoubled[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const auto by = bits_as<Words>(shifts);
    const Words shifted = look_up_bytes(kDoubled, nibbles & 0x0F0F0F0F) << by;
    return bits_as<Words>(bits_as<Bytes>(shifted) + (bias - bits_as<Bytes>(0x0C0C0C0C << by)));
  }

  // Quantises a head's channels. Returns its largest exponent, and raises `spread` to its own.
  static int pack_head(RowPart format, PackedHead& head, int& spread) {
    uint32_t codes[kRowWords];
    uint32_t exponents = 0;
    format.codes.data = reinterpret_cast<char*>(codes);
    format.scales.data = reinterpret_cast<char*>(&exponents);
    encode_part(format, {0, 0}, 0, head.words);

    const Scales scales(splat(exponents));
    int32_t shifts[kRowWords];
    for (int group = 0; group < kMxfp4Groups; ++group) {
      const int shift = scales.shifts(group)[0];
      spread = max_of(spread, kMostShift - shift);
      head.scales[group] = powers_of_two(splat(shift))[0];
      for (int i = 0; i < kGroupSteps / 2; ++i) shifts[group * kGroupSteps / 2 + i] = max_of(shift, 0);
    }
    for (int word = 0; word < kRowWords; word += kLanes) {
      const auto nibbles = load_as<Words>(codes + word);
      const auto put = [&](float* to, Ints by) {
        const Words even = widen(nibbles, by);
        const Words odd = widen(nibbles >> 4, by);
        store_as(to, shuffle<interleaved<0>>(even, odd));
        store_as(to + kLanes, shuffle<interleaved<kLanes / 2>>(even, odd));
      };
      const auto by = load_as<Ints>(shifts + word);
      put(head.words + kFoldedAt + 2 * word, by);
      put(head.words + kUnfoldedAt + 2 * word, Ints{});
      if (kWinogradPays) put(head.words + kHalvedAt + 2 * word, by > 0 ? by - 1 : by);
    }
    if (kWinogradPays) head.winograd_correction = Winograd::correction(head);

    int32_t& whole = head.corrections[kMxfp4Groups] = 0;
    for (int group = 0; group < kMxfp4Groups; ++group) {
      const auto* bytes = reinterpret_cast<const int8_t*>(head.words + kUnfoldedAt + group * kGroupSteps);
      int sum = 0;
      for (int c = 0; c < 4 * kGroupSteps; ++c) sum += bytes[c];
      head.corrections[group] = -sum * int{kByteDotBias};
      whole += head.corrections[group] * (1 << shifts[group * kGroupSteps / 2]);
    }
    return scales.top[0];
  }

  template <Way kWay>
  ATTNKIT_INLINE void stage_keys(const char* const* rows, const Scales (&scales)[kVectors]) {
    for (int v = 0; v < kVectors; ++v) {
      product_.staging_turn();
      float* to = kWay == Way::kByGroups ? product_.panel() + v * kLanes : product_.column(v * kLanes);
      transpose_keys<kWay>(rows + v * kLanes, scales[v], to);
    }
  }

  // Makes kLanes keys columns of the panel.
  template <Way kWay>
  static void transpose_keys(const char* const* rows, const Scales& of_rows, float* to) {
    const Scales scales = of_rows;  // which no store can reach
    constexpr int kPitch = kWay == Way::kByGroups ? Product::kKeys : Product::kStepPitch;
    const auto put = [&](int step, Words nibbles) ATTNKIT_INLINE_LAMBDA {
      const Ints shifts = scales.shifts(step / kGroupSteps);
      store_as(to + step * kPitch, kWay == Way::kHalved ? widen(nibbles, shifts - 1, Winograd::bias_of(step))
                                   : kWay == Way::kFolded
                                       ? widen(nibbles, shifts, Product::kOnMatrix ? 0 : kByteDotBias)
                                       : widen(nibbles, Ints{}, kByteDotBias));
    };
    ATTNKIT_UNROLL
    for (int first = 0; first < kRowWords; first += kLanes) {
      const auto load_key = [&](int i) ATTNKIT_INLINE_LAMBDA { return load(rows[i] + first * sizeof(uint32_t)); };
      transpose_square(load_key, [&](int i, Floats words) ATTNKIT_INLINE_LAMBDA {
        put(2 * (first + i), bits_as<Words>(words));
        put(2 * (first + i) + 1, bits_as<Words>(words) >> 4);
      });
    }
  }

  void score_by_groups(const Scales (&scales)[kVectors], TileScores& scores, int key) {
    Floats factors[kMxfp4Groups][kVectors];
    for (int group = 0; group < kMxfp4Groups; ++group) {
      for (int v = 0; v < kVectors; ++v) factors[group][v] = powers_of_two(scales[v].shifts(group));
    }
    product_.score_with(
        scores, key, [&]<int kHeads>(const PackedHead* heads, Product::Dots* dots) __attribute__((noinline)) {
          for (int group = 0; group < kMxfp4Groups; ++group) {
            product_.lookahead().turn();
            Ints sums[kHeads][kVectors];
            multiply_group(heads, group, sums);
            ATTNKIT_UNROLL
            for (int i = 0; i < kHeads * kVectors; ++i) {
              const int head = i / kVectors;
              const int v = i % kVectors;
              const Floats share = to_floats(sums[head][v]) * heads[head].scales[group];
              dots[head][v] = multiply_add(share, factors[group][v], group == 0 ? Floats{} : dots[head][v]);
            }
          }
        });
  }

  // Without a dot product of bytes, a group's sums are kept as int16, which 16 products of 140 and 12 fit.
  template <int kHeads>
  ATTNKIT_INLINE void multiply_group(const PackedHead* heads, int group, Ints (&sums)[kHeads][kVectors]) const {
    const Rows<> left{heads->words + kUnfoldedAt + group * kGroupSteps, sizeof(PackedHead) / sizeof(float)};
    const Panel right{product_.panel() + group * kGroupSteps * Product::kKeys, Product::kKeys};
    ATTNKIT_UNROLL
    for (int i = 0; i < kHeads * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = kHasByteDot ? splat(heads[i / kVectors].corrections[group]) : Ints{};
    }
    ATTNKIT_UNROLL
    for (int step = 0; step < kGroupSteps; ++step) {
      Words columns[kVectors];
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) columns[v] = bits_as<Words>(right(step, v));
      ATTNKIT_UNROLL
      for (int i = 0; i < kHeads * kVectors; ++i) {
        const auto word = bits_as<Words>(left(i / kVectors, step));
        Ints& sum = sums[i / kVectors][i % kVectors];
        sum = pinned(kHasByteDot ? dot_bytes(columns[i % kVectors], word, sum)
                                 : bits_as<Ints>(bits_as<Shorts>(sum) + multiply_bytes(columns[i % kVectors], word)));
      }
    }
    ATTNKIT_UNROLL
    for (int i = 0; i < (kHasByteDot ? 0 : kHeads * kVectors); ++i) {
      Ints& sum = sums[i / kVectors][i % kVectors];
      sum = dot_shorts(bits_as<Words>(sum), splat(0x10001U), splat(heads[i / kVectors].corrections[group]));
    }
  }

  // Multiplies by the largest scales of each key and of the query. Their product may be beyond a float.
  ATTNKIT_INLINE static void apply_units(Ints key_exponents, int query_exponent, float* scores) {
    const Ints exponents = key_exponents + (min_of(query_exponent, kNanExponent - 1) - 2 * 127);
    const Ints half = exponents >> 1;
    const Floats scaled = load(scores) * powers_of_two(half) * powers_of_two(exponents - half);
    store(scores, key_exponents == kNanExponent ? bits_as<Floats>(splat(kNanBits)) : scaled);
  }

  const RowPart& part_;
  const IndexGroup& group_;
  const int heads_;  // of a query
  Product product_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
