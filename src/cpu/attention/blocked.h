// Products for slices of many rows. Arithmetic limits them, so they are register-blocked matrix products, and codes are
// converted once, into a buffer that stays in the first-level cache. For the scores the lanes hold rows, so the softmax
// needs no reduction across lanes. For the values they hold channels.
#pragma once

#include "cpu/attention/steps.h"

namespace attnkit::cpu::ATTNKIT_ISA::blocked {

// Operands for kTile keys take 12 KiB, and so do the weights of kBlockRows rows.
constexpr int kTile = 48;
constexpr int kPairTile = 96;

// A slice's rows, as whole vectors and, if they are more than a block's, as whole blocks.
ATTNKIT_INLINE int stride_for(int rows) {
  constexpr int kBlock = VectorEngine<Operands::kFloats>::kVectors * kLanes;
  return round_up(rows, rows <= kBlock ? kLanes : kBlock);
}

// With no more rows than this, memory is the limit too. The loops then ask for as much of it as they read, since
// Zen 5 drops prefetches that are left for a burst at the tile's end. Intel's cores drop none, and stall at this pace.
// With shorter vectors the usual pace keeps up.
constexpr int kFewRows = kLanes < 16 || kForSkylake || kForIceLake ? 0 : 16;

// ---- Scores

// Keys are on the left, and queries on the right.
using Shape = VectorEngine<Operands::kFloats>;

// With too few rows to fill a block, there would be a load for each product. So each row then takes several adjacent
// lanes, one for each of as many words of a key, and they are added at the end. This is how many. A band takes one, as
// its block does, since the order of a sum follows from it.
constexpr int lanes_per_row(int vectors) { return min_of(max_of(Shape::kVectors / vectors, 1), kLanes / 2); }
static_assert(lanes_per_row(kBlockRows / 2 / kLanes + 1) == 1);

// Calls visit.template operator()<vectors of rows, lanes per row>() for a slice's panels.
template <class Visitor>
ATTNKIT_INLINE void with_panel(int stride, bool is_band, Visitor visit) {
  with_count<Shape::kVectors>(stride / kLanes, [&]<int kVectors>() {
    if constexpr (kVectors * kLanes % kBandRows == 0) {
      if (is_band) return visit.template operator()<kVectors, 1>();
    }
    visit.template operator()<kVectors, lanes_per_row(kVectors)>();
  });
}

// A slice's queries are [panel][word][row], so that a product reads them in order and at constant distances.
ATTNKIT_INLINE int panel_rows(int stride) { return min_of(stride, Shape::kVectors * kLanes); }

// Packs kLanes words of the kLanes rows from `row` on. `to` is the first of those words in the first panel.
template <class LoadRow>
void pack_queries(LoadRow load_row, int row, int stride, bool is_band, int row_words, float* to) {
  with_panel(stride, is_band, [&]<int kVectors, int kWords>() {
    constexpr int kRows = kVectors * kLanes;
    pack_panel<kWords>(load_row, to + row / kRows * kRows * row_words + row % kRows * kWords, kRows * kWords);
  });
}

// The two places from which a product can read keys: the buffer, as [key][word], or the cache itself.
template <Operands kOperands>
struct StagedKeys {
  // With a spare line, a single run of pairs does not crowd into half the cache's sets.
  static constexpr int kPitch = kOperands == Operands::kPairs ? kStagedPairsWidth / 2 + kCacheLine / sizeof(float)
                                                              : kRunWidth / channels_per_word(kOperands);
  const float* data;
  int turns;

  template <int kKeys, int kWords>
  ATTNKIT_INLINE Rows<kWords> block(int64_t first) const {
    return {opaque(data + first * kPitch), kPitch};
  }
};

struct CachedKeys {
  static constexpr int kTurnVectors = 2 * kTurnWords / kLanes;
  const Codes& codes;
  int turns = codes.vectors / kTurnVectors;

  // It advances a turn at a time, which may take it to the next strip.
  template <int kKeys, int kWords>
  struct Block {
    const char* rows[kKeys];
    const int64_t* offset;

    ATTNKIT_INLINE Floats operator()(int key, int step) const {
      return broadcast<kWords>(rows[key] + *offset + sizeof(float) * kWords * step);
    }
    ATTNKIT_INLINE void advance(int /*steps*/) { offset += kTurnVectors; }
  };

