// The online softmax: turns a slice's scores into weights, in place, and merges and stores results.
#pragma once

#include "cpu/attention/block.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// A block's result over some of its keys. For each row, with r its largest score, the sums of exp(score - r) and of
// exp(score - r) * value. The latter are [run][row][kRunWidth].
class Partial {
 public:
  Partial(float* memory, int rows, int value_width)
      : memory_(memory), rows_(rows), runs_(ceil_div(value_width, kRunWidth)) {}

  float* references() const { return memory_; }
  float* totals() const { return memory_ + kBlockRows; }
  float* values(int run, int row) const { return memory_ + 2 * kBlockRows + (run * rows_ + row) * kRunWidth; }
  int rows() const { return rows_; }
  int64_t run_pitch() const { return int64_t{rows_} * kRunWidth; }

  void clear() const {
    for (int row = 0; row < kBlockRows; row += kLanes) {
      store(references() + row, splat(-kInfinity));
      store(totals() + row, Floats{});
    }
    memset(values(0, 0), 0, sizeof(float) * runs_ * rows_ * kRunWidth);
  }

  void merge(const Partial& later) const {
    alignas(kCacheLine) float own_factors[kBlockRows];
    alignas(kCacheLine) float later_factors[kBlockRows];
    for (int row = 0; row < rows_; row += kLanes) {
      const Floats largest = max(load(references() + row), load(later.references() + row));
      const Floats own = exp(load(references() + row) - finite_reference(largest));
      const Floats other = exp(load(later.references() + row) - finite_reference(largest));
      store(references() + row, largest);
      store(totals() + row, multiply_add(load(totals() + row), own, load(later.totals() + row) * other));
      store(own_factors + row, own);
      store(later_factors + row, other);
    }
    for (int run = 0; run < runs_; ++run) {
      for (int row = 0; row < rows_; ++row) {
        float* to = values(run, row);
        const float* from = later.values(run, row);
        const Floats own = splat(own_factors[row]);
        const Floats other = splat(later_factors[row]);
        for (int c = 0; c < kRunWidth; c += kLanes)
          store(to + c, multiply_add(load(to + c), own, load(from + c) * other));
      }
    }
  }

  void store_results(const AttentionProblem& problem, const BlockRows& block, const Runs& runs) const {
    alignas(kCacheLine) float result[kMaxWidth];
    for (int index = 0; index < rows_; ++index) {
      if (block.is_padding[index]) continue;
      const QueryRow row = block.rows[index];
      const SoftmaxTotal total{references()[index], totals()[index]};
      // A constant false lets the compiler drop the logarithm.
      const float factor = problem.lse || problem.max_scores ? problem.finish(row, total, total.reference)
                                                             : problem.finish(row, total, total.reference, false);
      for (int run = 0; run < runs_; ++run) {
        for (int c = 0; c < kRunWidth; c += kLanes) {
          store(result + run * kRunWidth + c, total.sum == 0 ? Floats{} : load(values(run, index) + c) * factor);
        }
        const Run& stored = runs.runs[run];
        for (int c = 0; stored.split && c < kRunWidth; c += kTwin) unsplit_twin(result + stored.first + c);
        if (stored.folded && total.sum != 0) {
          apply_folded_scales(problem.streams[0], stored, row.head / problem.group(), result + stored.first);
        }
      }
      const View& out = problem.out;
      store_floats(out.at(row.request, row.token, row.head), out.dtype, out.stride[3], problem.value_width, result);
    }
  }

  // What to subtract from scores whose largest is given: -inf less itself would be NaN.
  ATTNKIT_INLINE static Floats finite_reference(Floats largest) { return largest == -kInfinity ? Floats{} : largest; }

 private:
  float* memory_;
  int rows_;
  int runs_;
};

class Softmax {
 public:
  // Weights are made for a multiple of this many keys, and are 0 past the tile's end.
  static constexpr int kKeys = 8;

  Softmax(const AttentionProblem& problem, const BlockRows& block) : problem_(problem), block_(block) {}

  // The block's rows go into an empty result. If it has fewer, the others share its last.
  void start(const Partial& partial) {
    for (int column = 0; column < block_.slices * block_.columns; column += kLanes) {
      store(references_ + column, splat(-kInfinity));
      store(totals_ + column, Floats{});
    }
    for (int row = 0; row < block_.padded_rows(); ++row)
      sums_[row] = partial.values(0, min_of(row, partial.rows() - 1));
    run_pitch_ = partial.run_pitch();
  }

  // After start(), some rows of a blocked slice go on with another result of the same shape.
  void resume(int first, const Partial& partial) {
    for (int row = 0; row < partial.rows(); ++row) {
      references_[first + row] = partial.references()[row];
      totals_[first + row] = partial.totals()[row];
      sums_[first + row] = partial.values(0, row);
    }
  }
  void suspend(int first, const Partial& partial) const {
    memcpy(partial.references(), references_ + first, partial.rows() * sizeof(float));
    memcpy(partial.totals(), totals_ + first, partial.rows() * sizeof(float));
  }

