// GGUF files with random weights and no tokenizer, for the benchmark and the tests. The defaults are real models'
// layers.
#pragma once

#include <string>
#include <vector>

#include "ggml.h"

namespace attnkit::plugin {

constexpr int kVocabulary = 1024;

struct ModelShape {
  std::string architecture;
  int layers, hidden, heads, feed_forward;
  int kv_heads = 1;
  int q_rank = 0;
  int index_heads = 0, top_k = 0;
  std::vector<int> ratios{};  // of V4's layers
  ggml_type weights = GGML_TYPE_Q4_0;
};

inline const ModelShape kLlama2{"llama", 2, 4096, 32, 11008, 32};
inline const ModelShape kLlama3{"llama", 2, 4096, 32, 14336, 8};
inline const ModelShape kSmolLm2{"llama", 30, 576, 9, 1536, 3};
// These two have a dense layer as large as the experts that a token uses.
inline const ModelShape kDeepSeekV2Lite{"deepseek2", 2, 2048, 16, 8 * 1408};
inline const ModelShape kDeepSeekV32{"deepseek32", 1, 7168, 128, 9 * 2048, 1, 1536, 64, 2048};
// V4-Flash's indexed layer, with only as many experts as a token uses.
inline const ModelShape kDeepSeekV4{"deepseek4", 1, 4096, 64, 2048, 1, 1024, 64, 512, {4}};

void write_model(const ModelShape& shape, const std::string& path);

}  // namespace attnkit::plugin
