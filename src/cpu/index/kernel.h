#pragma once

#include "core/index_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// Keys are scored this many at a time.
constexpr int kIndexTile = 48;
// Heads are padded to a multiple of this, and channels to a multiple of kIndexChannelBlock, in every kernel set.
constexpr int kIndexHeadBlock = 32;
constexpr int kIndexChannelBlock = 16;
// Floats from one staged key to the next. It is no power of two, so that keys fall in different cache sets.
constexpr int kStagedKeyPitch = kMaxIndexWidth + 16;

// The best keys so far, in order of position. Both arrays have room for a vector beyond `room`.
struct Shortlist {
  uint32_t* ranks = nullptr;
  int32_t* positions = nullptr;
  int room = 0;  // for a tile more than it keeps, at least
  int count = 0;
};

struct IndexScratch {
  float* q = nullptr;        // padded heads times padded channels
  float* weights = nullptr;  // padded heads
  float* keys = nullptr;     // a tile
};

// Fills an empty list with the best problem.topk of some of the query's visible keys.
template <KernelSet>
void shortlist_keys(const IndexProblem& problem, const IndexQuery& query, Range positions, const IndexScratch& scratch,
                    Shortlist& list);

// Drops all but the best `keep`.
template <KernelSet>
void prune_shortlist(Shortlist& list, int keep);

}  // namespace attnkit::cpu
