// The indexer is bound by arithmetic: a key's 256 bytes meet 64 heads. So heads lie along the lanes, packed once, and
// keys are broadcast a step at a time. A step is a channel, or a pair of bfloat16 channels where the set has a dot
// product for them. Keys that the cache holds in another form are staged a tile at a time. Lanes are only summed once
// per key, after the rectifier and the weights.
#include "cpu/index/kernel.h"

#include "cpu/products/engine.h"
#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Keys are on the left and heads on the right. A last block of this many vectors takes the heads that are left over.
constexpr int kFewestVectors = 2;
constexpr int kStepsPerPrefetch = 8;
static_assert(kIndexTile % kLanes == 0 && kIndexHeadBlock % (kFewestVectors * kLanes) == 0);
static_assert(kIndexChannelBlock % kLanes == 0 && kIndexChannelBlock % (2 * kStepsPerPrefetch) == 0);

// ---- Selection

// rank_of, in vectors.
ATTNKIT_INLINE Words ranks_of(Floats scores) {
  const auto magnitude = bits_as<Words>(abs(scores));
  return scores != scores ? Words{} : 0x80000000 + (bits_as<Ints>(scores) < 0 ? -magnitude : magnitude);
}

ATTNKIT_INLINE void append_where(Shortlist& list, Words ranks, Words positions, Ints mask) {
  store_where(list.positions + list.count, positions, mask);
  list.count += store_where(list.ranks + list.count, ranks, mask);
}

int count_at_least(const Shortlist& list, uint32_t rank) {
  Ints counts{};
  for (int i = 0; i < list.count; i += kLanes) counts -= load_as<Words>(list.ranks + i) >= rank;
  return sum_lanes(counts);
}

// Returns the rank that a later key must beat. The list must be longer than `keep`.
uint32_t prune(Shortlist& list, int keep) {
  // Finding the last rank to stay bit by bit has no branches to mispredict, and leaves the list in order.
  store_as(list.ranks + list.count, Words{});
  uint32_t last = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) last |= count_at_least(list, last | bit) >= keep ? bit : 0;
  int ties = keep - count_at_least(list, last + 1);
  const int count = list.count;
  list.count = 0;
  for (int i = 0; i < count; i += kLanes) {
    const auto ranks = load_as<Words>(list.ranks + i);
    Ints stays = ranks > last;
    for (int lane = 0; any(ranks == last) && lane < kLanes; ++lane) {
      if (ranks[lane] == last && ties-- > 0) stays[lane] = -1;
    }
    append_where(list, ranks, load_as<Words>(list.positions + i), stays & (lane_indices() < count - i));
  }
  return last;
}

// ---- Scoring

// The first of some keys that a row of a mask does not hide, or their end.
int next_visible(const Mask& mask, const char* row, Range keys) {
  const bool flags = mask.terms.dtype == DType::kBool;
  const int64_t stride = mask.terms.stride[3];
  for (; keys.size() > 0 && mask.term(row, keys.begin) == -kInfinity; ++keys.begin) {
    for (float terms[kLanes]; keys.size() > kLanes; keys.begin += kLanes) {
      load_floats(row + (keys.begin + 1) * stride, flags ? DType::kInt8 : mask.terms.dtype, stride, kLanes, terms);
      if (const uint32_t shown = lane_bits(load(terms) != (flags ? 0 : -kInfinity)))
        return keys.begin + 1 + __builtin_ctz(shown);
    }
  }
  return keys.begin;
}

// Where a tile's keys are. They are found a tile ahead, to be prefetched.
struct Tile {
  Slot slots[kIndexTile];
  const char* rows[kIndexTile];
  int positions[kIndexTile];
  float terms[kIndexTile];  // if there is a mask
  int count = 0;
  int prefetched = 0;

  // Takes the next keys that the mask does not hide, and moves `rest` past them.
  void locate(const Stream& stream, const IndexQuery& query, Range& rest) {
    const RowPart& part = stream.keys.main;
    const int64_t stride = part.codes.stride[1];
    const char* mask = stream.mask ? stream.mask.row(query.keys.request, query.token, 0) : nullptr;
    count = prefetched = 0;
    while (count < kIndexTile) {
      if (mask) rest.begin = next_visible(stream.mask, mask, rest);
      if (rest.size() == 0) return;
      Slot slot = stream.locate(query.keys, rest.begin);
      const char* row = part.row(slot, 0);
      const int stop = count + min_of(min_of(rest.size(), stream.keys.page_size - slot.offset), kIndexTile - count);
      for (; count < stop; ++count, ++slot.offset, ++rest.begin, row += stride) {
        if (mask && (terms[count] = stream.mask.term(mask, rest.begin)) == -kInfinity) break;
        slots[count] = slot;
        rows[count] = row;
        positions[count] = rest.begin;
      }
    }
  }

