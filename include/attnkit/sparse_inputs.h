// What produces the inputs of sparse_mla_attention: DeepSeek-V4's compressor, and the lightning indexer of V3.2 and
// V4. Both take the KeyStream that attention takes, with lengths that count this call's tokens. "Q" stands for the
// token axes, packed or batched, as in attention.h.
#pragma once

#include "attnkit/rope.h"
#include "attnkit/sparse_mla.h"

namespace attnkit {

/// A layer's constants, for rows of D channels (at most 1024) that stand for r tokens each. All are of any float type.
struct Compressor {
  Tensor position_bias{};  ///< [r, C], added to the gates of each group's tokens; 0 if left out
  Tensor gain{};           ///< [D]: the RMS norm's; no norm if left out
  Tensor cos{};            ///< [positions, R / 2]: turns R of a row's channels; no rotation if left out
  Tensor sin{};
  float epsilon = 1e-6F;                 ///< the RMS norm's
  bool hadamard = false;                 ///< transform each row before it is stored, as for an FP8 indexer cache
  Pairing pairing = Pairing::kAdjacent;  ///< this and the next are as in RopeOptions
  bool leading = false;
};

struct CompressOptions {
  Tensor cu_seqlens_q{};  ///< this and the next are as in AttentionOptions
  Tensor q_lens{};
  Tensor state_slots{};  ///< [B], all different; b if left out. A request with a negative one is skipped.

  /// [B, pages], in place of state_slots. The state is then pages of any size S, and token t is kept in row t % S of
  /// page state_table[b, t / S], or not at all if that is negative. A call needs the pages of the earlier tokens that
  /// its rows pool, and those that it writes must all be different.
  Tensor state_table{};

  /// Output, [Q, D] of any float type: at a token that completes a group, its row before the rotation. 0 elsewhere.
  Tensor latents{};
};

/// Writes row w of `stream` for each group w that this call's tokens complete:
///
///   row = rope(gain * rms(sum over t of softmax_t(gates[t] + position_bias[t % r]) * values[t]), position w * r)
///
/// in float32, with a softmax for each channel. A row's bits do not depend on how its tokens were cut into calls.
///   values, gates  [Q, C], of one float type. C is D, or 2D if groups overlap: a row then also pools the first D
///                  channels of the group before its own, and takes the last D from its own. Equal gates give a mean.
///   state          [slots, S, 2C], float32 or that type. Token t leaves its values and gates in row t % S of its
///                  request's slot. S is at least r * C / D, and a request may go back by up to S + 1 - r * C / D
///                  tokens from the furthest that it has reached. It needs no clearing, and copying a slot forks it.
///   stream         a cache of one head in any format, its table, kv_lens, ratio and residual. Its masks and indices
///                  play no part.
CallInfo compress_kv(const Tensor& values, const Tensor& gates, const Compressor& compressor, const Tensor& state,
                     const KeyStream& stream, const CompressOptions& options = {}, const Context& context = {});

struct IndexOptions {
  Tensor cu_seqlens_q{};  ///< this and the next are as in AttentionOptions
  Tensor q_lens{};
  Tensor scores{};  ///< output: float32 [Q, K], the score behind each entry of `out`, or -inf

  /// If given, `out` holds where those positions live in this stream's cache, for IndexMode::kPhysical, or -1 for
  /// one beyond its length. It may be `keys` itself. Its masks and indices play no part.
  KeyStream slots_in{};

  /// Above 1, `out` lists blocks: block b is positions b * block_size and on, and has the score of its best visible
  /// one.
  int64_t block_size = 1;
  /// This many of the newest visible blocks are always listed, with a score of inf. -1 means 1 for blocks, and else 0.
  int64_t newest_blocks = -1;
  Tensor rows{};  ///< output, like `out` but of any length: the best positions. With blocks, slots_in applies to these
};

/// Lists, for each query, the K visible positions j of `keys` with the highest
///
///   score[j] = sum over heads g of weights[g] * max(0, dot(q[g], keys[j])) + mask[j]
///
/// in ascending order of position, then -1 if it sees fewer. Ties go to the lower position, and NaN ranks last. Sums
/// are float32, and a query's result depends on neither the rest of the batch nor the thread count.
///   q        [Q, G, D], D at most 256: float16, bfloat16, float32 (CPU only), or float8 with its scales in `weights`
///   weights  [Q, G], any float type; they may be negative. With {}, each head has a list, by dot(q[g], keys[j]) +
///   mask[j] keys     one head in one part, with no scales for channels; on CUDA q's type, float8 with one scale a row,
///   or MXFP4.
///            Beside MXFP4 keys, q is quantised as they were. With logical indices, only the listed blocks are
///            searched, each once, and `out` must list positions.
///   out      [Q, K], or [Q, G, K] without weights: int32 or int64
CallInfo index_topk(const Tensor& q, const Tensor& weights, const KeyStream& keys, const Tensor& out,
                    const IndexOptions& options = {}, const Context& context = {});

}  // namespace attnkit
