// Scores keys of any format as floats, or as pairs of bfloat16 where those hold both sides exactly.
#pragma once

#include "cpu/index/product.h"
#include "cpu/isa/bytes.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <Operands kOperands>
class FloatScorer {
  using Product = HeadProduct<kOperands>;
  static constexpr bool kPairs = kOperands == Operands::kPairs;
  static constexpr int kStepChannels = channels_per_word(kOperands);

 public:
  // Leaves a head's channels, which are floats, as the product takes them.
  static void pack(const IndexProblem& problem, IndexGroup& group) {
    const int channels = padded_width(problem);
    for (int i = 0; i < group.size * problem.heads_per_list(); ++i) {
      float* words = group.heads[i].words;
      for (int c = problem.width; c < channels; ++c) words[c] = 0;
      pack_words(kOperands, words, channels);
    }
  }

  FloatScorer(const IndexProblem& problem, const IndexGroup& group)
      : part_(problem.keys.keys.main),
        queries_(group.size),
        rows_(group.staging + kIndexTile * kMaxIndexWidth),
        channels_(padded_width(problem)),
        one_scale_(part_.group_shift == kWholeRow),
        adjacent_(one_scale_ && part_.contiguous() && part_.width == channels_),
        product_(problem, group, channels_ / kStepChannels, kIndexTile / kLanes * ceil_div(channels_, 2 * kLanes)) {}

  void score(const KeyTile& tile, const KeyTile& next, TileScores& scores) {
    float scales[kIndexTile];
    const bool scaled = one_scale_ && part_.scaling != Scaling::kNone;
    const bool plain = scaled ? load_scales(tile, scales) && adjacent_ : adjacent_;
    product_.lookahead().aim(next);
    for (int first = 0; first < tile.count; first += Product::kKeys) {
      for (int key = first; key < first + Product::kKeys; key += kLanes) {
        float* to = product_.column(key - first);
        if (plain) {
          with_type(part_.codes.dtype, [&]<DType kType>() { transpose_keys<kType>(tile.rows + key, to); });
        } else {
          decode_keys(tile, key, scaled ? scales : nullptr, to);
        }
      }
      product_.score(scores, first, [](const PackedHead& /*head*/) { return Floats{}; });
      for (int query = 0; scaled && query < queries_; ++query) {
        for (int key = first; key < first + Product::kKeys; key += kLanes) {
          store(&scores[query][key], load(&scores[query][key]) * abs(load(scales + key)));
        }
      }
    }
  }

 private:
  static int padded_width(const IndexProblem& problem) { return round_up(problem.width, kIndexSteps * kStepChannels); }

  // Returns whether none is negative.
  bool load_scales(const KeyTile& tile, float* scales) const {
    const DType type = part_.scales.dtype;
    if (type == DType::kFloat32) {
      tile.copy_scales(part_, scales);
    } else {
      for (int key = 0; key < kIndexTile; ++key) {
        scales[key] = part_.scales ? load_scale(tile.scales[key], type) : part_.uniform_scale;
      }
    }
    Ints negative{};
    for (int key = 0; key < kIndexTile; key += kLanes) negative |= load(scales + key) < 0;
    return !any(negative);
  }

  // A vector of steps of one key.
  template <DType kType>
  ATTNKIT_INLINE static Floats load_steps(const char* from) {
    if constexpr (!kPairs) {
      return load<kType>(from);
    } else if constexpr (kType == DType::kFloat8E4M3) {
      return bits_as<Floats>(load_float8_as_bfloat16(from));
    } else if constexpr (kType == DType::kInt8) {
      return bits_as<Floats>(round_to_bfloat16(load<kType>(from), load<kType>(from + kLanes)));
    } else {
      return load(from);
    }
  }

