// Lowering of a batch's token axes and of a key stream, for every operator that walks a request's keys.
#pragma once

#include "attnkit/sparse_mla.h"
#include "core/selection.h"
#include "ops/call.h"

namespace attnkit {

// The leading axes of per-token tensors: [T] or [B, Sq].
class TokenAxes {
 public:
  // `shape` holds those axes of the queries.
  TokenAxes(Call& call, const Shape& shape, const Tensor& cu_seqlens_q, const Tensor& q_lens);

  const Tokens& tokens() const { return tokens_; }
  const Shape& shape() const { return shape_; }

  // A per-token tensor as [request, token, ...]. With skip_head, its one further axis becomes the view's last.
  View view(const Argument& tensor, bool skip_head = false) const;

 private:
  Shape shape_;
  Tokens tokens_;
};

// Checks that q is [T, H, D] or [B, Sq, H, D], and lowers its token axes.
TokenAxes lower_token_axes(Call& call, const Argument& q, const Tensor& cu_seqlens_q, const Tensor& q_lens);

struct StreamNames {
  Name fields;  // the struct that holds the stream's arguments; empty if they are the operator's own
  Name cache;
};

// The number of KV heads that have a page table of their own, or 0.
int per_head_tables(const Call& call, const StreamNames& names, const Tensor& page_table);

Stream lower_stream(Call& call, const StreamNames& names, const KeyStream& stream, const TokenAxes& axes);

// These check the values in memory, and need call.checks_values(). They return what they read, on the host.
Tokens check_token_values(Call& call, Tokens tokens);
Stream check_stream_values(Call& call, const StreamNames& names, Stream stream, const Tokens& host_tokens,
                           int kv_heads);

}  // namespace attnkit
