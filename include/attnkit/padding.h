// Moves tokens between padded batches and the forms that attention takes.
//
// A padded batch [B, M, ...] holds sequence b in the first lens[b] places of row b. Its packed form [n, ...] holds the
// sequences end to end, and may have spare rows after them. `lens` is int32 or int64. Elements are of any type, and
// B, M and n are below 2^31.
#pragma once

#include "attnkit/context.h"

namespace attnkit {

struct UnpadOptions {
  Tensor cu_seqlens{};       ///< output: int32 [B + 1], where each sequence starts, and the total
  Tensor padding_offsets{};  ///< output: int32 [n]; packed row i came from place i + padding_offsets[i] of [B * M]
};

/// Packs a padded batch. Spare rows of `out` and of padding_offsets become 0.
CallInfo unpad(const Tensor& padded, const Tensor& lens, const Tensor& out, const UnpadOptions& options = {},
               const Context& context = {});

/// The inverse of unpad. The padding becomes 0.
CallInfo repad(const Tensor& packed, const Tensor& lens, const Tensor& out, const Context& context = {});

/// out [B, ...] gets each sequence's last row, or 0 for an empty sequence.
CallInfo last_tokens(const Tensor& packed, const Tensor& lens, const Tensor& out, const Context& context = {});

/// Transposes, pads and casts three tensors in one pass, as Ascend's laser attention takes them. Each input is
/// [B, S, N, D], all float16 or all bfloat16, with its own extents. Each output is float16 [B, N, S', D] for any
/// S' >= S, with zeros from S on. Rounding is to nearest even, and what float16 cannot hold becomes infinite.
CallInfo la_preprocess(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out_q, const Tensor& out_k,
                       const Tensor& out_v, const Context& context = {});

}  // namespace attnkit
