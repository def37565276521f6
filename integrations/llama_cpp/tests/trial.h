// Graphs that are computed twice: by ggml's reference kernels, and with the plug-in.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <random>

#include "ggml-cpp.h"

namespace attnkit::plugin {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr float kHidden = -INFINITY;

// A mask's term, by sequence, token and key.
using Terms = std::function<float(int, int, int)>;

// Loads the plug-in, with its log on. Back ends and contexts that were made earlier stay as stock.
void load_plugin();
ggml_backend_ptr new_backend(int threads);

class Trial {
 public:
  Trial();
  operator ggml_context*() const { return context_.get(); }  // NOLINT(google-explicit-constructor)

  using Extents = std::array<int64_t, 4>;
  ggml_tensor* random(ggml_type type, Extents extents);
  // Values that survive ggml's rounding of queries to the keys' type, so that the comparison can be tight.
  ggml_tensor* exact(Extents extents);
  ggml_tensor* mask(int keys, int tokens, int sequences, const Terms& terms);
  static void set_mask(ggml_tensor& mask, const Terms& terms);
  // Of a cache [channels, heads, rows, sequences], sets the rows that no token sees to NaN.
  static void poison(ggml_tensor& cache, const ggml_tensor& mask);

  // Exchanges heads and rows, as llama.cpp does before attention.
  ggml_tensor* by_head(ggml_tensor* tensor) const { return ggml_permute(*this, tensor, 0, 2, 1, 3); }

  // Appends a node and what it needs to the graph.
  ggml_tensor* append(ggml_tensor* node);
  // Likewise, and has its result compared.
  ggml_tensor* check(ggml_tensor* node);
  ggml_cgraph* graph() const { return graph_; }

  // Compares every element, or for int32 every row as a set, and returns the plug-in's log.
  std::string compare(float tolerance = 2e-5F);
  // The same for a back end that lives on.
  void compare_on(ggml_backend_t backend, float tolerance = 2e-5F);

 private:
  ggml_tensor* filled(ggml_type type, Extents extents, const std::function<float(int64_t)>& value);

  ggml_context_ptr context_;
  ggml_cgraph* graph_;
  std::vector<ggml_tensor*> checked_;
  std::minstd_rand random_;
};

struct AttentionShape {
  int tokens = 5, keys = 512, sequences = 1;
  int heads = 6, kv_heads = 2, key_width = 64, value_width = 64;
  ggml_type key_type = GGML_TYPE_F16, value_type = GGML_TYPE_F16;
  bool latent = false, sinks = false;
  float max_bias = 0, softcap = 0;
};

// A node with llama.cpp's layouts, whose hidden rows hold NaN.
ggml_tensor* attention(Trial& trial, const AttentionShape& shape, ggml_tensor* mask);

// The tokens are the last of `length`.
inline Terms causal(int tokens, int length) {
  return [=](int, int token, int key) { return key <= length - tokens + token ? 0 : kHidden; };
}

}  // namespace attnkit::plugin
