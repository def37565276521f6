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

// Of a block that is always kept. It is above infinity's, and reads as infinity.
constexpr uint32_t kKeptRank = 0x80000000U + kInfinityBits + 1;

ATTNKIT_INLINE float score_of(uint32_t rank) {
  if (rank == 0) return bits_as<float>(kNanBits);
  return bits_as<float>(rank >> 31 ? min_of(rank & 0x7FFFFFFF, kInfinityBits) : 0U - rank);
}

// The blocks that hold some keys.
ATTNKIT_INLINE Range blocks_of(Range keys, int block_size) {
  return keys.size() == 0 ? Range{} : Range{keys.begin / block_size, (keys.end - 1) / block_size + 1};
}

// What one list of the result is chosen for: a token, or one of its heads. A token of padding sees nothing.
struct IndexQuery {
  KeySpan keys;
  int token = 0;  // TokenSpan::first included
  int index = 0;  // among its request's tokens
  int list = 0;   // among its token's
  Range visible;
  int places = 0;  // that count, if the stream lists the blocks to search
};

// The keys that a query searches, in order of position: all that it sees, or those of some blocks.
struct SearchedKeys {
  Range entries;
  const int32_t* blocks = nullptr;  // ascending. Entries count off their keys, or else are positions
  int block_size = 1;

  // Each of the `count` blocks must hold a visible key.
  ATTNKIT_INLINE static SearchedKeys in_blocks(const int32_t* blocks, int count, int size, Range visible) {
    if (count == 0) return {};
    const int last_keys = min_of(visible.end - blocks[count - 1] * size, size);
    return {{max_of(visible.begin - blocks[0] * size, 0), (count - 1) * size + last_keys}, blocks, size};
  }

  ATTNKIT_INLINE int position(int entry) const {
    return blocks ? blocks[entry / block_size] * block_size + entry % block_size : entry;
  }
};

// A result: for each query, the best blocks by their best key. Keys are blocks of one.
struct IndexOutput {
  View indices;  // [request, token, list, entry]
  View scores;   // likewise
  int topk = 0;
  int block_size = 1;
  int newest = 0;         // blocks that are always kept
  bool physical = false;  // positions become slots

  ATTNKIT_INLINE bool lists_best_keys() const { return block_size == 1 && newest == 0; }

  ATTNKIT_INLINE Range blocks_of(Range keys) const { return attnkit::blocks_of(keys, block_size); }
};

struct IndexProblem {
  static constexpr int kOutputs = 2;

  Tokens queries;
  View q;        // [request, token, head, channel]
  View weights;  // [request, token, head]. Without them each head has a list, and nothing is rectified
  int heads = 0;
  int width = 0;
  Stream keys;

  IndexOutput outputs[kOutputs];  // from the same scores
  Stream slots_in;

  ATTNKIT_INLINE int lists_per_token() const { return weights ? 1 : heads; }
  ATTNKIT_INLINE int heads_per_list() const { return weights ? heads : 1; }
  ATTNKIT_INLINE int lists() const { return static_cast<int>(queries.total()) * lists_per_token(); }
  ATTNKIT_INLINE bool has_entries() const { return outputs[0].topk > 0 || outputs[1].topk > 0; }

  // If so, q is quantised as the keys are.
  ATTNKIT_INLINE bool has_mxfp4_keys() const { return keys.keys.main.nibbles == Nibbles::kFloat4Pairs; }

  // The most keys that a query searches.
  ATTNKIT_INLINE int most_keys() const {
    return keys.indices ? min_of(keys.listed_keys(), keys.capacity) : keys.capacity;
  }

  ATTNKIT_INLINE IndexQuery query(int request, int index, int list) const {
    const TokenSpan own = queries.span(request);
    IndexQuery found{keys.span(request, 0), own.first + index, index, list};
    if (index >= own.used) return found;
    const Selection selection = keys.select(found.keys, own, index);
    found.visible = selection.visible;
    if (keys.indices) found.places = selection.entries.end / keys.block_size;
    return found;
  }

  // A query that has room for all that it sees lists them all.
  ATTNKIT_INLINE bool needs_scores(const IndexQuery& query) const {
    bool needs = keys.mask || keys.indices;
    for (const IndexOutput& to : outputs) {
      needs |= to.topk > 0 && (to.scores || to.blocks_of(query.visible).size() > to.topk);
    }
    return needs;
  }

  ATTNKIT_INLINE int64_t physical_slot(int request, int position) const {
    const KeySpan span = slots_in.span(request, 0);
    const Slot slot = slots_in.follow(span, {0, span.length}, position);
    return slot ? int64_t{slot.page} * slots_in.keys.page_size + slot.offset : -1;
  }

  ATTNKIT_INLINE void store(const IndexOutput& to, const IndexQuery& query, int entry, int block, float score) const {
    const int request = query.keys.request;
    const int64_t index = to.physical ? physical_slot(request, block) : block;
    if (to.indices.dtype == DType::kInt64) {
      *to.indices.at<int64_t>(request, query.token, query.list, entry) = index;
    } else {
      *to.indices.at<int32_t>(request, query.token, query.list, entry) = static_cast<int32_t>(index);
    }
    if (to.scores) *to.scores.at<float>(request, query.token, query.list, entry) = score;
  }

  ATTNKIT_INLINE void store_padding(const IndexOutput& to, const IndexQuery& query, int entry) const {
    store(to, query, entry, -1, -kInfinity);
  }

  // An entry of a query that needs no scores, and sees these blocks.
  ATTNKIT_INLINE void store_unranked(const IndexOutput& to, const IndexQuery& query, int entry, Range blocks) const {
    store(to, query, entry, entry < blocks.size() ? blocks.begin + entry : -1, 0);
  }
};

CallInfo run(const CpuCall& call, const IndexProblem& problem);
CallInfo run(const CudaCall& call, const IndexProblem& problem);

}  // namespace attnkit
