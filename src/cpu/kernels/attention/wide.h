// Products for slices of many rows. Arithmetic limits them, so they are register-blocked matrix products, and codes are
// converted once, into a buffer that stays in the first-level cache. For the scores the lanes hold rows, so the softmax
// needs no reduction across lanes. For the values they hold channels.
#pragma once

#include "cpu/kernels/attention/products.h"

namespace attnkit::cpu::ATTNKIT_ISA::wide {

// Operands for kTile keys take 12 KiB, and so do the weights of kBlockRows rows.
constexpr int kTile = 48;
constexpr int kPairTile = 96;

// A block of sums is this many keys, or rows, by a panel of vectors.
constexpr int kHeight = kSumRegisters / kPanel;

// A slice's rows, as whole vectors and, if there is more than one panel, whole panels.
ATTNKIT_INLINE int stride_for(int rows) { return round_up(rows, rows <= kPanel * kLanes ? kLanes : kPanel * kLanes); }

// sums[i][v] += scalars(i) * panel[v]
template <Operands kOperands, int kScalars, int kVectors, class Scalars>
ATTNKIT_INLINE void add_outer_product(Scalars scalars, const Floats (&panel)[kVectors],
                                      SumsOf<kOperands> (&sums)[kScalars][kVectors]) {
  ATTNKIT_UNROLL
  for (int i = 0; i < kScalars; ++i) {
    const Floats scalar = scalars(i);
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[i][v] = accumulate<kOperands>(panel[v], scalar, sums[i][v]);
  }
}

template <int kVectors>
ATTNKIT_INLINE void load_panel(const float* from, Floats (&panel)[kVectors]) {
  ATTNKIT_UNROLL
  for (int v = 0; v < kVectors; ++v) panel[v] = in_register(load(from + v * kLanes));
}

// ---- Scores

// With too few rows to fill a panel, there would be a load for each product. So each row then takes several adjacent
// lanes, one for each of as many words of a key, and they are added at the end. This is how many.
constexpr int lanes_per_row(int vectors) { return min_of(max_of(kPanel / vectors, 1), kLanes / 2); }

// Packs kLanes words of the kLanes rows from `row` on, as [step][row][word of the step]. Overwrites them.
inline void pack_queries(Floats (&square)[kLanes], int row, int stride, float* to) {
  with_count<kPanel>(stride / kLanes, [&]<int kVectors>() {
    constexpr int kWords = lanes_per_row(kVectors);
    transpose<kWords>(square);
    ATTNKIT_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + (i / kWords * stride + row) * kWords + i % kWords * kLanes, square[i]);
  });
}

// The two places from which a product can read keys: the buffer, as [key][word], or the cache itself.
template <Operands kOperands>
struct StagedKeys {
  static constexpr int kPitch = kOperands == Operands::kFloats ? kRunWidth : kRunWidth / 2;
  const float* data;
  int turns;

  // The words of a turn, for each key of a block.
  ATTNKIT_INLINE auto block(int64_t first) const {
    return [keys = data + first * kPitch](int64_t turn) {
      return [words = opaque(keys + turn * kTurnWords)](int key) { return words + key * kPitch; };
    };
  }
};

struct CachedKeys {
  static constexpr int kTurnVectors = 2 * kTurnWords / kLanes;
  const Codes& codes;
  int turns = codes.vectors / kTurnVectors;

  ATTNKIT_INLINE auto block(int64_t first) const {
    const char* rows[kHeight];
    ATTNKIT_UNROLL
    for (int key = 0; key < kHeight; ++key) rows[key] = codes.rows[first + key] + codes.head_offset;
    return [rows, offsets = codes.vector_offsets](int64_t turn) {
      return [&rows, offset = offsets[turn * kTurnVectors]](int key) {
        return reinterpret_cast<const float*>(rows[key] + offset);
      };
    };
  }
};