  template <int kKeys, int kWords>
  ATTNKIT_INLINE auto block(int64_t first) const {
    Block<kKeys, kWords> keys{.offset = codes.vector_offsets};
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) keys.rows[key] = codes.rows[first + key] + codes.head_offset;
    return keys;
  }
};

// A cache line of bfloat16 at a time. Past the end of the run, its last twin stands in.
template <class Reader, Operands kOperands>
StagedKeys<kOperands> stage_keys(const Codes& codes, int count, float* staged) {
  constexpr int kPitch = StagedKeys<kOperands>::kPitch;
  constexpr int kTwinWords = kTwin / channels_per_word(kOperands);
  constexpr int kTwins = int{kCacheLine} / kSizeOf<DType::kBFloat16> / kTwin;
  const int twins = codes.twins();
  const char* const* rows = codes.rows;
  const char* const* scale_rows = codes.scale_rows;
  for (int first = 0; first < twins; first += kTwins) {
    Place places[kTwins];
    ATTNKIT_UNROLL
    for (int i = 0; i < kTwins; ++i) places[i] = Reader::place(codes, min_of(first + i, twins - 1));
    for (int64_t key = 0; key < count; ++key) {
      const KeyRow row{rows[key], scale_rows[key]};
      ATTNKIT_UNROLL
      for (int i = 0; i < kTwins; ++i) {
        const Twin twin = read_keys<Reader, kOperands>(row, places[i]);
        float* to = staged + key * kPitch + (first + i) * kTwinWords;
        store(to, twin.half[0]);
        if constexpr (kOperands == Operands::kFloats) store(to + kLanes, twin.half[1]);
      }
    }
  }
  return {staged, twins * kTwinWords / kTurnWords};
}

template <int kWords, class Sums, int kHeight, int kVectors>
ATTNKIT_INLINE void add_to_scores(const Sums (&sums)[kHeight][kVectors], const ScoreStep& step, int first_key, int row,
                                  int64_t stride) {
  constexpr int kRowVectors = kVectors / kWords;
  const auto for_each = [](auto visit) {
    ATTNKIT_UNROLL
    for (int i = 0; i < kHeight * kRowVectors; ++i) visit(i / kRowVectors, i % kRowVectors);
  };
  Floats dots[kHeight][kRowVectors];
  for_each([&](int key, int v) {
    Sums words[kWords];
    ATTNKIT_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = pinned(sums[key][v * kWords + i]);
    dots[key][v] = to_floats(sum_each<kWords>(words));
  });
  if (step.keys.scales == Scales::kPerKey) {
    for_each([&](int key, int v) { dots[key][v] *= step.keys.key_scales[0][first_key + key]; });
  }
  float* scores = step.scores + first_key * stride + row;
  const float* scales = step.row_scales + row;
  if (step.first) {
    for_each(
        [&](int key, int v) { store(scores + key * stride + v * kLanes, dots[key][v] * load(scales + v * kLanes)); });
  } else {
    for_each([&](int key, int v) {
      float* at = scores + key * stride + v * kLanes;
      store(at, multiply_add(dots[key][v], load(scales + v * kLanes), load(at)));
    });
  }
}

// A kStride of 0 stands for any.
template <Operands kOperands, int kRowVectors, int kWords, int kStride, class Keys>
[[gnu::flatten]] void score_panels(const ScoreStep& step, Keys keys, Prefetches& pending) {
  using Product = Engine<kOperands>;
  constexpr int kLinesRead = Product::kRows * kTurnWords * sizeof(float) / kCacheLine;
  // A whole block of narrow panels has turns to spare, and the slower it asks the less it waits.
  constexpr int kLinesPerTurn = kRowVectors * kLanes <= kFewRows ? kLinesRead
                                : kStride > kRowVectors * kLanes ? 1
                                                                 : kTurnWords / 4;
  const int64_t stride = kStride ? kStride : step.stride;
  Prefetches prefetches = pending;
  for (int row = 0; row < stride; row += kRowVectors * kLanes) {
    const float* queries = step.queries + row * step.query_words;
    for (int first = 0; first < step.count; first += Product::kRows) {
      typename Product::Sums sums[Product::kRows][kRowVectors * kWords] = {};
      Product::template multiply<kTurnWords / kWords>(
          sums, keys.template block<Product::kRows, kWords>(first), Panel{queries, kRowVectors * kLanes * kWords},
          keys.turns, [&]() ATTNKIT_INLINE_LAMBDA { prefetches.issue<kLinesPerTurn>(); });
      add_to_scores<kWords>(sums, step, first, row, stride);
    }
  }
  pending = prefetches;
}

