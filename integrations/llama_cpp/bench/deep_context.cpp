#include "deep_context.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "random_models.h"

namespace attnkit::plugin {
namespace {

void fill(ggml_tensor& cache, std::minstd_rand& random) {
  std::vector<float> pool(1 << 20);
  std::normal_distribution<float> normal;
  std::ranges::generate(pool, [&] { return normal(random); });
  const int64_t width = cache.ne[0];
  std::vector<char> row(ggml_row_size(cache.type, width));
  for (int64_t index = 0; index < ggml_nrows(&cache); ++index) {
    ggml_quantize_chunk(cache.type, &pool.at(random() % (pool.size() - width)), row.data(), 0, 1, width, nullptr);
    ggml_backend_tensor_set(&cache, row.data(), index * row.size(), row.size());
  }
}

}  // namespace

DeepContext::DeepContext(llama_model& model, llama_context_params parameters, int depth) {
  if (depth > 0) {
    parameters.cb_eval = observe;
    parameters.cb_eval_user_data = this;
  }
  context_.reset(llama_init_from_model(&model, parameters));
  if (!context_) throw std::runtime_error("llama.cpp made no context");
  batch_.reset(llama_batch_ext_init(context_.get()));
  if (depth == 0) return;

  add(1, true);
  if (caches_.empty()) throw std::runtime_error("the model's caches were not found");
  phase_ = Phase::kSkipping;
  while (position_ < depth) add(std::min<int>(depth - position_, static_cast<int>(parameters.n_batch)), false);
  for (ggml_tensor* cache : caches_) fill(*cache, random_);
  phase_ = Phase::kComputing;
}

// llama.cpp asks of each node whether to stop there, and having stopped, whether to go on.
bool DeepContext::observe(ggml_tensor* node, bool asking, void* self) {
  auto& own = *static_cast<DeepContext*>(self);
  if (own.phase_ == Phase::kFindingCaches && node->op == GGML_OP_SET_ROWS &&
      ggml_backend_buffer_get_usage(node->view_src->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
    own.caches_.insert(node->view_src);
  }
  return own.phase_ == Phase::kSkipping && asking;
}

void DeepContext::add(int tokens, bool logits) {
  llama_batch_ext_clear(batch_.get());
  for (int i = 0; i < tokens; ++i, ++position_) {
    const int index = llama_batch_ext_add_token(batch_.get(), 0, static_cast<llama_token>(random_() % kVocabulary));
    llama_batch_ext_set_pos(batch_.get(), index, &position_);
    llama_batch_ext_set_output_logits(batch_.get(), index, logits);
  }
  if (llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, batch_.get()) != 0) {
    throw std::runtime_error("llama.cpp failed on a batch");
  }
  llama_synchronize(context_.get());
}

void DeepContext::clear() {
  llama_memory_clear(llama_get_memory(context_.get()), false);
  position_ = 0;
}

}  // namespace attnkit::plugin
