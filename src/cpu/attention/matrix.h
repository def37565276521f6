// Products for slices of many rows on a MatrixEngine. Scores and sums lie as in blocked.h, so the softmax is the same.
// Keys and values of any format are staged as bfloat16 a tile at a time. Weights come out of the softmax with their
// rows along the lanes and are transposed, which is less work than transposing the values.
#pragma once

#include "cpu/attention/softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA::matrix {

constexpr int kTile = blocked::kPairTile;
constexpr int kTileSteps = kTile / 2;
static_assert(kTileSteps % MatrixEngine::kDepth == 0 && kTileSteps % kLanes == 0);

// Keys are staged in whole blocks of the engine's, up to about half the first-level cache at once.
constexpr int kKeyBlock = 32;
constexpr int kStagedWords = 8 << 10;

// Spreads a tile's prefetches evenly over its staging and its products.
class Pace {
 public:
  // Work is counted in products of two words. Staging a word takes as long as this many.
  static constexpr int kStaging = 32;

  Pace(const Prefetches& prefetches, int64_t work) : prefetches_(prefetches) {
    int64_t bytes = 0;
    for (const Span* span = prefetches.next; span != prefetches.last; ++span) bytes += span->end - span->begin;
    period_ = work / (bytes / kBurstBytes + (prefetches.last - prefetches.next) + 1) + 1;
  }

  ATTNKIT_INLINE void operator()(int work) {
    for (due_ += work; due_ >= period_; due_ -= period_) prefetches_.issue<kBurstBytes / kCacheLine>();
  }
  const Prefetches& rest() const { return prefetches_; }

 private:
  static constexpr int64_t kBurstBytes = 2 * kCacheLine;
  Prefetches prefetches_;
  int64_t period_;
  int64_t due_ = 0;
};

// ---- Scores: keys are on the left, and queries on the right

// Where a run's operands are kFloats, its keys do not fit bfloat16. A word is then one channel, as two bfloat16 numbers
// whose sum has its first 16 bits, and a query's word holds its channel twice.
ATTNKIT_INLINE Words as_two_terms(Floats x) {
  const Floats high = high_halves(bits_as<Words>(x));
  const Floats low = x == high ? Floats{} : x - high;  // infinity less itself would be NaN
  return bits_as<Words>(high) | (bits_as<Words>(low) + 0x8000) >> 16;
}
ATTNKIT_INLINE Words twice(Words bfloat16) { return bfloat16 | bfloat16 >> 16; }

// A cache line of bfloat16 at a time, so that the words that the engine needs first have long been stored by then. Past
// the end of the run pairs are 0, as the queries are. Integers may be anything, and no product reads floats there.
template <class Reader, Operands kOperands>
void stage_keys(const Codes& codes, Range keys, float* staged, int64_t pitch, Pace& shared_pace) {
  constexpr int kTwinWords = kTwin / channels_per_word(kOperands);
  constexpr int kTwins = int{kCacheLine} / kSizeOf<DType::kBFloat16> / kTwin;
  constexpr int kKeysPerTurn = 4;
  const int twins = codes.twins();
  const char* const* rows = codes.rows;
  const char* const* scale_rows = codes.scale_rows;
  Pace pace = shared_pace;
  for (int first = 0; first < twins; first += kTwins) {
    Place places[kTwins];
    ATTNKIT_UNROLL
    for (int i = 0; i < kTwins; ++i) places[i] = Reader::place(codes, min_of(first + i, twins - 1));
    float* row = staged + first * kTwinWords;
    for (int64_t key = keys.begin; key < keys.end; ++key, row += pitch) {
      if (key % kKeysPerTurn == 0) pace(kKeysPerTurn * kTwins * kTwinWords * Pace::kStaging);
      const KeyRow from{rows[key], scale_rows[key]};
      ATTNKIT_UNROLL
      for (int i = 0; i < kTwins; ++i) {
        float* to = row + i * kTwinWords;
        if constexpr (kOperands == Operands::kQuads) {
          memcpy(to, from.codes + places[i].first, kTwin);
        } else if constexpr (kOperands == Operands::kPairs) {
          store_as(to, i == 0 || first + i < twins ? Reader::pairs(from, places[i]) : Words{});
        } else {
          const Twin twin = Reader::floats(from, places[i]);
          store_as(to, as_two_terms(twin.half[0]));
          store_as(to + kLanes, as_two_terms(twin.half[1]));
        }
      }
    }
  }
  shared_pace = pace;
}

