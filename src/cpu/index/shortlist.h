// Exact selection from a stream of scores. A shortlist takes whatever beats its threshold, and when it fills, drops all
// but its best and raises the threshold. So most vectors of scores cost one comparison.
#pragma once

#include "cpu/index/kernel.h"
#include "cpu/isa/simd.h"

namespace attnkit::cpu::ATTNKIT_ISA {

static_assert(kLanes <= kSpareLanes && kIndexTile % kLanes == 0);

// rank_of, in vectors.
ATTNKIT_INLINE Words ranks_of(Floats scores) {
  const auto magnitude = bits_as<Words>(abs(scores));
  return scores != scores ? Words{} : 0x80000000 + (bits_as<Ints>(scores) < 0 ? -magnitude : magnitude);
}

ATTNKIT_INLINE Words higher(Words a, Words b) { return a < b ? b : a; }

ATTNKIT_INLINE void append_where(Shortlist& list, Words ranks, Ints blocks, Ints mask) {
  const int count = list.count;
  store_where(list.blocks + count, bits_as<Words>(blocks), mask);
  list.count = count + store_where(list.ranks + count, ranks, mask);
}

inline int count_at_least(const Shortlist& list, uint32_t rank) {
  Ints counts{};
  for (int i = 0; i < list.count; i += kLanes) counts -= load_as<Words>(list.ranks + i) >= rank;
  return sum_lanes(counts);
}

// Drops all but the best list.keep.
inline void prune(Shortlist& list) {
  const int count = list.count;
  if (count <= list.keep) return;
  // Finding the last rank to stay bit by bit has few branches to mispredict, and leaves the list in order.
  store_as(list.ranks + count, Words{});
  uint32_t last = 0;
  int reached = count;
  for (uint32_t bit = 1U << 31; bit != 0 && reached != list.keep; bit >>= 1) {
    reached = count_at_least(list, last | bit);
    last |= reached >= list.keep ? bit : 0;
  }
  int ties = list.keep - count_at_least(list, last + 1);
  list.count = 0;
  for (int i = 0; i < count; i += kLanes) {
    const auto ranks = load_as<Words>(list.ranks + i);
    Ints stays = ranks > last;
    for (int lane = 0; any(ranks == last) && lane < kLanes; ++lane) {
      if (ranks[lane] == last && ties-- > 0) stays[lane] = -1;
    }
    append_where(list, ranks, load_as<Ints>(list.blocks + i), stays & (lane_indices() < count - i));
  }
  list.least_rank = max_of(list.least_rank, last + 1);
}

ATTNKIT_INLINE void make_room(Shortlist& list) {
  if (list.count + kIndexTile > list.room) prune(list);
}

// Offers the first `count` lanes.
ATTNKIT_INLINE void offer(Shortlist& list, Words ranks, const int32_t* blocks, int count) {
  const Ints enters = (ranks >= list.least_rank) & (lane_indices() < count);
  if (any(enters)) append_where(list, ranks, load_as<Ints>(blocks), enters);
}

// Raises the list's last entry if it is of this block, and says whether it is. A block whose earlier keys were dropped
// simply enters again, since only a better key can pass the threshold that they did not.
ATTNKIT_INLINE bool raise_last(Shortlist& list, int block, uint32_t rank) {
  const int last = list.count - 1;
  if (last < 0 || list.blocks[last] != block) return false;
  list.ranks[last] = max_of(list.ranks[last], rank);
  return true;
}

template <int kDistance>
constexpr int lane_at(int i) {
  return clamp_to(i + kDistance, 0, kLanes - 1);
}

// Each lane takes the highest rank from itself to the end of its block.
template <int kDistance = 1>
ATTNKIT_INLINE Words pool(Words ranks, Ints blocks) {
  const Ints same = shuffle<lane_at<kDistance>>(blocks, blocks) == blocks;
  ranks = same ? higher(ranks, shuffle<lane_at<kDistance>>(ranks, ranks)) : ranks;
  if constexpr (2 * kDistance < kLanes) ranks = pool<2 * kDistance>(ranks, blocks);
  return ranks;
}

// Offers the blocks of the first `count` keys, each with the best of its ranks.
ATTNKIT_INLINE void offer_blocks(Shortlist& list, Words ranks, Ints positions, int count, int block_size) {
  const Ints real = lane_indices() < count;
  if (!any((ranks >= list.least_rank) & real)) return;
  const bool shifts = (block_size & (block_size - 1)) == 0;
  const Ints blocks = real ? (shifts ? positions >> __builtin_ctz(block_size) : positions / block_size) : splat(-1);
  ranks = pool(ranks, blocks);
  const int opens = raise_last(list, blocks[0], ranks[0]) ? -1 : 0;
  const Ints firsts = (shuffle<lane_at<-1>>(blocks, blocks) != blocks) | (lane_indices() == opens);
  append_where(list, ranks, blocks, firsts & real & (ranks >= list.least_rank));
}

inline void join(Shortlist& list, const Shortlist& later) {
  const int first = later.count > 0 && raise_last(list, later.blocks[0], later.ranks[0]) ? 1 : 0;
  for (int i = first; i < later.count; i += kLanes) {
    make_room(list);
    offer(list, load_as<Words>(later.ranks + i), later.blocks + i, later.count - i);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