template <Operands kOperands, class Keys>
void score(const ScoreStep& step, Keys keys, Prefetches& pending) {
  constexpr int kPanel = Engine<kOperands>::kVectors;
  if (step.stride == kBlockRows) return score_panels<kOperands, kPanel, 1, kBlockRows>(step, keys, pending);
  with_panel(step.stride, step.is_band, [&]<int kVectors, int kWords>() {
    constexpr int kStride = kVectors < kPanel || kVectors * kLanes == kBlockRows ? kVectors * kLanes : 0;
    score_panels<kOperands, kVectors, kWords, kStride>(step, keys, pending);
  });
}

inline void score(const Run& run, const ScoreStep& step, float* staged, Prefetches& pending) {
  if constexpr (kHasPairDot) {
    if (run.in_place) return score<kBestOperands>(step, CachedKeys{step.keys}, pending);
  }
  with_key_reader<true>(step.keys, run.operands, [&]<class Reader, Operands kOperands>() {
    score<kOperands>(step,
                     stage_keys<Reader, kOperands>(step.keys, round_up(step.count, Engine<kOperands>::kRows), staged),
                     pending);
  });
}

// ---- Values

// Weights are on the left, and values on the right. A step is a key, or two if their channel c shares a word.

// The steps come in multiples of this.
constexpr int kTurnSteps = 4;

// The rows whose products are made while the values are converted.
constexpr int kLeadingRows = 4;

template <class Reader, Operands kOperands>
ATTNKIT_INLINE Twin read_values(const char* const* rows, const char* const* scale_rows, const float* scales,
                                const Place& at) {
  const auto scaled = [&](int key) {
    Twin twin = Reader::floats({rows[key], scale_rows[key]}, at);
    for (int i = 0; Reader::kScales == Scales::kPerKey && i < 2; ++i) twin.half[i] *= scales[key];
    return twin;
  };
  if constexpr (kOperands == Operands::kFloats) {
    return scaled(0);
  } else if constexpr (Reader::kSplit || Reader::kScales == Scales::kPerGroup) {
    return Reader::paired_keys({rows[0], scale_rows[0]}, {rows[1], scale_rows[1]}, at);
  } else {
    const Twin low = scaled(0);
    const Twin high = scaled(1);
    return {bits_as<Floats>(round_to_pairs(low.half[0], high.half[0])),
            bits_as<Floats>(round_to_pairs(low.half[1], high.half[1]))};
  }
}

// A block's running sums outgrow the first-level cache.
template <int kRows, int kVectors>
ATTNKIT_INLINE void prefetch_sums(RowSums sums) {
  ATTNKIT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    ATTNKIT_UNROLL
    for (int c = 0; c < kVectors * kLanes; c += kCacheLine / sizeof(float)) prefetch<Level::kFirst>(sums[row] + c);
  }
}

// Values as the right side of a product, straight from the cache. What it converts, it also keeps in `staged`.
template <class Reader, Operands kOperands, int kVectors>
struct StagingValues {
  const char* const* rows;
  const char* const* scale_rows;
  const float* scales;
  float* staged;
  Place places[kVectors / 2];
  Twin twin;

  ATTNKIT_INLINE Floats operator()(int /*step*/, int vector) {
    if (vector % 2 == 0) twin = read_values<Reader, kOperands>(rows, scale_rows, scales, places[vector / 2]);
    store(staged + vector * kLanes, twin.half[vector % 2]);
    return twin.half[vector % 2];
  }
  ATTNKIT_INLINE void advance(int /*steps*/) {
    rows += channels_per_word(kOperands);
    scale_rows += channels_per_word(kOperands);
    scales += channels_per_word(kOperands);
    staged += kVectors * kLanes;
  }
};