inline void stage_keys(const Codes& codes, Operands operands, Range keys, float* staged, int64_t pitch, Pace& pace) {
  with_reader(codes, [&]<class Reader>(Reader) {
    if constexpr (Reader::kType == DType::kInt8 && Reader::kScales == Scales::kPerKey) {
      if (operands == Operands::kQuads) return stage_keys<Reader, Operands::kQuads>(codes, keys, staged, pitch, pace);
    }
    // Rows that had to be decoded come as floats, even if they are bfloat16.
    if constexpr (Reader::kExactInPairs || Reader::kType == DType::kFloat32) {
      if (operands == Operands::kPairs) return stage_keys<Reader, Operands::kPairs>(codes, keys, staged, pitch, pace);
    }
    if constexpr (!Reader::kSplit) stage_keys<Reader, Operands::kFloats>(codes, keys, staged, pitch, pace);
  });
}

template <Operands kOperands, bool kFirst>
[[gnu::noinline]] void add_scores(const MatrixProduct& product, const float* key_scales, const float* row_scales,
                                  float* scores, Pace& shared_pace) {
  const int64_t stride = int64_t{product.strips} * kStripColumns;
  Pace pace = shared_pace;
  MatrixEngine::multiply<kOperands>(
      product, [&](int work) ATTNKIT_INLINE_LAMBDA { pace(work); },
      [=](int key, int row, auto sums) ATTNKIT_INLINE_LAMBDA {
        const Floats dots = key_scales ? to_floats(sums) * key_scales[key] : to_floats(sums);
        float* at = scores + key * stride + row;
        store(at, kFirst ? dots * load(row_scales + row) : multiply_add(dots, load(row_scales + row), load(at)));
      });
  shared_pace = pace;
}

// ---- Values: weights are on the left, and values on the right. A step is two keys.

constexpr int kValueStripWords = kTileSteps * kStripColumns;

// Past the weights of `count` keys, and so past the rows that may be read, both sides are 0.
ATTNKIT_INLINE int weighed_steps(int count) { return round_up(count, Softmax::kKeys) / 2; }
ATTNKIT_INLINE int padded_steps(int count) { return round_up(weighed_steps(count), MatrixEngine::kDepth); }

// From [step][row] to [row][kTileSteps].
inline void transpose_weights(float* weights, int count, int stride, float* to) {
  const int steps = round_up(padded_steps(count), kLanes);
  for (int i = weighed_steps(count) * stride; i < steps * stride; i += kLanes) store(weights + i, Floats{});
  for (int row = 0; row < stride; row += kLanes) {
    for (int step = 0; step < steps; step += kLanes) {
      pack_panel([&](int i) { return load(weights + (step + i) * stride + row); }, to + row * kTileSteps + step,
                 kTileSteps);
    }
  }
}

template <class Reader>
void stage_values(const Codes& values, int count, float* strips, Pace& shared_pace) {
  constexpr int kTwins = kRunWidth / kTwin;
  const auto vector_at = [](float* step, int vector) {
    return step + vector * kLanes / kStripColumns * kValueStripWords + vector * kLanes % kStripColumns;
  };
  Place places[kTwins];
  ATTNKIT_UNROLL
  for (int i = 0; i < kTwins; ++i) places[i] = Reader::place(values, min_of(i, values.twins() - 1));
  const char* const* rows = values.rows;
  const char* const* scale_rows = values.scale_rows;
  const float* scales = values.key_scales[0];
  Pace pace = shared_pace;
  float* step = strips;
  for (int64_t key = 0, end = 2 * weighed_steps(count); key < end; key += 2, step += kStripColumns) {
    pace(kRunWidth * Pace::kStaging);
    // Copies cannot alias the stores.
    const char* const two_rows[] = {rows[key], rows[key + 1]};
    const char* const two_scale_rows[] = {scale_rows[key], scale_rows[key + 1]};
    ATTNKIT_UNROLL
    for (int i = 0; i < kTwins; ++i) {
      const Twin twin =
          blocked::read_values<Reader, Operands::kPairs>(two_rows, two_scale_rows, scales + key, places[i]);
      store(vector_at(step, 2 * i), twin.half[0]);
      store(vector_at(step, 2 * i + 1), twin.half[1]);
    }
  }
  for (; step < strips + padded_steps(count) * kStripColumns; step += kStripColumns) {
    for (int v = 0; v < 2 * kTwins; ++v) store(vector_at(step, v), Floats{});
  }
  shared_pace = pace;
}

[[gnu::noinline]] inline void add_values(const MatrixProduct& product, RowSums totals, Pace& shared_pace) {
  Pace pace = shared_pace;
  MatrixEngine::multiply<Operands::kPairs>(
      product, [&](int work) ATTNKIT_INLINE_LAMBDA { pace(work); },
      [=](int row, int channel, Floats sums) ATTNKIT_INLINE_LAMBDA {
        float* at = totals[row] + channel;
        store(at, load(at) + sums);
      });
  shared_pace = pace;
}

// ---- A block

