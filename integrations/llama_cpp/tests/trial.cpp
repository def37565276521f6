#include "trial.h"

#include <cstring>

#include "ggml-cpu.h"

namespace attnkit::plugin {
namespace {

// ggml_backend_cpu_init does not go through the device, so the plug-in never sees this one.
ggml_backend_t reference() {
  static const ggml_backend_ptr backend(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(backend.get(), 1);
  ggml_backend_cpu_set_use_ref(backend.get(), true);
  return backend.get();
}

std::vector<float> values_of(const ggml_tensor& tensor) {
  std::vector<float> values(ggml_nelements(&tensor));
  for (size_t i = 0; i < values.size(); ++i) values[i] = ggml_get_f32_1d(&tensor, static_cast<int>(i));
  for (auto row = values.begin(); tensor.type == GGML_TYPE_I32 && row < values.end(); row += tensor.ne[0]) {
    std::sort(row, row + tensor.ne[0]);
  }
  return values;
}

}  // namespace

void load_plugin() {
  setenv("ATTNKIT_LLAMA_LOG", "1", 1);
  static const bool loaded = ggml_backend_load(ATTNKIT_PLUGIN) != nullptr;
  ASSERT_TRUE(loaded);
}

ggml_backend_ptr new_backend(int threads) {
  load_plugin();
  ggml_backend_ptr backend(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  ggml_backend_cpu_set_n_threads(backend.get(), threads);
  return backend;
}

Trial::Trial() : context_(ggml_init({size_t{1} << 28, nullptr, false})), graph_(ggml_new_graph(*this)) {}

ggml_tensor* Trial::filled(ggml_type type, Extents extents, const std::function<float(int64_t)>& value) {
  ggml_tensor* tensor = ggml_new_tensor(*this, type, 4, extents.data());
  std::vector<float> values(ggml_nelements(tensor));
  for (size_t i = 0; i < values.size(); ++i) values[i] = value(static_cast<int64_t>(i));
  ggml_quantize_chunk(type, values.data(), tensor->data, 0, ggml_nrows(tensor), extents[0], nullptr);
  return tensor;
}

ggml_tensor* Trial::random(ggml_type type, Extents extents) {
  return filled(type, extents, [&](int64_t) { return std::uniform_real_distribution<float>(-1, 1)(random_); });
}

ggml_tensor* Trial::exact(Extents extents) {
  return filled(GGML_TYPE_F32, extents,
                [&](int64_t i) { return (i % 32 == 0 ? 127 : static_cast<float>(random_() % 255) - 127) / 128; });
}

ggml_tensor* Trial::mask(int keys, int tokens, int sequences, const Terms& terms) {
  ggml_tensor* mask = ggml_new_tensor_4d(*this, GGML_TYPE_F16, keys, tokens, 1, sequences);
  set_mask(*mask, terms);
  return mask;
}

void Trial::set_mask(ggml_tensor& mask, const Terms& terms) {
  auto* term = static_cast<ggml_fp16_t*>(mask.data);
  for (int row = 0; row < ggml_nrows(&mask); ++row) {
    const auto tokens = static_cast<int>(mask.ne[1]);
    for (int key = 0; key < mask.ne[0]; ++key) *term++ = ggml_fp32_to_fp16(terms(row / tokens, row % tokens, key));
  }
}

void Trial::poison(ggml_tensor& cache, const ggml_tensor& mask) {
  for (int sequence = 0; sequence < cache.ne[3]; ++sequence) {
    for (int key = 0; key < cache.ne[2]; ++key) {
      bool seen = false;
      for (int row = 0; !seen && row < mask.ne[1] * mask.ne[2]; ++row) {
        seen = ggml_get_f32_nd(&mask, key, row, 0, static_cast<int>(sequence % mask.ne[3])) != kHidden;
      }
      if (!seen) memset(static_cast<char*>(cache.data) + sequence * cache.nb[3] + key * cache.nb[2], 0xff, cache.nb[2]);
    }
  }
}

ggml_tensor* Trial::append(ggml_tensor* node) {
  ggml_build_forward_expand(graph_, node);
  return node;
}

ggml_tensor* Trial::check(ggml_tensor* node) {
  ggml_set_output(node);
  return checked_.emplace_back(append(node));
}

void Trial::compare_on(ggml_backend_t backend, float tolerance) {
  for (int index = 0; index < ggml_graph_n_nodes(graph_); ++index) {
    const ggml_tensor* node = ggml_graph_node(graph_, index);
    if (!node->view_src) memset(node->data, 0xff, ggml_nbytes(node));
  }
  auto* memory = static_cast<char*>(ggml_get_mem_buffer(*this));
  const std::string before(memory, ggml_used_mem(*this));
  ASSERT_EQ(ggml_backend_graph_compute(reference(), graph_), GGML_STATUS_SUCCESS);
  std::vector<std::vector<float>> expected;
  std::ranges::transform(checked_, std::back_inserter(expected), [](auto* node) { return values_of(*node); });

  before.copy(memory, before.size());
  ASSERT_EQ(ggml_backend_graph_compute(backend, graph_), GGML_STATUS_SUCCESS);
  ASSERT_FALSE(checked_.empty());
  for (size_t node = 0; node < checked_.size(); ++node) {
    const std::vector<float> actual = values_of(*checked_[node]);
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] != expected[node][i]) {
        ASSERT_NEAR(actual[i], expected[node][i], tolerance) << "element " << i << " of result " << node;
      }
    }
  }
}

std::string Trial::compare(float tolerance) {
  testing::internal::CaptureStderr();
  compare_on(new_backend(2).get(), tolerance);
  return testing::internal::GetCapturedStderr();
}

ggml_tensor* attention(Trial& trial, const AttentionShape& shape, ggml_tensor* mask) {
  const auto cache = [&](ggml_type type, int width) {
    ggml_tensor* rows = trial.random(type, {width, shape.kv_heads, shape.keys, shape.sequences});
    if (mask && mask->op == GGML_OP_NONE) Trial::poison(*rows, *mask);
    return rows;
  };
  ggml_tensor* q = trial.exact({shape.key_width, shape.heads, shape.tokens, shape.sequences});
  ggml_tensor* k = cache(shape.key_type, shape.key_width);
  ggml_tensor* v = shape.latent ? ggml_view_4d(trial, k, shape.value_width, k->ne[1], k->ne[2], k->ne[3], k->nb[1],
                                               k->nb[2], k->nb[3], 0)
                                : cache(shape.value_type, shape.value_width);
  ggml_tensor* node = ggml_flash_attn_ext(trial, trial.by_head(q), trial.by_head(k), trial.by_head(v), mask, 0.3F,
                                          shape.max_bias, shape.softcap);
  if (shape.sinks) {
    ggml_flash_attn_ext_add_sinks(node, ggml_scale(trial, trial.random(GGML_TYPE_F32, {shape.heads, 1, 1, 1}), 8));
  }
  return node;
}

}  // namespace attnkit::plugin
