#pragma once

#include <vector>

#include "attnkit/attention.h"
#include "ggml.h"

namespace attnkit::plugin {

// A FLASH_ATTN_EXT node: B sequences of T tokens with H heads, each on S keys with G heads.
struct AttentionNode {
  explicit AttentionNode(const ggml_tensor& node);

  // Why attnkit cannot be trusted with it, or null. The caches' types are left to the steps.
  const char* unknown() const;

  int64_t sequences() const { return q.ne[3]; }
  int64_t tokens() const { return q.ne[1]; }
  int64_t heads() const { return q.ne[2]; }
  int64_t keys() const { return rows ? rows->ne[0] : k.ne[1]; }
  // Whether the values are the keys' first channels, as in MLA.
  bool is_latent() const;

  Tensor queries() const;  // [B, T, H, Dk]
  Tensor result() const;   // [B, T, H, Dv]
  // All but the selection of keys and the plan. `slopes` is filled for ALiBi, and must outlive the options.
  AttentionOptions options(std::vector<float>& slopes) const;

  const ggml_tensor &out, &q, &k, &v;
  const ggml_tensor *mask, *sinks;
  const ggml_tensor* rows;  // for each sequence, the rows of a shared cache that its mask's columns stand for
  float scale, max_bias, softcap;
};

}  // namespace attnkit::plugin
