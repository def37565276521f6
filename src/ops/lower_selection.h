// Lowering of a batch's token axes and of a key stream, for every operator that walks a request's keys.
#pragma once

#include "attnkit/sparse_mla.h"
#include "core/selection.h"
#include "ops/call.h"

namespace attnkit {

// The leading axes of per-token tensors: [T] or [B, Sq].
class TokenAxes {
 public:
  // They are the first `count` axes of `rows`.
  TokenAxes(const Argument& rows, int count, const Argument& offsets, const Argument& lens);

  const Tokens& tokens() const { return tokens_; }
  const Argument& rows() const { return rows_; }
  const Shape& shape() const { return shape_; }

  // A per-token tensor as [request, token, ...]. With skip_head, its one further axis becomes the view's last.
  View view(const Argument& tensor, bool skip_head = false) const;

 private:
  friend Tokens check_token_values(Call& call, const TokenAxes& axes);

  Argument rows_, offsets_, lens_;
  Shape shape_;
  Tokens tokens_;
};

// Checks that q is [T, H, D] or [B, Sq, H, D], and lowers its token axes.
TokenAxes lower_token_axes(const Argument& q, const Argument& cu_seqlens_q, const Argument& q_lens);

// The number of KV heads that have a page table of their own, or 0.
int per_head_tables(const Call& call, const Tensor& page_table);

Mask lower_mask(const Argument& given, const TokenAxes& axes, int heads = 1, MaskRows by = {}, bool cycles = false);

// Operators other than the sparse ones hold the cache apart from the rest of the stream.
Stream lower_stream(const Call& call, const Cache& cache, const KeyStream& given, const TokenAxes& axes);

// These check the values in memory, and need call.checks_values(). They return what they read, on the host.
Tokens check_token_values(Call& call, const TokenAxes& axes);
Stream check_stream_values(Call& call, const KeyStream& given, const Argument& mask, Stream stream,
                           const Tokens& host_tokens, int kv_heads);

}  // namespace attnkit