// Stages some channels as a Panel. The leading rows' products hide the loads and the conversion.
template <class Reader, Operands kOperands, int kVectors>
void stage_and_weigh(const ValueStep& step, int channel, int steps, float* staged, Prefetches& pending) {
  StagingValues<Reader, kOperands, kVectors> values{step.values.rows, step.values.scale_rows, step.values.key_scales[0],
                                                    staged};
  ATTNKIT_UNROLL
  for (int i = 0; i < kVectors / 2; ++i) values.places[i] = Reader::place(step.values, channel / kTwin + i);
  prefetch_sums<kLeadingRows, kVectors>(step.sums.from(0, channel));
  Floats sums[kLeadingRows][kVectors] = {};
  constexpr int kLines = ceil_div(channels_per_word(kOperands) * kVectors / 2 * Reader::kTwinBytes, int{kCacheLine});
  const bool asks = kFewRows > 0 && step.stride <= kFewRows;
  Prefetches prefetches = pending;
  VectorEngine<kOperands>::template multiply<1>(sums, Rows<>{step.weights, 1, step.stride}, values, steps,
                                                [&]() ATTNKIT_INLINE_LAMBDA {
                                                  if (asks) prefetches.issue<ceil_div(kLines, 2)>();
                                                });
  pending = prefetches;
  add_to_sums(sums, step.sums.from(0, channel));
}

template <Operands kOperands, int kRows, int kVectors, int kStride = 0>
void weigh_rows(const ValueStep& step, Range rows, int channel, int steps, const float* staged, Prefetches& pending) {
  const int64_t stride = kStride ? kStride : step.stride;
  Prefetches prefetches = pending;
  const RowSums all = step.sums.from(0, channel);
  const float* weights = step.weights;
  const int64_t turns = steps / kTurnSteps;
  for (int64_t row = rows.begin; row < rows.end; row += kRows) {
    float* own[kRows];  // in registers, for both uses
    ATTNKIT_UNROLL
    for (int i = 0; i < kRows; ++i) own[i] = opaque(all[row + i]);
    const RowSums totals{own};
    prefetch_sums<kRows, kVectors>(totals);
    Floats sums[kRows][kVectors] = {};
    Engine<kOperands>::template multiply<kTurnSteps>(
        sums, Rows<>{weights + row, 1, stride}, Panel{staged, kVectors * kLanes}, turns,
        [&]() ATTNKIT_INLINE_LAMBDA { prefetches.issue<channels_per_word(kOperands) * (kForZen ? 2 : 1)>(); });
    add_to_sums(sums, totals);
  }
  pending = prefetches;
}

// After the leading rows come whole blocks, and at most two short ones. Those make up any even number from four on.
template <Operands kOperands, int kVectors>
void weigh_panel(const ValueStep& step, int channel, float* staged, Prefetches& pending) {
  constexpr int kWhole = Engine<kOperands>::kRows;
  constexpr int kShort = kWhole - 2;
  const int steps = round_up(ceil_div(step.count, channels_per_word(kOperands)), kTurnSteps);
  with_reader(step.values, [&]<class Reader>(Reader) {
    stage_and_weigh<Reader, kOperands, kVectors>(step, channel, steps, staged, pending);
  });
  const int rest = max_of(round_up(step.rows, 2) - kLeadingRows, kShort);
  const int whole_end = kLeadingRows + rest - (rest % kWhole == 2 ? 2 * kShort : rest % kWhole);
  const auto whole = step.stride == kBlockRows ? weigh_rows<kOperands, kWhole, kVectors, kBlockRows>
                                               : weigh_rows<kOperands, kWhole, kVectors>;
  whole(step, {kLeadingRows, whole_end}, channel, steps, staged, pending);
  weigh_rows<kOperands, kShort, kVectors>(step, {whole_end, kLeadingRows + rest}, channel, steps, staged, pending);
}

template <Operands kOperands>
void weigh(const ValueStep& step, float* staged, Prefetches& pending) {
  constexpr int kPanel = Engine<kOperands>::kVectors;
  const int width = step.values.twins() * kTwin;
  int channel = 0;
  for (; channel + kPanel * kLanes <= width; channel += kPanel * kLanes) {
    weigh_panel<kOperands, kPanel>(step, channel, staged, pending);
  }
  if (channel < width) weigh_panel<kOperands, 2>(step, channel, staged, pending);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::blocked