  template <DType kType>
  ATTNKIT_INLINE static Twin load_twin(const char* from) {
    if constexpr (kType != DType::kFloat8E4M3) return {load<kType>(from), load<kType>(from + kLanes * kSizeOf<kType>)};
    const Twin small = load_small_float8(from);
    return {small.half[0] * kSmallFloat8Scale, small.half[1] * kSmallFloat8Scale};
  }

  // Makes kLanes keys columns of the panel.
  template <DType kType>
  void transpose_keys(const char* const* rows, float* to) {
    const int channels = channels_;
    int c = 0;
    // Widening after the transposition saves shuffles.
    for (; !kPairs && kType == DType::kBFloat16 && c + 2 * kLanes <= channels; c += 2 * kLanes) {
      product_.staging_turn();
      transpose_square([&](int i) ATTNKIT_INLINE_LAMBDA { return load(rows[i] + c * kSizeOf<kType>); },
                       [&](int i, Floats pairs) ATTNKIT_INLINE_LAMBDA {
                         store(to + (c + 2 * i) * Product::kKeys, low_halves(bits_as<Words>(pairs)));
                         store(to + (c + 2 * i + 1) * Product::kKeys, high_halves(bits_as<Words>(pairs)));
                       });
    }
    for (; !kPairs && kSizeOf<kType> == 1 && kLanes > 4 && c + kVectorBytes <= channels; c += kVectorBytes) {
      Words codes[kLanes];  // [channel][key]
      product_.staging_turn();
      transpose_square([&](int i) ATTNKIT_INLINE_LAMBDA { return load(rows[i] + c); },
                       [&](int i, Floats quads)
                           ATTNKIT_INLINE_LAMBDA { codes[i] = split_bytes(bits_as<Words>(quads)); });
      product_.staging_turn();
      const char* from = opaque(reinterpret_cast<const char*>(codes));
      ATTNKIT_UNROLL
      for (int i = 0; i < kVectorBytes; i += 2) {
        const Twin twin = load_twin<kType>(from + i * kLanes);
        for (int half = 0; half < 2; ++half) store(to + (c + i + half) * Product::kKeys, twin.half[half]);
      }
    }
    for (; c < channels; c += kLanes * kStepChannels) {
      if (c % (2 * kLanes) == 0) product_.staging_turn();
      float* const steps = to + c / kStepChannels * Product::kStepPitch;
      transpose_square([&](int i) ATTNKIT_INLINE_LAMBDA { return load_steps<kType>(rows[i] + c * kSizeOf<kType>); },
                       [&](int i, Floats words)
                           ATTNKIT_INLINE_LAMBDA { store(steps + i * Product::kStepPitch, words); });
    }
  }

  // The same for any keys. A scale's sign cannot pass the rectifier, so it goes with the codes.
  void decode_keys(const KeyTile& tile, int first, const float* scales, float* to) {
    const char* rows[kLanes];
    RowPart key = part_;  // as the only slot of a cache
    if (one_scale_) key.scales = {};
    for (int i = 0; i < kLanes; ++i) {
      float* row = rows_ + int64_t{i} * kStagedKeyPitch;
      rows[i] = reinterpret_cast<const char*>(first + i < tile.count ? row : rows_);
      if (i > 0 && first + i >= tile.count) continue;
      key.codes.data = const_cast<char*>(tile.rows[first + i]);
      key.scales.data = const_cast<char*>(tile.scales[first + i]);
      key.uniform_scale = scales && scales[first + i] < 0 ? -1 : 1;
      decode_part(key, {0, 0}, 0, row);
      for (int c = part_.width; c < channels_; ++c) row[c] = 0;
      pack_words(kOperands, row, channels_);
    }
    transpose_keys<kPairs ? DType::kBFloat16 : DType::kFloat32>(rows, to);
  }

  const RowPart& part_;
  const int queries_;
  float* const rows_;  // for keys on their way to the panel
  const int channels_;
  const bool one_scale_;  // for each key, which then applies to its score
  const bool adjacent_;   // whether a key can be loaded in whole vectors
  Product product_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
