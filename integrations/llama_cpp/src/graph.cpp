#include "graph.h"

#include <algorithm>
#include <map>

#include "host.h"

namespace attnkit::plugin {

bool Graph::is_view(const ggml_tensor& node) {
  return node.op == GGML_OP_VIEW || node.op == GGML_OP_RESHAPE || node.op == GGML_OP_PERMUTE ||
         node.op == GGML_OP_TRANSPOSE;
}

int Graph::find_before(const ggml_tensor& node, int end) const {
  int index = end - 1;
  while (index >= 0 && nodes_[index] != &node) --index;
  return index;
}

int Graph::find_reader(const ggml_tensor& operand, int begin) const {
  for (int index = begin; index < size(); ++index) {
    if (std::ranges::count(nodes_[index]->src, &operand) != 0) return index;
  }
  return -1;
}

bool Graph::has_uses(const ggml_tensor& tensor, int uses) const {
  return (tensor.flags & GGML_TENSOR_FLAG_OUTPUT) == 0 && host::use_count(graph_, &tensor) == uses;
}

bool Graph::feeds_only(const ggml_tensor& source, const ggml_tensor& reader) const {
  std::map<const ggml_tensor*, int> uses;  // on the ways from `reader` to `source`
  for (const ggml_tensor* operand : reader.src) {
    if (!operand || (operand != &source && operand->view_src != &source)) continue;
    for (; ++uses[operand] == 1 && operand != &source; operand = operand->src[0]) {
      if (!is_view(*operand)) return false;
    }
  }
  return std::ranges::all_of(uses, [&](const auto& entry) { return has_uses(*entry.first, entry.second); });
}

bool Graph::is_overwritten(const ggml_tensor& tensor, int first, int last) const {
  const auto* begin = static_cast<const char*>(tensor.data);
  const char* end = begin + ggml_nbytes(&tensor);
  return std::ranges::any_of(nodes_.subspan(first, last + 1 - first), [&](const ggml_tensor* node) {
    const auto* written = static_cast<const char*>(node->data);
    return !is_view(*node) && written < end && begin < written + ggml_nbytes(node);
  });
}

}  // namespace attnkit::plugin
