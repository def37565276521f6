// The indexer is bound by arithmetic: a key's 256 bytes meet 64 heads. So heads lie along the lanes, packed once, and
// keys are staged a tile at a time and broadcast a step at a time. A step is a channel, or a pair of bfloat16 channels
// where the set has a dot product for them. Lanes are only summed once per key, after the rectifier and the weights.
#include "cpu/index.h"

#include "cpu/isa/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// A block of dot products fills three quarters of the registers. A wide one, with more heads and fewer keys, needs the
// fewest loads; a narrow one takes the heads that are left.
constexpr int kBlockSums = kRegisters * 3 / 4;
constexpr int kNarrow = 2;
constexpr int kWide = kRegisters == 32 ? 4 : kNarrow;
constexpr int kStepsPerPrefetch = 4;
static_assert(kIndexTile % (kBlockSums / kNarrow) == 0 && kIndexTile % kLanes == 0);
static_assert(kIndexHeadBlock % (kNarrow * kLanes) == 0);
static_assert(kIndexChannelBlock % kLanes == 0 && kIndexChannelBlock % (2 * kStepsPerPrefetch) == 0);

// ---- Selection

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
  int kept = 0;
  for (int i = 0, count = list.count; i < count; ++i) {
    const uint32_t rank = list.ranks[i];
    list.ranks[kept] = rank;
    list.positions[kept] = list.positions[i];
    kept += rank == last ? ties-- > 0 : rank > last;
  }
  list.count = kept;
  return last;
}

// ---- Scoring

// Where a tile's keys are. They are found a tile ahead, to be prefetched.
struct Tile {
  Slot slots[kIndexTile];
  int count = 0;
  int prefetched = 0;

  void locate(const Stream& stream, const KeySpan& span, int first, int end) {
    count = clamp_to(end - first, 0, kIndexTile);
    prefetched = 0;
    for (int i = 0; i < count;) {
      Slot slot = stream.locate(span, first + i);
      for (; i < count && slot.offset < stream.keys.page_size; ++slot.offset) slots[i++] = slot;
    }
  }

  ATTNKIT_INLINE void prefetch_key(const RowPart& part) {
    if (prefetched == count) return;
    const Slot slot = slots[prefetched++];
    const char* row = part.row(slot, 0);
    for (int byte = 0; byte < part.width * part.element_size; byte += 64) prefetch(row + byte);
    if (part.scales) prefetch(part.scales.at(slot.page, slot.offset));
  }
};

template <bool kPairs>
class Scorer {
 public:
  Scorer(const IndexProblem& problem, const IndexQuery& query, const IndexScratch& scratch)
      : part_(problem.keys.keys.main),
        scratch_(scratch),
        channels_(round_up(problem.width, kIndexChannelBlock)),
        steps_(kPairs ? channels_ / 2 : channels_),
        heads_(round_up(problem.heads, kNarrow * kLanes)) {
    pack_query(problem, query);
  }

  // Scores past the tile's count are arbitrary.
  void score(const Tile& tile, Tile& next, float* scores) const {
    const int keys = round_up(tile.count, kBlockSums / kNarrow);
    for (int key = 0; key < tile.count; ++key) scores[key] = stage_key(tile.slots[key], staged(key));
    for (int key = tile.count; key < keys; ++key) memset(staged(key), 0, steps_ * sizeof(float));
    Floats sums[kIndexTile] = {};
    for (int head = 0; head < heads_; head += kWide * kLanes) {
      const bool wide = block_heads(head) == kWide * kLanes;
      for (int key = 0; key < keys; key += wide ? kBlockSums / kWide : kBlockSums / kNarrow) {
        wide ? add_block<kWide>(head, staged(key), next, sums + key)
             : add_block<kNarrow>(head, staged(key), next, sums + key);
      }
    }
    for (int key = 0; key < tile.count; key += kLanes) store(scores + key, sum_each(sums + key) * load(scores + key));
  }

 private:
  float* staged(int key) const { return scratch_.keys + int64_t{key} * kStagedKeyPitch; }

  int block_heads(int first) const { return min_of(heads_ - first, kWide * kLanes); }