// A worker's parts, and its buffers.
struct Products {
  const AttentionProblem& problem;
  const BlockRows& block;
  Loader& loader;
  Softmax& softmax;
  float* queries;  // [slice][strip][word][row]
  float* scores;
  float* staged;

  void pack_queries() const {
    alignas(kCacheLine) float words[kLanes][kRunWidth];
    pack([&](int row, const Run& run) {
      BlockRows::load_query(problem, block.rows[row], run, words[row % kLanes]);
      return words[row % kLanes];
    });
  }

  void pack_kept_queries(const Convoy& convoy, const Convoy::Party& party) const {
    const float* kept[kBlockRows];
    block.find_kept_queries(convoy, party, query_words(), kept);
    pack([&](int row, const Run& run) { return kept[row] + run.first_word; });
  }

  void consume(const Tile& tile, Range heads, Prefetches& prefetches) const {
    const int64_t words = int64_t{tile.count} * (query_words() + problem.value_width / 2);
    Pace pace(prefetches, block.slices * words * (Pace::kStaging + block.stride));
    for (int slice = 0; slice < block.slices; ++slice) {
      const Range head{heads.begin + slice, heads.begin + slice + 1};
      for (const Run& run : loader.matrix_keys(tile.stream)) {
        score(loader.open(tile, run, head), run, tile.count, slice, pace);
      }
      softmax.make_weights<Operands::kPairs>(tile, slice, scores);
      transpose_weights(scores, tile.count, block.stride, staged);
      for (const Run& run : loader.values(tile.stream)) {
        const RowSums totals = softmax.sums().from(slice * block.stride, run.first);
        weigh(loader.open(tile, run, head), tile.count, totals, pace);
      }
    }
    prefetches = pace.rest();
  }

 private:
  int query_words() const { return loader.matrix_queries().words(); }
  int64_t strip_pitch() const { return int64_t{query_words()} * kStripColumns; }

  // find(row, run) gives a run of a query as operands.
  template <class Find>
  void pack(Find find) const {
    for (int first = 0; first < block.padded_rows(); first += kLanes) {
      float* strip = queries + first / kStripColumns * strip_pitch() + first % kStripColumns;
      for (const Run& run : loader.matrix_queries()) {
        const float* rows[kLanes];
        for (int i = 0; i < kLanes; ++i) rows[i] = find(first + i, run);
        for (int word = 0; word < run.words(); word += kLanes) {
          const auto load_row = [&](int i) {
            const auto row = load_as<Words>(rows[i] + word);
            return run.operands == Operands::kFloats ? twice(row) : row;
          };
          pack_panel(load_row, strip + (run.first_word + word) * kStripColumns, kStripColumns);
        }
      }
    }
    MatrixEngine::arrange(queries, block.padded_rows() / kStripColumns * query_words(), queries);
  }

  void score(const Codes& codes, const Run& run, int count, int slice, Pace& pace) const {
    const bool integers = run.operands == Operands::kQuads;
    const auto add = integers
                         ? run.first == 0 ? add_scores<Operands::kQuads, true> : add_scores<Operands::kQuads, false>
                     : run.first == 0 ? add_scores<Operands::kPairs, true>
                                      : add_scores<Operands::kPairs, false>;
    const float* row_scales = (integers ? block.integer_scales : block.scales) + slice * block.columns;
    const int strips = block.stride / kStripColumns;
    const float* right = queries + slice * strips * strip_pitch() + run.first_word * kStripColumns;
    const int steps = round_up(round_up(run.width, kTwin) / channels_per_word(run.operands), MatrixEngine::kDepth);
    const int pitch =
        run.words() | kStripColumns;  // an odd count of cache lines spreads the keys over the cache's sets
    const int at_once = max_of(kStagedWords / pitch / kKeyBlock, 1) * kKeyBlock;
    for (int first = 0; first < count; first += at_once) {
      const Range keys{first, min_of(first + at_once, count)};
      stage_keys(codes, run.operands, keys, staged, pitch, pace);
      add({staged, pitch, right, strip_pitch(), keys.size(), strips, steps},
          codes.scales == Scales::kPerKey ? codes.key_scales[0] + first : nullptr, row_scales,
          scores + first * block.stride, pace);
    }
  }

  void weigh(const Codes& values, int count, RowSums totals, Pace& pace) const {
    float* right = staged + kBlockRows * kTileSteps;  // after the weights
    const int strips = ceil_div(values.twins() * kTwin, kStripColumns);
    with_reader(values, [&]<class Reader>(Reader) { stage_values<Reader>(values, count, right, pace); });
    for (int strip = 0; strip < strips; ++strip) {
      MatrixEngine::arrange(right + strip * kValueStripWords, padded_steps(count), right + strip * kValueStripWords);
    }
    add_values({staged, kTileSteps, right, kValueStripWords, block.real_rows, strips, padded_steps(count)}, totals,
               pace);
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA::matrix
