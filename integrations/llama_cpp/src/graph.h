#pragma once

#include <span>

#include "ggml.h"

namespace attnkit::plugin {

// The nodes that a CPU back end is asked to compute, in order. They may be a part of a model's graph, whose other
// parts run on a GPU or after a callback.
class Graph {
 public:
  explicit Graph(ggml_cgraph* graph) : graph_(graph), nodes_(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph)) {}

  int size() const { return static_cast<int>(nodes_.size()); }
  ggml_tensor*& operator[](int index) const { return nodes_[index]; }

  // Whether ggml computes a node. One that it leaves out may have garbage for operands.
  static bool is_computed(const ggml_tensor& node) { return (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0; }
  static bool is_view(const ggml_tensor& node);

  // The index of a node that comes before `end`, or -1.
  int find_before(const ggml_tensor& node, int end) const;
  // The index of the first node from `begin` on that has this operand, or -1.
  int find_reader(const ggml_tensor& operand, int begin) const;

  // Whether a tensor is an operand exactly so many times, in any part of the graph, and the caller does not read it.
  bool has_uses(const ggml_tensor& tensor, int uses) const;
  // Whether nothing but `reader` reads `source`, directly or through views.
  bool feeds_only(const ggml_tensor& source, const ggml_tensor& reader) const;
  // Whether one of the nodes from `first` to `last` writes to a tensor's memory, which ggml may have handed on.
  bool is_overwritten(const ggml_tensor& tensor, int first, int last) const;

 private:
  const ggml_cgraph* graph_;
  std::span<ggml_tensor*> nodes_;
};

}  // namespace attnkit::plugin