  // In place. The floats hold no more than a bfloat16 does.
  void narrow_to_pairs(float* row) const {
    for (int c = 0; c < channels_; c += kLanes) store_uint16(row + c / 2, load_as<Words>(row + c) >> 16);
  }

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
        if constexpr (kPairs) narrow_to_pairs(staged(i));
      }
      const int first = head - head % (kWide * kLanes);
      float* to = scratch_.q + int64_t{first} * steps_ + head - first;
      for (int step = 0; step < steps_; step += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load(staged(i) + step);
        transpose(square);
        for (int i = 0; i < min_of(kLanes, steps_ - step); ++i, to += block_heads(first)) store(to, square[i]);
      }
    }
  }

  template <DType kType>
  ATTNKIT_INLINE void stage_adjacent(const char* row, float* to) const {
    for (int c = 0; c < channels_; c += kLanes, row += kLanes * kSizeOf<kType>) {
      if constexpr (!kPairs) {
        store(to + c, load<kType>(row));
      } else if constexpr (kType == DType::kBFloat16) {
        memcpy(to + c / 2, row, kVectorBytes / 2);
      } else {
        store_uint16(to + c / 2, bits_as<Words>(load<kType>(row)) >> 16);
      }
    }
  }

  // Stages a key's codes, and returns its scale. A sign cannot pass the rectifier, so it goes with the codes.
  ATTNKIT_INLINE float stage_key(Slot slot, float* to) const {
    const float scale = part_.scale(slot, 0, 0);
    const char* row = part_.row(slot, 0);
    if (part_.contiguous() && part_.width == channels_ && scale >= 0) {
      with_type(part_.codes.dtype, [&]<DType kType>() { stage_adjacent<kType>(row, to); });
      return scale;
    }
    stage_any(slot, scale < 0 ? -1 : 1, to);
    return fabsf(scale);
  }

  void stage_any(Slot slot, float sign, float* to) const {
    RowPart codes = part_;
    codes.scales = {};
    codes.uniform_scale = sign;
    decode_part(codes, slot, 0, to);
    for (int c = part_.width; c < channels_; ++c) to[c] = 0;
    if constexpr (kPairs) narrow_to_pairs(to);
  }

  template <int kVectors>
  __attribute__((noinline)) void add_block(int head, const float* keys, Tile& next, Floats* sums) const {
    constexpr int kKeys = kBlockSums / kVectors;
    Floats dots[kKeys][kVectors] = {};
    const float* q = scratch_.q + int64_t{head} * steps_;
    for (const float* end = keys + steps_; keys < end;) {
      next.prefetch_key(part_);
#pragma GCC unroll 4
      for (int step = 0; step < kStepsPerPrefetch; ++step, ++keys, q += kVectors * kLanes) {
        Floats heads[kVectors];
        ATTNKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) heads[v] = in_register(load(q + v * kLanes));
        ATTNKIT_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const Floats k = broadcast(keys + key * kStagedKeyPitch);
          ATTNKIT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            dots[key][v] = kPairs ? dot_pairs(bits_as<Words>(heads[v]), bits_as<Words>(k), dots[key][v])
                                  : multiply_add(heads[v], k, dots[key][v]);
          }
        }
      }
    }
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[key] = multiply_add(max(dots[key][v], Floats{}), load(scratch_.weights + head + v * kLanes), sums[key]);
      }
    }
  }

  const RowPart& part_;
  IndexScratch scratch_;
  int channels_;
  int steps_;
  int heads_;
};

template <bool kPairs>
void shortlist(const IndexProblem& problem, const IndexQuery& query, Range positions, const IndexScratch& scratch,
               Shortlist& list) {
  if (positions.size() == 0) return;
  const Scorer<kPairs> scorer(problem, query, scratch);
  Tile tiles[2];
  tiles[0].locate(problem.keys, query.keys, positions.begin, positions.end);
  float scores[kIndexTile] = {};
  int64_t to_beat = -1;
  for (int first = positions.begin, turn = 0; first < positions.end; first += kIndexTile, turn ^= 1) {
    const Tile& tile = tiles[turn];
    tiles[turn ^ 1].locate(problem.keys, query.keys, first + kIndexTile, positions.end);
    scorer.score(tile, tiles[turn ^ 1], scores);
    if (list.count + kIndexTile > list.room) to_beat = prune(list, problem.topk);
    int count = list.count;
    for (int key = 0; key < tile.count; ++key) {
      const uint32_t rank = rank_of(scores[key]);
      list.ranks[count] = rank;
      list.positions[count] = first + key;
      count += rank > to_beat;
    }
    list.count = count;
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
    if (problem.q.dtype == DType::kBFloat16 || problem.q.dtype == DType::kFloat8E4M3) {
      return ATTNKIT_ISA::shortlist<ATTNKIT_ISA::kHasPairDot>(problem, query, positions, scratch, list);
    }
  }
  ATTNKIT_ISA::shortlist<false>(problem, query, positions, scratch, list);
}

template <>
void prune_shortlist<ATTNKIT_ISA::kThisSet>(Shortlist& list, int keep) {
  if (list.count > keep) ATTNKIT_ISA::prune(list, keep);
}

}  // namespace attnkit::cpu