  ATTNKIT_INLINE void prefetch_key(const RowPart& part) {
    if (prefetched == count) return;
    const Slot slot = slots[prefetched];
    const char* row = rows[prefetched++];
    for (int byte = 0; byte < part.bytes(part.width); byte += 64) prefetch(row + byte);
    if (part.scales) prefetch(part.scales.at(slot.page, slot.offset));
  }
};

template <Operands kOperands>
class Scorer {
  using Product = Engine<kOperands>;
  static constexpr bool kPairs = kOperands == Operands::kPairs;
  static constexpr int kBlockKeys = Product::kRows;
  static_assert(kIndexTile % kBlockKeys == 0);

 public:
  Scorer(const IndexProblem& problem, const IndexQuery& query, const IndexScratch& scratch)
      : part_(problem.keys.keys.main),
        scratch_(scratch),
        channels_(round_up(problem.width, kIndexChannelBlock)),
        steps_(channels_ / channels_per_word(kOperands)),
        real_heads_(problem.heads),
        heads_(round_up(problem.heads, kFewestVectors * kLanes)),
        one_scale_(part_.group_shift == kWholeRow),
        adjacent_(one_scale_ && part_.contiguous() && part_.width == channels_),
        in_place_(adjacent_ && part_.codes.dtype == (kPairs ? DType::kBFloat16 : DType::kFloat32)) {
    pack_query(problem, query);
  }

  // Scores past the tile's count are arbitrary.
  void score(const Tile& tile, Tile& next, float* scores) const {
    const float* keys[kIndexTile];
    if (in_place_) {
      memcpy(keys, tile.rows, sizeof(keys));
      for (int key = 0; key < kIndexTile; key += kLanes) store(scores + key, splat(1.F));
    } else {
      with_type(part_.codes.dtype, [&]<DType kType>() {
        for (int key = 0; key < tile.count; ++key) {
          keys[key] = staged(key);
          scores[key] = stage_key<kType>(tile.slots[key], tile.rows[key], staged(key));
        }
      });
    }
    for (int key = tile.count; key % kBlockKeys != 0; ++key) keys[key] = keys[0];
    Floats sums[kIndexTile];
    for (Floats& sum : sums) sum = pinned(Floats{});  // a call to memset would cost more
    for (int head = 0; head < heads_; head += Product::kVectors * kLanes) {
      const bool whole = block_heads(head) == Product::kVectors * kLanes;
      for (int key = 0; key < tile.count; key += kBlockKeys) {
        whole ? add_block<Product::kVectors>(head, keys + key, next, sums + key)
              : add_block<kFewestVectors>(head, keys + key, next, sums + key);
      }
    }
    for (int key = 0; key < tile.count; key += kLanes) store(scores + key, sum_each(sums + key) * load(scores + key));
  }

 private:
  float* staged(int key) const { return scratch_.keys + int64_t{key} * kStagedKeyPitch; }

  int block_heads(int first) const { return min_of(heads_ - first, Product::kVectors * kLanes); }

