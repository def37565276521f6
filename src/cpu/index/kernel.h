#pragma once

#include "core/index_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// Keys are scored this many at a time.
constexpr int kIndexTile = 64;
// The most queries that share a walk over the keys.
constexpr int kMostGroupQueries = 16;
// An array that is read or written in whole vectors has this much room beyond its end.
constexpr int kSpareLanes = 16;
// A matrix engine may read this many heads beyond a group's last.
constexpr int kSpareHeads = 15;
// MXFP4 rows have this many groups of channels, each with a scale.
constexpr int kMxfp4Groups = 4;

// The best blocks so far, in order of position.
struct Shortlist {
  uint32_t* ranks = nullptr;
  int32_t* blocks = nullptr;
  int count = 0;
  int keep = 0;
  int room = 0;             // for a tile more than it can keep, at least
  uint32_t least_rank = 0;  // that a later block needs in order to matter
};

// A head of a query, as a row of the products. Its size is no power of two, so that heads fall in different cache sets.
struct alignas(64) PackedHead {
  float words[kMaxIndexWidth];
  float weight;
  int query;  // in its group

  // For MXFP4: what undoes the keys' bias in the sum of each group and then of a folded row, and the groups' scales.
  int32_t corrections[kMxfp4Groups + 1];
  float scales[kMxfp4Groups];
  int32_t winograd_correction;
  float winograd_weight;
};

// Queries of one request that share a walk over the keys. They may stop at different positions.
struct IndexGroup {
  struct Member {
    IndexQuery query;
    int kept_from = 0;  // the first position of the blocks that outputs[0] always keeps
    int exponent = 0;   // MXFP4: the largest of its scales
    Shortlist lists[IndexProblem::kOutputs];
    uint32_t least_ranks[IndexProblem::kOutputs] = {};  // that this worker's earlier pieces have set
  };

  Member members[kMostGroupQueries];
  int size = 0;
  SearchedKeys searched;
  PackedHead* heads = nullptr;  // each member's in turn
  int spread = 0;               // MXFP4: the most that two exponents of one head differ by
  float* staging = nullptr;     // kIndexStaging floats
};

// For a tile of keys as a panel, and a vector's worth of them as rows.
constexpr int kStagedKeyPitch = kMaxIndexWidth + 16;
constexpr int kIndexStaging = kIndexTile * kMaxIndexWidth + 16 * kStagedKeyPitch;

template <KernelSet>
void pack_queries(const IndexProblem& problem, IndexGroup& group);

// Fills the members' empty lists with the best of some of the searched keys.
template <KernelSet>
void shortlist_keys(const IndexProblem& problem, IndexGroup& group, Range entries);

// Adds the list of some later keys. After the last, drops all but the best.
template <KernelSet>
void join_shortlists(Shortlist& list, const Shortlist& later, bool last);

}  // namespace attnkit::cpu
