#include "attention.h"
#include "attnkit/sparse_mla.h"
#include "operands.h"

namespace attnkit::plugin {
namespace {

constexpr int kRowAxis = 2;  // of llama.cpp's caches, which are [channels, heads, rows, sequences]

class Halves final : public Step {
 public:
  explicit Halves(const AttentionNode& node) : node_(node) { call({.stage = Stage::kDescribe, .threads = 1}); }

  void run(const Resources& resources) override { call(resources.context); }

 private:
  KeyStream stream(const ggml_tensor& half, int64_t first_column) const {
    KeyStream keys{.cache = cache(half, {3, kRowAxis, 1, 0})};
    if (node_.mask) {
      keys.mask = slice(slice(view(*node_.mask, {3, 1, 0}), 1, 0, node_.tokens()), 2, first_column, half.ne[kRowAxis]);
    }
    return keys;
  }

  void call(const Context& context) const {
    const ggml_tensor &window = *node_.k.view_src->src[0], &compressed = *node_.k.view_src->src[1];
    sparse_mla_attention(node_.queries(), stream(window, 0), stream(compressed, window.ne[kRowAxis]), node_.result(),
                         {.scale = node_.scale, .sinks = node_.sinks ? view(*node_.sinks, {0}) : Tensor()}, context);
  }

  AttentionNode node_;
};

bool is_all_of(const ggml_tensor& k, const ggml_tensor& join) {
  return k.data == join.data && k.type == join.type && k.ne[0] == join.ne[0] && join.ne[1] == 1 &&
         k.ne[1] == join.ne[kRowAxis] && k.nb[1] == join.nb[kRowAxis] && k.ne[3] == join.ne[3] &&
         (k.ne[3] == 1 || k.nb[3] == join.nb[3]);
}

}  // namespace

int find_needless_join(const Graph& graph, int index) {
  const AttentionNode node(*graph[index]);
  const ggml_tensor* join = node.k.view_src;
  if (!join || join->op != GGML_OP_CONCAT || !has_at_most(*join, 2, 1) || join->op_params[0] != kRowAxis) return -1;
  if (!node.is_latent() || node.v.view_src != join || !is_all_of(node.k, *join)) return -1;
  // sparse_mla_attention has no more options than V4 needs.
  if (node.rows || node.softcap != 0 || node.max_bias > 0 || (node.mask && node.mask->ne[2] != 1)) return -1;
  for (const ggml_tensor* other : {&node.q, node.mask, node.sinks}) {
    if (other && (other == join || other->view_src == join)) return -1;
  }

  const int place = graph.find_before(*join, index);
  if (place < 0 || !graph.feeds_only(*join, node.out)) return -1;
  for (const ggml_tensor* half : {join->src[0], join->src[1]}) {
    if (!has_plain_rows(*half, join->type) || graph.is_overwritten(*half, place + 1, index)) return -1;
  }
  return place;
}

std::unique_ptr<Step> attend_to_halves(const AttentionNode& node) { return std::make_unique<Halves>(node); }

}  // namespace attnkit::plugin
