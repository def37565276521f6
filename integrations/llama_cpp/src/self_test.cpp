#include "self_test.h"

#include <cmath>
#include <random>
#include <utility>

#include "ggml-cpp.h"
#include "host.h"
#include "indexer.h"
#include "session.h"

namespace attnkit::plugin {
namespace {

constexpr int kChannels = 32, kHeads = 6, kKvHeads = 2, kTokens = 8, kKeys = 160;

// Eighths, which every type here holds exactly.
void fill(ggml_tensor& tensor, std::minstd_rand& random, bool hides) {
  for (int64_t i = 0; i < ggml_nelements(&tensor); ++i) {
    const float value = hides && random() % 4 == 0 ? -INFINITY : static_cast<float>(random() % 17) / 8 - 1;
    if (tensor.type == GGML_TYPE_F16) {
      static_cast<ggml_fp16_t*>(tensor.data)[i] = ggml_fp32_to_fp16(value);
    } else {
      static_cast<float*>(tensor.data)[i] = value;
    }
  }
}

// Takes the results, and leaves NaN in their place.
std::vector<float> results(ggml_backend_t backend, ggml_cgraph* graph) {
  std::vector<float> all;
  if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) return all;
  for (int index = 0; index < ggml_graph_n_nodes(graph); ++index) {
    const ggml_tensor* node = ggml_graph_node(graph, index);
    for (float& value : std::span(static_cast<float*>(node->data), ggml_nelements(node))) {
      all.push_back(std::exchange(value, NAN));
    }
  }
  return all;
}

}  // namespace

bool agrees_with_ggml() {
  const ggml_context_ptr owner(ggml_init({1 << 18, nullptr, false}));
  ggml_context* context = owner.get();
  std::minstd_rand random;
  const auto input = [&](ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, bool hides = false) {
    ggml_tensor* tensor = ggml_new_tensor_3d(context, type, ne0, ne1, ne2);
    fill(*tensor, random, hides);
    return tensor;
  };
  ggml_cgraph* graph = ggml_new_graph_custom(context, 16, false);
  ggml_tensor* mask = input(GGML_TYPE_F16, kKeys, kTokens, 1, true);
  ggml_tensor* attention = ggml_flash_attn_ext(context, input(GGML_TYPE_F32, kChannels, kTokens, kHeads),
                                               input(GGML_TYPE_F16, kChannels, kKeys, kKvHeads),
                                               input(GGML_TYPE_F32, kChannels, kKeys, kKvHeads), mask, 1.5F, 2, 4);
  ggml_flash_attn_ext_add_sinks(attention, input(GGML_TYPE_F32, kHeads, 1, 1));
  ggml_build_forward_expand(graph, attention);
  if (ggml_lightning_indexer) {
    ggml_build_forward_expand(graph, ggml_lightning_indexer(context, input(GGML_TYPE_F32, kChannels, kHeads, kTokens),
                                                            input(GGML_TYPE_F16, kChannels, 1, kKeys),
                                                            input(GGML_TYPE_F32, kHeads, kTokens, 1), mask));
  }

  // On one thread, so that no pool starts before the program has set its own affinities.
  const ggml_backend_ptr backend(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend.get()));
  void* set_threads = ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads");
  if (!set_threads) return false;
  reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(backend.get(), 1);

  const std::vector<float> theirs = results(backend.get(), graph);
  const Session& session = host::wrap(backend.get(), false);
  const std::vector<float> ours = results(backend.get(), graph);
  const auto close = [](float a, float b) { return a == b || std::abs(a - b) < 1e-4F; };
  return session.steps_run() == ggml_graph_n_nodes(graph) && std::ranges::equal(ours, theirs, close);
}

}  // namespace attnkit::plugin