// A cache line of bfloat16 at a time. Past the end of the run, its last twin stands in.
template <class Reader, Operands kOperands>
StagedKeys<kOperands> stage_keys(const Codes& codes, int count, float* staged) {
  constexpr int kPitch = StagedKeys<kOperands>::kPitch;
  constexpr int kTwinWords = kTwin * kPitch / kRunWidth;
  constexpr int kTwins = int{kCacheLine} / 2 / kTwin;
  const int twins = codes.twins();
  const char* const* rows = codes.rows;
  for (int first = 0; first < twins; first += kTwins) {
    Place places[kTwins];
    ATTNKIT_UNROLL
    for (int i = 0; i < kTwins; ++i) places[i] = Reader::place(codes, min_of(first + i, twins - 1));
    for (int64_t key = 0; key < count; ++key) {
      const char* row = rows[key];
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

template <int kWords, class Sums, int kVectors>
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
template <Operands kOperands, int kRowVectors, int kStride, class Keys>
[[gnu::flatten]] void score_panels(const ScoreStep& step, Keys keys, Prefetches& pending) {
  constexpr int kWords = lanes_per_row(kRowVectors);
  constexpr int kVectors = kRowVectors * kWords;
  const int64_t stride = kStride ? kStride : step.stride;
  Prefetches prefetches = pending;
  for (int row = 0; row < stride; row += kRowVectors * kLanes) {
    for (int first = 0; first < step.count; first += kHeight) {
      const auto block = keys.block(first);
      SumsOf<kOperands> sums[kHeight][kVectors] = {};
      const float* queries = step.queries + row;
      int64_t turn = 0;
      do {
        const auto words = block(turn);
        prefetches.issue<kTurnWords / 4>();
        ATTNKIT_UNROLL
        for (int word = 0; word < kTurnWords; word += kWords, queries += stride * kWords) {
          Floats panel[kVectors];
          load_panel(queries, panel);
          add_outer_product<kOperands>([&](int key) { return broadcast<kWords>(words(key) + word); }, panel, sums);
        }
      } while (++turn < keys.turns);

      add_to_scores<kWords>(sums, step, first, row, stride);
    }
  }
  pending = prefetches;
}

template <Operands kOperands, class Keys>
void score(const ScoreStep& step, Keys keys, Prefetches& pending) {
  if (step.stride == kBlockRows) return score_panels<kOperands, kPanel, kBlockRows>(step, keys, pending);
  with_count<kPanel>(step.stride / kLanes, [&]<int kVectors>() {
    constexpr int kStride = kVectors < kPanel || kVectors * kLanes == kBlockRows ? kVectors * kLanes : 0;
    score_panels<kOperands, kVectors, kStride>(step, keys, pending);
  });
}

inline void score(const Run& run, const ScoreStep& step, float* staged, Prefetches& pending) {
  if constexpr (kHasPairDot) {
    if (run.in_place) return score<kBestOperands>(step, CachedKeys{step.keys}, pending);
  }
  with_key_reader(step.keys, run.operands, [&]<class Reader, Operands kOperands>() {
    score<kOperands>(step, stage_keys<Reader, kOperands>(step.keys, round_up(step.count, kHeight), staged), pending);
  });
}

// ---- Values

// A step of the product is a key, or with kPairs two keys, whose channel c then shares a lane.
template <Operands kOperands>
constexpr int kKeysPerStep = kOperands == Operands::kPairs ? 2 : 1;

// The steps come in multiples of this.
constexpr int kTurnSteps = 4;

// The rows whose products are made while the values are converted.
constexpr int kLeadingRows = 4;

template <class Reader, Operands kOperands>
ATTNKIT_INLINE Twin read_values(const char* const* rows, const float* scales, const Place& at) {
  const auto scaled = [&](int key) {
    Twin twin = Reader::floats(rows[key], at);
    for (int i = 0; Reader::kScales == Scales::kPerKey && i < 2; ++i) twin.half[i] *= scales[key];
    return twin;
  };
  if constexpr (kOperands == Operands::kFloats) {
    return scaled(0);
  } else if constexpr (Reader::kSplit) {
    const Words low = in_register(Reader::pairs(rows[0], at));
    const Words high = in_register(Reader::pairs(rows[1], at));
    return {bits_as<Floats>((low & 0xFFFF) | high << 16), bits_as<Floats>(low >> 16 | (high & 0xFFFF0000))};
  } else {
    const Twin low = scaled(0);
    const Twin high = scaled(1);
    return {bits_as<Floats>(round_to_pairs(low.half[0], high.half[0])),
            bits_as<Floats>(round_to_pairs(low.half[1], high.half[1]))};
  }
}

// A block's running sums outgrow the first-level cache.
template <int kRows, int kVectors>
ATTNKIT_INLINE void prefetch_sums(const float* sums) {
  ATTNKIT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    ATTNKIT_UNROLL
    for (int c = 0; c < kVectors * kLanes; c += kCacheLine / sizeof(float))
      prefetch<Level::kFirst>(sums + row * kRunWidth + c);
  }
}

// Stages a panel of channels as [step][channel]. The leading rows' products hide the loads and the conversion.
template <class Reader, Operands kOperands, int kVectors>
void stage_and_weigh(const ValueStep& step, int channel, int steps, float* staged) {
  Place places[kVectors / 2];
  ATTNKIT_UNROLL
  for (int i = 0; i < kVectors / 2; ++i) places[i] = Reader::place(step.values, channel / kTwin + i);
  prefetch_sums<kLeadingRows, kVectors>(step.sums + channel);
  Floats sums[kLeadingRows][kVectors] = {};
  const Codes& values = step.values;
  const char* const* rows = values.rows;
  const float* weights = step.weights;
  const int64_t stride = step.stride;
  const int64_t end = int64_t{steps} * kKeysPerStep<kOperands>;
  int64_t key = 0;
  do {
    const char* const own[2] = {rows[key], rows[key + kKeysPerStep<kOperands> - 1]};
    Floats panel[kVectors];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; v += 2, staged += kTwin) {
      const Twin twin = read_values<Reader, kOperands>(own, values.key_scales[0] + key, places[v / 2]);
      store(staged, panel[v] = twin.half[0]);
      store(staged + kLanes, panel[v + 1] = twin.half[1]);
    }
    add_outer_product<kOperands>([&](int row) { return broadcast(weights + row); }, panel, sums);
    weights += stride;
  } while ((key += kKeysPerStep<kOperands>) < end);
  add_to_sums(sums, step.corrections, step.sums + channel);
}

template <Operands kOperands, int kRows, int kVectors, int kStride = 0>
void weigh_rows(const ValueStep& step, Range rows, int channel, int steps, const float* staged, Prefetches& pending) {
  const int64_t stride = kStride ? kStride : step.stride;
  constexpr int kLines = kOperands == Operands::kPairs ? 2 : 1;
  Prefetches prefetches = pending;
  for (int row = rows.begin; row < rows.end; row += kRows) {
    float* totals = step.sums + row * kRunWidth + channel;
    prefetch_sums<kRows, kVectors>(totals);
    Floats sums[kRows][kVectors] = {};
    const float* weights = step.weights + row;
    const float* values = staged;
    const float* end = staged + steps * kVectors * kLanes;
    do {
      prefetches.issue<kLines>();
      ATTNKIT_UNROLL
      for (int i = 0; i < kTurnSteps; ++i, weights += stride, values += kVectors * kLanes) {
        Floats panel[kVectors];
        load_panel(values, panel);
        add_outer_product<kOperands>([&](int r) { return broadcast(weights + r); }, panel, sums);
      }
    } while (values < end);
    add_to_sums(sums, step.corrections + row, totals);
  }
  pending = prefetches;
}

// After the leading rows, any even number from four up is some sixes and at most two fours.
template <Operands kOperands, int kVectors>
void weigh_panel(const ValueStep& step, int channel, float* staged, Prefetches& pending) {
  const int steps = round_up(ceil_div(step.count, kKeysPerStep<kOperands>), kTurnSteps);
  with_reader(step.values, [&]<class Reader>(Reader) {
    stage_and_weigh<Reader, kOperands, kVectors>(step, channel, steps, staged);
  });
  const int rest = max_of(round_up(step.rows, 2) - kLeadingRows, 4);
  const int fours = kLeadingRows + rest - (rest % 6 == 2 ? 8 : rest % 6);
  const auto sixes =
      step.stride == kBlockRows ? weigh_rows<kOperands, 6, kVectors, kBlockRows> : weigh_rows<kOperands, 6, kVectors>;
  sixes(step, {kLeadingRows, fours}, channel, steps, staged, pending);
  weigh_rows<kOperands, 4, kVectors>(step, {fours, kLeadingRows + rest}, channel, steps, staged, pending);
}

template <Operands kOperands>
void weigh(const ValueStep& step, float* staged, Prefetches& pending) {
  const int width = step.values.twins() * kTwin;
  int channel = 0;
  for (; channel + kPanel * kLanes <= width; channel += kPanel * kLanes) {
    weigh_panel<kOperands, kPanel>(step, channel, staged, pending);
  }
  if (channel < width) weigh_panel<kOperands, 2>(step, channel, staged, pending);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::wide
