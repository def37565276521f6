#pragma once

#include "core/backend.h"
#include "core/token_chunks.h"

namespace attnkit {

constexpr int kMaxIndexWidth = 256;

// Scores as unsigned numbers in the same order. Both zeros are one, and NaN is 0, below every number.
ATTNKIT_INLINE uint32_t rank_of(float score) {
  const auto bits = bits_as<uint32_t>(score);
  const uint32_t negative = 0U - (bits >> 31);
  const uint32_t rank = 0x80000000U + (((bits & 0x7FFFFFFF) ^ negative) - negative);
  return score != score ? 0 : rank;
}

ATTNKIT_INLINE float score_of(uint32_t rank) {
  if (rank == 0) return bits_as<float>(0x7FC00000);
  return bits_as<float>(rank >> 31 ? rank & 0x7FFFFFFF : 0U - rank);
}

// One row of the output. A row of padding sees nothing.
struct IndexQuery {
  KeySpan keys;
  int token = 0;  // TokenSpan::first included
  int index = 0;  // among its request's tokens
  Range visible;
};

struct IndexProblem {
  Tokens queries;
  View q;        // [request, token, head, channel]
  View weights;  // [request, token, head]
  int heads = 0;
  int width = 0;
  Stream keys;

  int topk = 0;
  View out;     // [request, token, entry]
  View scores;  // likewise
  bool physical = false;
  Stream slots_in;

  ATTNKIT_INLINE int rows() const { return static_cast<int>(queries.total()); }

  ATTNKIT_INLINE IndexQuery query(int row) const {
    const auto [request, index] = TokenChunks{queries, 1}[row];
    const TokenSpan own = queries.span(request);
    IndexQuery found{keys.span(request, 0), queries.offsets ? row : index, index};
    if (index < own.used) found.visible = keys.select(found.keys, own, index).visible;
    return found;
  }

  // A query that sees no more than topk keys lists them all.
  ATTNKIT_INLINE bool needs_scores(const IndexQuery& query) const {
    return scores || keys.mask || query.visible.size() > topk;
  }

  ATTNKIT_INLINE int64_t physical_slot(int request, int position) const {
    const KeySpan span = slots_in.span(request, 0);
    const Slot slot = slots_in.follow(span, {0, span.length}, position);
    return slot ? int64_t{slot.page} * slots_in.keys.page_size + slot.offset : -1;
  }

  ATTNKIT_INLINE void store(const IndexQuery& query, int entry, int position, float score) const {
    const int request = query.keys.request;
    const int64_t index = physical ? physical_slot(request, position) : position;
    if (out.dtype == DType::kInt64) {
      *out.at<int64_t>(request, query.token, entry) = index;
    } else {
      *out.at<int32_t>(request, query.token, entry) = static_cast<int32_t>(index);
    }
    if (scores) *scores.at<float>(request, query.token, entry) = score;
  }

  ATTNKIT_INLINE void store_padding(const IndexQuery& query, int entry) const { store(query, entry, -1, -kInfinity); }

  // An entry of a query that needs no scores.
  ATTNKIT_INLINE void store_unranked(const IndexQuery& query, int entry) const {
    store(query, entry, entry < query.visible.size() ? query.visible.begin + entry : -1, 0);
  }
};

CallInfo run(const CpuCall& call, const IndexProblem& problem);
CallInfo run(const CudaCall& call, const IndexProblem& problem);

}  // namespace attnkit
