// The indexer's three stages, for a batch of lists of its output: pack the queries, rank the searched keys, select.
#pragma once

#include "core/index_problem.h"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {

// Heads are padded to kFewIndexHeads or a multiple of kIndexHeadBlock, and channels to kUsualIndexWidth or
// kMaxIndexWidth.
constexpr int kFewIndexHeads = 8;
constexpr int kIndexHeadBlock = 32;
constexpr int kUsualIndexWidth = 128;

// A head as it meets MXFP4 keys: twice its codes, and each group's scale over the one that went into its weight.
struct alignas(16) Mxfp4Head {
  static constexpr int kGroups = 4;

  int8_t codes[kUsualIndexWidth];
  float scales[kGroups];
};

// What the selection of one output chooses from.
struct IndexRanks {
  uint32_t* ranks = nullptr;  // [row, block - the first that is searched]
  int pitch = 0;

  // A long row is first cut into segments, whose best blocks are the candidates for the row.
  int segment = 0;
  int segments = 0;                     // the most in a row; 0 if no row is long
  uint32_t* candidate_ranks = nullptr;  // [row, segments * topk]
  int32_t* candidate_places = nullptr;  // likewise: where they are in `ranks`
};

// The lists that go through the stages together, each as a row of the arrays here.
struct IndexBatch {
  int first_row = 0;
  int rows = 0;
  int heads = 0;  // of a list, padded
  int width = 0;  // padded
  int pitch = 0;  // of `ranks`

  IndexQuery* queries = nullptr;
  SearchedKeys* searched = nullptr;
  int32_t* blocks = nullptr;  // [row, 2, place], if the stream lists those to search
  uint16_t* q = nullptr;      // [row, head, channel], or in as much room a Mxfp4Head
  float* weights = nullptr;   // [row, head]
  uint32_t* ranks = nullptr;  // [row, entry - the first that is searched]

  ATTNKIT_INLINE uint16_t* head(int row, int head) const { return q + (int64_t{row} * heads + head) * width; }
};

// Whether keys can be copied 16 bytes at a time.
bool has_aligned_keys(const IndexProblem& problem);

void pack_queries(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch);
void rank_keys(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch);
void select_blocks(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch, const IndexOutput& to,
                   const IndexRanks& from);

}  // namespace attnkit::cuda