  RowSums sums() const { return {sums_, run_pitch_}; }

  // Brings the running sums to the new weights' reference too.
  // With kPairs, the weights of keys 2k and 2k + 1 end up together where the scores of key k were.
  template <Operands kOperands>
  void make_weights(const Tile& tile, int slice, float* scores) {
    const int keys = round_up(tile.count, kKeys);
    if (tile.stream == 0) modify(tile, slice, scores);
    if (tile.masked) add_mask(tile, slice, scores);
    if (tile.cut) tile.joined ? hide_unlisted(tile, slice, scores) : hide(tile, slice, scores);
    for (int i = tile.count * block_.stride; i < keys * block_.stride; i += streamed::kRows) {
      for (int row = 0; row < streamed::kRows; ++row) scores[i + row] = -kInfinity;
    }

    const int64_t step = block_.columns;
    const int vectors = keys / block_.keys_per_vector();
    for (int column = 0; column < step; column += kLanes) {
      float* at = scores + column;
      const int state = slice * block_.columns + column;
      const Floats previous = load(references_ + state);
      Floats largest = previous;
      for (int i = 0; i < vectors; i += 2) {
        largest = max(largest, max(load(at + i * step), load(at + (i + 1) * step)));
      }
      if (block_.is_streamed) largest = across_keys(largest);
      const Floats reference = Partial::finite_reference(largest);
      Floats total{};
      for (int i = 0; i < vectors; i += 2) {
        const Floats even = quick_exp(load(at + i * step) - reference);
        const Floats odd = quick_exp(load(at + (i + 1) * step) - reference);
        total += even + odd;
        if constexpr (kOperands == Operands::kPairs) {
          store_as(at + i / 2 * step, round_to_pairs(even, odd));
        } else {
          store(at + i * step, even);
          store(at + (i + 1) * step, odd);
        }
      }
      const Floats correction = exp(previous - reference);
      // Few rows find a new largest score, except in the first tile, where there is nothing to correct yet.
      const Ints rows = lane_indices() + column;
      uint32_t risen = lane_bits((correction != 1) & (previous != -kInfinity) & (rows < block_.stride));
      for (; risen != 0; risen &= risen - 1) {
        const int lane = __builtin_ctz(risen);
        rescale(slice * block_.stride + column + lane, correction[lane]);
      }
      store(references_ + state, largest);
      store(totals_ + state, multiply_add(load(totals_ + state), correction, total));
    }
  }

  void finish(const Partial& partial) const {
    for (int slice = 0; slice < block_.slices; ++slice) {
      for (int row = 0; row < block_.stride; ++row) {
        const int first = slice * block_.columns;
        float total = 0;
        for (int column = row; column < block_.columns; column += block_.stride) total += totals_[first + column];
        partial.references()[slice * block_.stride + row] = references_[first + row];
        partial.totals()[slice * block_.stride + row] = total;
      }
    }
  }

 private:
  ATTNKIT_INLINE void rescale(int row, float factor) const {
    for (int channel = 0; channel < problem_.value_width; channel += kRunWidth) {
      float* at = sums().from(row, channel)[0];
      for (int c = 0; c < kRunWidth; c += kLanes) store(at + c, load(at + c) * factor);
    }
  }

  // In a streamed slice: the largest of each row's lanes.
  template <int kBit = streamed::kRows>
  ATTNKIT_INLINE static Floats across_keys(Floats x) {
    if constexpr (kBit < kLanes) return across_keys<2 * kBit>(max(x, shuffle<lanes::across<kBit>>(x, x)));
    return x;
  }

  // Replaces each vector of scores by change(scores, its first column, its first key).
  template <class Change>
  ATTNKIT_INLINE void transform(const Tile& tile, int slice, float* scores, Change change) const {
    const int columns = block_.columns;
    const int stride = block_.stride;
    const int keys_per_vector = block_.keys_per_vector();
    for (int column = 0; column < columns; column += kLanes) {
      for (int key = 0, end = tile.count; key < end; key += keys_per_vector) {
        float* at = scores + key * stride + column;
        store(at, change(load(at), slice * columns + column, key));
      }
    }
  }

  // A word for each key from this one on, laid out like the scores.
  ATTNKIT_INLINE Floats by_key(const void* words) const {
    return block_.is_streamed ? streamed::spread(words) : broadcast(words);
  }

  void hide(const Tile& tile, int slice, float* scores) const {
    const int* begins = block_.begins[tile.stream];
    const int* ends = block_.ends[tile.stream];
    transform(tile, slice, scores, [&](Floats x, int column, int key) {
      const auto position = bits_as<Ints>(by_key(tile.positions + key));
      x = position >= load_as<Ints>(begins + column) ? x : splat(-kInfinity);
      return position < load_as<Ints>(ends + column) ? x : splat(-kInfinity);
    });
  }