  // As [block of heads, step, head], padded with zeros.
  void pack_query(const IndexProblem& problem, const IndexQuery& query) const {
    const View& q = problem.q;
    const View& weights = problem.weights;
    const int request = query.keys.request;
    memset(scratch_.weights, 0, heads_ * sizeof(float));
    load_floats(weights.at(request, query.token), weights.dtype, weights.stride[2], problem.heads, scratch_.weights);
    for (int head = 0; head < heads_; head += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        const int width = head + i < problem.heads ? problem.width : 0;
        if (width > 0) load_floats(q.at(request, query.token, head + i), q.dtype, q.stride[3], width, staged(i));
        for (int c = width; c < channels_; ++c) staged(i)[c] = 0;
        pack_words(kOperands, staged(i), channels_);
      }
      const int first = head - head % (Product::kVectors * kLanes);
      float* to = scratch_.q + int64_t{first} * steps_ + head - first;
      for (int step = 0; step < steps_; step += kLanes, to += kLanes * block_heads(first)) {
        pack_panel([&](int i) { return load(staged(i) + step); }, to, block_heads(first), steps_ - step);
      }
    }
  }

  template <DType kType>
  ATTNKIT_INLINE void stage_adjacent(const char* row, float* to) const {
    const int64_t channels = channels_;
    int64_t c = 0;
    for (; kPairs && kType == DType::kFloat8E4M3 && c + 2 * kLanes <= channels; c += 2 * kLanes, to += kLanes) {
      store_as(to, load_float8_as_bfloat16(row + c));
    }
    for (; c < channels; c += kLanes, to += kPairs ? kLanes / 2 : kLanes) {
      const Floats x = load<kType>(row + c * kSizeOf<kType>);
      kPairs ? store_uint16(to, bits_as<Words>(x) >> 16) : store(to, x);
    }
  }

  // Stages a key's codes, and returns its scale. A sign cannot pass the rectifier, so it goes with the codes.
  template <DType kType>
  ATTNKIT_INLINE float stage_key(Slot slot, const char* row, float* to) const {
    const float scale = one_scale_ ? part_.scale(slot, 0, 0) : 1;
    adjacent_&& scale >= 0 ? stage_adjacent<kType>(row, to) : stage_any(slot, scale < 0 ? -1 : 1, to);
    return fabsf(scale);
  }

  void stage_any(Slot slot, float sign, float* to) const {
    RowPart codes = part_;
    if (one_scale_) codes.scales = {};
    codes.uniform_scale = sign;
    decode_part(codes, slot, 0, to);
    for (int c = part_.width; c < channels_; ++c) to[c] = 0;
    pack_words(kOperands, to, channels_);
  }

  template <int kVectors>
  [[gnu::noinline]] void add_block(int head, const float* const* rows, Tile& next, Floats* sums) const {
    ScatteredRows<kBlockKeys> keys;
    ATTNKIT_UNROLL
    for (int key = 0; key < kBlockKeys; ++key) keys.rows[key] = rows[key];
    Floats dots[kBlockKeys][kVectors] = {};
    Product::template multiply<kStepsPerPrefetch>(
        dots, keys, Panel{scratch_.q + int64_t{head} * steps_, kVectors * kLanes}, steps_ / kStepsPerPrefetch,
        [&]() ATTNKIT_INLINE_LAMBDA { next.prefetch_key(part_); });
    const float* weights = scratch_.weights + head;
    const Ints real = real_heads_ - head - lane_indices();  // a padding head's zeros make NaN of an infinite channel
    ATTNKIT_UNROLL
    for (int key = 0; key < kBlockKeys; ++key) {
      Floats sum = sums[key];
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats rectified = real > v * kLanes ? max(pinned(dots[key][v]), Floats{}) : Floats{};
        sum = multiply_add(rectified, load(weights + v * kLanes), sum);
      }
      sums[key] = sum;
    }
  }

  const RowPart& part_;
  IndexScratch scratch_;
  int channels_;
  int steps_;
  int real_heads_;
  int heads_;
  bool one_scale_;  // for each key, which then applies to its score
  bool adjacent_;   // whether a key can be loaded in whole vectors
  bool in_place_;
};

template <Operands kOperands>
void shortlist(const IndexProblem& problem, const IndexQuery& query, Range positions, const IndexScratch& scratch,
               Shortlist& list) {
  if (positions.size() == 0) return;
  const Scorer<kOperands> scorer(problem, query, scratch);
  Tile tiles[2];
  tiles[0].locate(problem.keys, query, positions);
  float scores[kIndexTile] = {};
  uint32_t least_rank = 0;
  for (int turn = 0; tiles[turn].count > 0; turn ^= 1) {
    const Tile& tile = tiles[turn];
    tiles[turn ^ 1].locate(problem.keys, query, positions);
    scorer.score(tile, tiles[turn ^ 1], scores);
    if (list.count + kIndexTile > list.room) least_rank = prune(list, problem.topk) + 1;
    for (int key = 0; key < tile.count; key += kLanes) {
      const Words ranks =
          ranks_of(problem.keys.mask ? load(scores + key) + load(tile.terms + key) : load(scores + key));
      const Ints enters = (ranks >= least_rank) & (lane_indices() < tile.count - key);
      if (any(enters)) append_where(list, ranks, load_as<Words>(tile.positions + key), enters);
    }
  }
  if (list.count > problem.topk) prune(list, problem.topk);
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void shortlist_keys<ATTNKIT_ISA::kThisSet>(const IndexProblem& problem, const IndexQuery& query, Range positions,
                                           const IndexScratch& scratch, Shortlist& list) {
  if constexpr (ATTNKIT_ISA::kHasPairDot) {
    const RowPart& keys = problem.keys.keys.main;
    const auto fits = [](DType type) { return type == DType::kBFloat16 || size_of(type) == 1; };
    if (fits(problem.q.dtype) && fits(keys.codes.dtype) && !keys.scales_among_codes()) {
      return ATTNKIT_ISA::shortlist<ATTNKIT_ISA::kBestOperands>(problem, query, positions, scratch, list);
    }
  }
  ATTNKIT_ISA::shortlist<ATTNKIT_ISA::Operands::kFloats>(problem, query, positions, scratch, list);
}

template <>
void prune_shortlist<ATTNKIT_ISA::kThisSet>(Shortlist& list, int keep) {
  if (list.count > keep) ATTNKIT_ISA::prune(list, keep);
}

}  // namespace attnkit::cpu
