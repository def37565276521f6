#include "attention_node.h"

#include <cmath>

#include "operands.h"

namespace attnkit::plugin {

// Parameter 3 asks for a least precision, which float32 meets, and 4 is a hint that the mask shows few keys.
AttentionNode::AttentionNode(const ggml_tensor& node)
    : out(node),
      q(*node.src[0]),
      k(*node.src[1]),
      v(*node.src[2]),
      mask(node.src[3]),
      sinks(node.src[4]),
      rows(node.src[5]),
      scale(float_parameter(node, 0)),
      max_bias(float_parameter(node, 1)),
      softcap(float_parameter(node, 2)) {}

const char* AttentionNode::unknown() const {
  if (!has_at_most(out, 6, 5)) return "it has an unknown operand or parameter";
  if (!has_plain_rows(q, GGML_TYPE_F32) || !has_plain_rows(out, GGML_TYPE_F32) || !has_plain_rows(k) ||
      !has_plain_rows(v) || (mask && !has_plain_rows(*mask, GGML_TYPE_F16)) ||
      (sinks && !has_plain_rows(*sinks, GGML_TYPE_F32)) || (rows && !has_plain_rows(*rows, GGML_TYPE_I32))) {
    return "an operand has an unknown type or layout";
  }
  if (k.ne[1] != v.ne[1] || k.ne[2] != v.ne[2] || k.ne[3] != v.ne[3]) return "its keys and values differ in shape";
  if (k.ne[3] != (rows ? 1 : sequences()) || (rows && rows->ne[1] != sequences())) return "its sequences share keys";
  if (mask && (mask->ne[0] != keys() || mask->ne[1] < tokens())) return "its mask has an unknown shape";
  if (mask && mask->ne[3] != 1 && mask->ne[3] != sequences()) return "its sequences take masks in turn";
  return nullptr;
}

bool AttentionNode::is_latent() const {
  return k.data == v.data && k.type == v.type && k.ne[2] == 1 && v.ne[0] <= k.ne[0] && k.nb[1] == v.nb[1] &&
         (k.nb[3] == v.nb[3] || k.ne[3] == 1);
}

Tensor AttentionNode::queries() const { return view(q, {3, 1, 2, 0}); }
Tensor AttentionNode::result() const { return view(out, {3, 2, 1, 0}); }

AttentionOptions AttentionNode::options(std::vector<float>& slopes) const {
  AttentionOptions options{.scale = scale, .softcap = softcap, .cycle_mask_heads = true};
  // As ggml does beside such keys, so that the products can be taken in integers.
  options.quantise_q = k.type == GGML_TYPE_Q8_0 || k.type == GGML_TYPE_Q4_0;
  if (sinks) options.sinks = view(*sinks, {0});
  if (mask) options.mask = slice(view(*mask, {3, 1, 2, 0}), 1, 0, tokens());
  if (mask && max_bias > 0) {
    // ggml's mask holds the distances. Heads beyond a power of two take the slopes between the others'.
    const auto whole = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads())));
    slopes.resize(heads());
    for (int64_t head = 0; head < heads(); ++head) {
      const int64_t half_steps = head < whole ? 2 * (head + 1) : 2 * (head - whole) + 1;
      slopes[head] = std::exp2(-max_bias * static_cast<float>(half_steps) / static_cast<float>(2 * whole));
    }
    options.mask_scale = Tensor(slopes.data(), DType::kFloat32, {heads()});
  }
  return options;
}

}  // namespace attnkit::plugin
