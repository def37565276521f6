#pragma once

#include <random>
#include <set>

#include "llama-cpp.h"

namespace attnkit::plugin {

// A llama.cpp context that is thousands of tokens deep within seconds. llama.cpp is given those tokens as usual, but
// its evaluation callback ends each graph at the first node, and the caches are then filled with random rows.
class DeepContext {
 public:
  DeepContext(llama_model& model, llama_context_params parameters, int depth);
  DeepContext(const DeepContext&) = delete;

  // Computes so many more tokens in one batch, with logits for each, so that the last layer does all its work too.
  void add(int tokens) { add(tokens, true); }
  void clear();

 private:
  void add(int tokens, bool logits);
  static bool observe(ggml_tensor* node, bool asking, void* self);

  enum class Phase : uint8_t { kFindingCaches, kSkipping, kComputing };

  llama_context_ptr context_;
  llama_batch_ext_ptr batch_;
  Phase phase_ = Phase::kFindingCaches;
  std::set<ggml_tensor*> caches_;
  llama_pos position_ = 0;
  std::minstd_rand random_;
};

}  // namespace attnkit::plugin
