// Attention over paged, dense and ragged keys. B requests have T query tokens in all, with H query heads; head h reads
// KV head h / (H / G). For a query at position p, and each key j that it sees:
//
//   x[j] = scale * request_scale * (q_scale * dot(q, k[j]) + dot(q_rope, k_rope[j]) + slot_bias[j])
//   s[j] = softcap * tanh(x[j] / softcap) - alibi_slope * |p - j| + mask_scale * mask[j]
//   lse  = ln(exp(sink) + sum exp(s[j]))          out = out_scale * sum exp(s[j] - lse) * v[j]
//
// A query that sees no key gives out = 0 and lse = sink, or -inf without one. Rows and table entries that none of a
// request's queries sees never affect it, whether a range or the mask hides them.
//
// "Q" below stands for the token axes of q. Packed, q is [T, H, Dk]: one token per request, or as cu_seqlens_q says.
// Batched, it is [B, Sq, H, Dk]. Rows of q that belong to no request are padding, and get out = 0 and lse = -inf.
// Lengths, offsets, tables and positions are int32 or int64.
#pragma once

#include <optional>

#include "attnkit/cache.h"
#include "attnkit/context.h"

namespace attnkit {

/// A query at position p sees keys p - left to p + right, both included. -1 is unbounded.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

/// What picks a query's row of the mask. Its head axis may be any divisor of H, and a row axis of size 1 broadcasts.
enum class MaskRows : uint8_t {
  kToken,     ///< [Q, S] or [Q, H, S]
  kRequest,   ///< [B, S] or [B, H, S]
  kPosition,  ///< [S', S] or [S', H, S], row p for the query at position p
};

struct AttentionOptions {
  Tensor cu_seqlens_q{};  ///< [B + 1]: request b owns rows [b] to [b + 1] of a packed q
  Tensor q_lens{};        ///< [B]: how many of its rows each request uses; all of them if left out
  Tensor q_positions{};   ///< [Q]; if left out, a request's queries are its last keys' positions
  Tensor kv_starts{};     ///< [B]: keys before this position are hidden (left padding)
  Tensor q_rope{};        ///< [Q, H, Dr]: the queries' last channels, if they are held apart

  std::optional<float> scale{};  ///< 1 / sqrt(Dk) if left out; mla_attention requires it
  bool causal = false;           ///< hides keys after the query's position
  Window window{};
  float softcap = 0;  ///< 0 for none

  Tensor request_scale{};  ///< [B] or [B, H]
  Tensor q_scale{};        ///< [H] or [Q, H]; only for an int8 q
  Tensor out_scale{};      ///< [H]
  Tensor alibi_slopes{};   ///< [H] or [B, H]
  Tensor mask{};           ///< floats, where -inf hides, or bools with true for visible; column j is key j
  MaskRows mask_rows = MaskRows::kToken;
  Tensor slot_bias{};  ///< [N, P]
  Tensor sinks{};      ///< [H]

  Tensor lse{};  ///< output: float32 [Q, H]

  /// Contiguous int32 [CallInfo::plan_size], filled by this call at Stage::kPlan. It serves every call with the same
  /// lengths, shapes and windows. Without one a call plans for itself.
  Tensor plan{};

  /// CUDA: make a request's bits independent of the rest of the batch, at some cost in speed. The CPU always does.
  bool batch_invariant = false;

  Tensor key_ranges{};            ///< [Q, 2]: hides the keys before a query's first, and after its last
  Tensor mask_scale{};            ///< [H]: multiplies the mask's terms, as for ggml's ALiBi
  bool cycle_mask_heads = false;  ///< of a mask with M heads, head h takes h % M, as in ggml, and not h / (H / M)
  bool quantise_q = false;        ///< CPU: rounds q to Format::kQ8_0 first, as llama.cpp does beside such keys

  /// CPU: the plan also holds which keys the mask shows, so that each layer need not look. Set it when you plan and
  /// when you run, with the same mask and ranges.
  bool mask_in_plan = false;

  /// [Q, K], or [Q, G, K] for each KV head: a query sees only keys of the blocks that it lists. Block b is keys
  /// b * block_size and on. Keys that do not exist or are hidden are skipped, and a block listed twice counts twice.
  Tensor indices{};
  Tensor index_lens{};  ///< [Q] or [Q, G]: how many entries of each list count; an axis of size 1 broadcasts
  int64_t block_size = 1;
};

/// Attention over paged caches. Key j of request b is slot j % P of page page_table[b, j / P].
///   q           [Q, H, Dk]: float16, bfloat16, float32 (CPU only), or int8 beside an int8 k_cache
///   k_cache     Dk channels, in any format; on CUDA floats have q's type. v_cache likewise, with Dv channels
///   page_table  [B, pages]; or [B, G, pages], a table for each KV head, into caches of one head or of G
///   kv_lens     [B] or [B, G], counting the queries' own tokens: write the cache first
///   out         [Q, H, Dv]: q's type or float32; any float type for an int8 q
CallInfo paged_attention(const Tensor& q, const Cache& k_cache, const Cache& v_cache, const Tensor& page_table,
                         const Tensor& kv_lens, const Tensor& out, const AttentionOptions& options = {},
                         const Context& context = {});

/// Which rows of unpaged keys belong to each request.
struct KeyLengths {
  Tensor cu_seqlens_kv{};  ///< [B + 1] for ragged keys [rows, G, D]; left out for dense keys [B, S, G, D]
  Tensor kv_lens{};        ///< [B]: how many of its rows each request uses; all of them if left out
};

/// Attention over dense or ragged keys. Otherwise like paged_attention.
CallInfo attention(const Tensor& q, const Cache& k, const Cache& v, const KeyLengths& lengths, const Tensor& out,
                   const AttentionOptions& options = {}, const Context& context = {});

/// Multi-head latent attention: a cache row is the key, and its first Dv channels are the value, where Dv is out's
/// width. Otherwise like paged_attention.
CallInfo mla_attention(const Tensor& q, const Cache& cache, const Tensor& page_table, const Tensor& kv_lens,
                       const Tensor& out, const AttentionOptions& options, const Context& context = {});

}  // namespace attnkit
