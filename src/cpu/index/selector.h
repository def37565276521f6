// Takes a query's scores, a tile at a time, to its shortlists. Once those have thresholds, a tile has about one key
// that passes, so a branch on it is a coin toss. Such keys are gathered without one, and offered together.
#pragma once

#include "cpu/index/shortlist.h"
#include "cpu/index/tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {

class Selector {
 public:
  void start(const IndexProblem& problem, IndexGroup::Member& member) {
    problem_ = &problem;
    member_ = &member;
    waiting_ = 0;
  }

  ATTNKIT_INLINE void take(const KeyTile& tile, const float* scores) {
    int count = tile.count;
    while (count > 0 && tile.positions[count - 1] >= member_->query.visible.end) --count;
    if (count == 0) return;
    const bool masked{problem_->keys.mask};
    Words ranks[kVectors];
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats own = load(scores + v * kLanes);
      ranks[v] = ranks_of(masked ? own + load(tile.terms + v * kLanes) : own);
    }
    const uint32_t least = least_rank();
    if (least > 0 && count == kIndexTile && tile.positions[count - 1] < member_->kept_from) {
      gather(ranks, tile.positions, least);
    } else {
      if (waiting_ > 0) flush();
      offer_keys(ranks, tile.positions, count);
    }
  }

  void finish() {
    flush();
    for (Shortlist& list : member_->lists) prune(list);
  }

 private:
  static constexpr int kVectors = kIndexTile / kLanes;

  // That a key needs for either list.
  ATTNKIT_INLINE uint32_t least_rank() const {
    uint32_t least = kKeptRank;
    for (const Shortlist& list : member_->lists) least = list.keep > 0 ? min_of(least, list.least_rank) : least;
    return least;
  }

  ATTNKIT_INLINE void gather(const Words (&ranks)[kVectors], const int32_t* positions, uint32_t least) {
    int waiting = waiting_;
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints passes = ranks[v] >= least;
      if (!kHasStoreWhere && !any(passes)) continue;
      store_where(positions_ + waiting, load_as<Words>(positions + v * kLanes), passes);
      waiting += store_where(ranks_ + waiting, ranks[v], passes);
    }
    waiting_ = waiting;
    if (waiting > kIndexTile - kLanes) flush();
  }

  [[gnu::noinline]] void flush() {
    for (int first = 0; first < waiting_; first += kIndexTile) {
      Words ranks[kVectors];
      memcpy(ranks, ranks_ + first, sizeof ranks);
      offer_keys(ranks, positions_ + first, min_of(waiting_ - first, kIndexTile));
    }
    waiting_ = 0;
  }

  // The positions ascend.
  ATTNKIT_INLINE void offer_keys(const Words (&ranks)[kVectors], const int32_t* positions, int count) const {
    for (int i = 0; i < IndexProblem::kOutputs; ++i) {
      const IndexOutput& to = problem_->outputs[i];
      if (to.topk == 0) continue;
      Shortlist& list = member_->lists[i];
      const int kept_from = to.newest > 0 ? member_->kept_from : kMaxLength;
      const int size = to.block_size;
      make_room(list);
      if (to.lists_best_keys()) {
        for (int v = 0; v * kLanes < count; ++v) offer(list, ranks[v], positions + v * kLanes, count - v * kLanes);
      } else if (size >= kIndexTile && count == kIndexTile && positions[0] / size == positions[count - 1] / size) {
        Words best = positions[0] >= kept_from ? splat(kKeptRank) : Words{};
        for (const Words some : ranks) best = higher(best, some);
        offer_blocks(list, best, load_as<Ints>(positions), kLanes, size);
      } else {
        for (int v = 0; v * kLanes < count; ++v) {
          const auto at = load_as<Ints>(positions + v * kLanes);
          offer_blocks(list, at >= kept_from ? splat(kKeptRank) : ranks[v], at, count - v * kLanes, size);
        }
      }
    }
  }

  // Left uninitialised, as most of a group's selectors usually go unused. Lanes beyond `waiting_` are never offered.
  const IndexProblem* problem_;
  IndexGroup::Member* member_;
  int waiting_;
  uint32_t ranks_[2 * kIndexTile];
  int32_t positions_[2 * kIndexTile];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
