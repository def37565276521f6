#pragma once

#include <span>

#include "attnkit/context.h"

namespace attnkit {

constexpr int kMaxMergeParts = 64;

/// Joins the results of attention over disjoint sets of keys into the result over all of them:
///
///   lse = ln(sum exp(lses[i]))          out = sum exp(lses[i] - lse) * outs[i]
///
/// A row whose LSE is infinite, of either sign, is empty, and its values are not read. If all are, out = 0 and
/// lse = -inf. Give a sink to exactly one of the parts.
///   outs, out  [T, H, D] or [B, Sq, H, D]: each float32, float16 or bfloat16; 1 to kMaxMergeParts parts
///   lses, lse  [T, H] or [B, Sq, H]: float32, in natural units; `lse` may be left out
/// `out` may be outs[0], and `lse` may be lses[0].
CallInfo merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses, const Tensor& out,
                         const Tensor& lse = {}, const Context& context = {});

}  // namespace attnkit
