// The one computation behind every attention operator: rows of queries run a softmax over one or two key streams.
#pragma once

#include "attnkit/attention.h"
#include "core/backend.h"
#include "core/selection.h"

namespace attnkit {

constexpr int kMaxWidth = 576;

// tanh(x) rounds to x below this. Such a score is left as it is, since its quotient by a large cap could underflow.
constexpr float kUncapped = 0x1p-13F;

// One head of one query token.
struct QueryRow {
  int request = 0;
  int token = 0;  // TokenSpan::first included
  int head = 0;
};

// What a softmax over some of a row's keys comes to: sum = the sum of exp(score - reference).
struct SoftmaxTotal {
  float reference = -kInfinity;
  float sum = 0;
};

struct AttentionProblem {
  Tokens queries;
  int heads = 0;
  int kv_heads = 0;
  int key_width = 0;
  int value_width = 0;

  // Only the first stream can have values of its own, ALiBi or a slot bias.
  Stream streams[2];
  int stream_count = 1;

  View q;       // [request, token, head, channel]: the first q_width channels
  View q_rope;  // the rest, always floats
  int q_width = 0;
  DType compute_type = DType::kNone;  // the float type of the queries

  float scale = 1;
  float softcap = 0;
  View request_scale;  // [request, head]
  View q_scale;        // [request, token, head]
  View out_scale;      // [head]
  View alibi_slopes;   // [request, head]
  View slot_bias;      // [page, slot]
  View sinks;          // [head]
  View mask_scale;     // [head]
  bool quantises_q = false;

  View out;         // [request, token, head, channel]
  View lse;         // [request, token, head]
  View max_scores;  // likewise
  bool lse_counts_sink = true;

  int32_t* plan = nullptr;
  int64_t plan_size = -1;  // -1: none was given
  bool mask_in_plan = false;
  bool batch_invariant = false;

  ATTNKIT_INLINE int group() const { return heads / kv_heads; }

  ATTNKIT_INLINE bool tokens_share_keys() const { return !streams[0].indices && !streams[1].indices; }
  ATTNKIT_INLINE bool has_holes() const { return streams[0].has_holes() || streams[1].has_holes(); }

  ATTNKIT_INLINE float query(QueryRow row, int c) const {
    if (c >= q_width) return q_rope.real(row.request, row.token, row.head, c - q_width);
    const float x = q.real(row.request, row.token, row.head, c);
    return q_scale ? x * q_scale.real(row.request, row.token, row.head) : x;
  }

  ATTNKIT_INLINE float row_scale(QueryRow row) const {
    return request_scale ? scale * request_scale.real(row.request, row.head) : scale;
  }

  // Whether a score is more than row_scale times a dot product.
  ATTNKIT_INLINE bool modifies_scores() const { return softcap > 0 || alibi_slopes || slot_bias || streams[0].mask; }

  // The score, in natural units, of a query at `position` for a key of the first stream, within its range.
  ATTNKIT_INLINE float score(float dot, QueryRow row, int position, int key, Slot slot) const {
    if (slot_bias) dot += slot_bias.real(slot.page, slot.offset);
    float s = dot * row_scale(row);
    if (softcap > 0 && fabsf(s) > softcap * kUncapped) s = softcap * tanhf(s / softcap);
    if (alibi_slopes) s -= alibi_slopes.real(row.request, row.head) * fabsf(static_cast<float>(position - key));
    const Mask& mask = streams[0].mask;
    if (!mask) return s;
    const float term = mask.term(mask.row(row.request, row.token, position, row.head), key);
    return term == -kInfinity ? term : s + (mask_scale ? term * mask_scale.real(row.head) : term);
  }

  // Finishes a row from its total over all keys, in natural units: adds the sink, stores the LSE and the largest score
  // if `store` is set, and returns the factor for the row's weighted sum of values.
  ATTNKIT_INLINE float finish(QueryRow row, SoftmaxTotal total, float max_score, bool store = true) const {
    const bool empty = total.sum == 0;
    const float sink = sinks ? sinks.real(row.head) : -kInfinity;
    float keys_lse = -kInfinity;
    float all_lse = sink;
    float factor = 0;
    if (!empty) {
      all_lse = keys_lse = total.reference + logf(total.sum);
      factor = 1 / total.sum;
      if (sinks) {
        all_lse = max_of(keys_lse, sink) + log1pf(expf(-fabsf(keys_lse - sink)));
        factor = 1 / (total.sum + expf(sink - total.reference));
      }
    }
    if (store) store_statistics(row, lse_counts_sink ? all_lse : keys_lse, empty ? -kInfinity : max_score);
    return out_scale ? factor * out_scale.real(row.head) : factor;
  }

  // A row of padding gets -inf for both.
  ATTNKIT_INLINE void store_statistics(QueryRow row, float row_lse, float max_score) const {
    if (lse) *lse.at<float>(row.request, row.token, row.head) = row_lse;
    if (max_scores) *max_scores.at<float>(row.request, row.token, row.head) = max_score;
  }
};

CallInfo run(const CpuCall& call, const AttentionProblem& problem);
CallInfo run(const CudaCall& call, const AttentionProblem& problem);

}  // namespace attnkit