  void hide_unlisted(const Tile& tile, int slice, float* scores) const {
    transform(tile, slice, scores, [&](Floats x, int column, int key) {
      const auto token = load_as<Words>(block_.tokens + column);
      const auto owners = bits_as<Words>(token < 32 ? by_key(tile.owners[0] + key) : by_key(tile.owners[1] + key));
      return (owners & (Words{} + 1) << token % 32) != 0 ? x : splat(-kInfinity);
    });
  }

  // AttentionProblem::score, in vectors.
  void modify(const Tile& tile, int slice, float* scores) {
    if (problem_.slot_bias) {
      float* biases = terms_[0];
      for (int key = 0; key < tile.padded_count(); ++key) {
        biases[key] = problem_.slot_bias.real(tile.slots[key].page, tile.slots[key].offset);
      }
      transform(tile, slice, scores, [&](Floats x, int column, int key) {
        return multiply_add(by_key(biases + key), load(block_.scales + column), x);
      });
    }
    if (const float cap = problem_.softcap; cap > 0) {
      transform(tile, slice, scores,
                [&](Floats x, int, int) { return abs(x) > cap * kUncapped ? cap * tanh(x / cap) : x; });
    }
    if (problem_.alibi_slopes) {
      transform(tile, slice, scores, [&](Floats x, int column, int key) {
        const Words distance = load_as<Words>(block_.positions + column) - bits_as<Words>(by_key(tile.positions + key));
        return multiply_add(-load(block_.slopes + column), abs(to_floats(bits_as<Ints>(distance))), x);
      });
    }
  }

  // A term of -inf hides even a score that is infinite, or NaN.
  ATTNKIT_INLINE static void add_terms(float* scores, Floats terms) {
    store(scores, terms == -kInfinity ? terms : load(scores) + terms);
  }

  // The mask is [row][key] and the scores are [key][row].
  void add_mask(const Tile& tile, int slice, float* scores) {
    const int stride = block_.stride;
    const Mask& mask = problem_.streams[tile.stream].mask;
    for (int first = 0; first < stride; first += kLanes) {
      const float* terms[kLanes];
      const char* previous = nullptr;
      for (int i = 0; i < min_of(stride, kLanes); ++i) {
        const QueryRow row = block_.rows[slice * stride + first + i];
        const char* from =
            mask.row(row.request, row.token, block_.positions[slice * block_.columns + first + i], row.head);
        const bool repeats = from == previous && !problem_.mask_scale;  // as the heads of a token do
        if (!repeats) load_terms(tile, mask, from, row.head, terms_[i]);
        terms[i] = repeats ? terms[i - 1] : terms_[i];
        previous = from;
      }
      for (int key = 0; block_.is_streamed && key < tile.count; key += streamed::kKeysPerVector) {
        Floats mixed = streamed::spread(terms[0] + key);
        for (int i = 1; i < streamed::kRows; ++i)
          mixed = lane_indices() % streamed::kRows == i ? streamed::spread(terms[i] + key) : mixed;
        add_terms(scores + key * streamed::kRows, mixed);
      }
      for (int key = 0; !block_.is_streamed && key < tile.count; key += kLanes) {
        Floats square[kLanes];
        ATTNKIT_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(terms[i] + key);
        transpose(square);
        ATTNKIT_UNROLL
        for (int i = 0; i < kLanes; ++i) add_terms(scores + (key + i) * stride + first, square[i]);
      }
    }
  }

  void load_terms(const Tile& tile, const Mask& mask, const char* row, int head, float* terms) const {
    const int first = tile.positions[0];
    const bool flags = mask.terms.dtype == DType::kBool;
    const bool adjacent =
        !problem_.streams[tile.stream].indices && tile.positions[tile.count - 1] == first + tile.count - 1;
    const int64_t stride = mask.terms.stride[3];
    if (adjacent) {
      prefetch(row + (first + 2 * tile.count) * stride);
      load_floats(row + first * stride, flags ? DType::kInt8 : mask.terms.dtype, stride, tile.count, terms);
    } else {
      for (int key = 0; key < tile.count; ++key) terms[key] = mask.term(row, tile.positions[key]);
    }
    const float scale = problem_.mask_scale ? problem_.mask_scale.real(head) : 1;
    for (int key = 0; key < tile.count; key += kLanes) {
      Floats x = load(terms + key);
      if (flags && adjacent) x = x != 0 ? Floats{} : splat(-kInfinity);
      store(terms + key, x == -kInfinity ? x : x * scale);
    }
  }

  const AttentionProblem& problem_;
  const BlockRows& block_;
  float* sums_[kBlockRows];
  int64_t run_pitch_ = 0;
  alignas(kCacheLine) float references_[kMaxColumns];
  alignas(kCacheLine) float totals_[kMaxColumns];
  alignas(kCacheLine) float terms_[kLanes][kMaxTile + kLanes];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
