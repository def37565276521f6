// The indexer's three stages, for a batch of rows of its output: pack the queries, rank every visible key, select.
#pragma once

#include "core/index_problem.h"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {

// Heads are padded to a multiple of this, and channels to kUsualIndexWidth or kMaxIndexWidth.
constexpr int kIndexHeadBlock = 32;
constexpr int kUsualIndexWidth = 128;

// The rows that go through the stages together, and their workspace.
struct IndexBatch {
  int first_row = 0;
  int rows = 0;
  int heads = 0;  // padded
  int width = 0;  // padded
  int pitch = 0;  // of `ranks`

  // A long row is first cut into segments, whose best keys are the candidates for the row.
  int segment = 0;
  int segments = 0;  // the most in a row; 0 if no row is long

  IndexQuery* queries = nullptr;
  uint16_t* q = nullptr;                // [row, head, channel]
  float* weights = nullptr;             // [row, head]
  uint32_t* ranks = nullptr;            // [row, position - visible.begin]
  uint32_t* candidate_ranks = nullptr;  // [row, segments * topk]
  int32_t* candidate_places = nullptr;  // likewise: where they are in `ranks`
};

// Whether keys can be copied 16 bytes at a time.
bool has_aligned_keys(const IndexProblem& problem);

void rank_keys(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch);
void select_keys(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch);

}  // namespace attnkit::cuda
