// Sparse multi-head latent attention, as in DeepSeek-V3.2 and V4: each query token runs one softmax over the rows that
// it selects from one or two streams. All heads share a row, which is the key; its first Dv channels are the value.
// Queries, sinks, the LSE and empty rows are as in attention.h.
#pragma once

#include "attnkit/attention.h"

namespace attnkit {

enum class IndexMode : uint8_t {
  kLogical,   ///< a position in the request's own stream; it counts only if the query can see that position
  kPhysical,  ///< a slot of the cache, page * P + offset; no table, length or window applies
};

/// Rows, and which of them each query selects.
///
/// The rows are paged if there is a page_table, ragged [rows, 1, D] if there is a cu_seqlens_kv, and otherwise dense
/// [B, S, 1, D]. A row stands for `ratio` tokens, so the stream covers kv_lens * ratio + residual tokens, of which the
/// request's queries are the last. A causal query sees a row from the last token of its group onward.
struct KeyStream {
  Cache cache{};
  Tensor page_table{};     ///< [B, pages]
  Tensor kv_lens{};        ///< [B], in rows; all the rows that a request could hold if left out
  Tensor cu_seqlens_kv{};  ///< [B + 1]

  /// [Q, K]. Without it a query selects all that it sees. Entries that are negative, too large or not visible are
  /// skipped wherever they stand, and one listed twice counts twice.
  Tensor indices{};
  Tensor index_lens{};  ///< [Q]: how many entries of each list count; an axis of size 1 broadcasts
  IndexMode index_mode = IndexMode::kLogical;

  bool causal = false;
  Window window{};  ///< needs a ratio of 1
  int64_t ratio = 1;
  Tensor residual{};     ///< [B]: tokens after the last whole group, below `ratio`; 0 if left out
  Tensor q_positions{};  ///< [Q], in tokens, for queries that are not the stream's last
  Tensor key_ranges{};   ///< [Q, 2]: the first and the last row that each query may see
  Tensor mask{};         ///< CPU: [Q, S], added to scores; -inf or false hides a row. A token axis of size 1 broadcasts
  int64_t block_size = 1;  ///< a logical index b names this many rows, from b * block_size on
};

struct SparseMlaOptions {
  Tensor cu_seqlens_q{};  ///< this and the next five are as in AttentionOptions
  Tensor q_lens{};
  Tensor q_rope{};
  std::optional<float> scale{};  ///< required
  Tensor sinks{};
  Tensor lse{};
  bool lse_counts_sink = true;  ///< if false, the sink still scales `out`, but `lse` leaves it out
  Tensor max_scores{};          ///< output: float32 [Q, H], the largest scaled score, or -inf
  Tensor plan{};
  bool batch_invariant = false;
  bool mask_in_plan = false;  ///< as in AttentionOptions
};

/// q is [Q, H, Dk] and out [Q, H, Dv]. `extra` is the second stream (V4's compressed rows), or {} for none.
CallInfo sparse_mla_attention(const Tensor& q, const KeyStream& kv, const KeyStream& extra, const Tensor& out,
                              const SparseMlaOptions& options, const Context& context = {});

}  // namespace attnkit
