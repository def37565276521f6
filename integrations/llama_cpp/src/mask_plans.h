#pragma once

#include <array>
#include <deque>

#include "attention_node.h"
#include "step.h"

namespace attnkit::plugin {

// Plans that hold what a mask shows, so that only the first layer to use a mask examines it. They last for one graph.
class MaskPlans {
 public:
  struct Plan {
    const ggml_tensor *mask = nullptr, *rows = nullptr;
    std::array<int64_t, 5> shape{};
    Tensor contents;  // left out until the first layer runs
    Buffer memory;
  };

  void clear() { used_ = 0; }

  Plan& find(const AttentionNode& node) {
    const std::array shape{node.q.ne[0], node.tokens(), node.heads(), node.k.ne[2], node.sequences()};
    for (size_t i = 0; i < used_; ++i) {
      Plan& plan = plans_[i];
      if (plan.mask == node.mask && plan.rows == node.rows && plan.shape == shape) return plan;
    }
    if (used_ == plans_.size()) plans_.emplace_back();
    Plan& plan = plans_[used_++];
    return plan = {node.mask, node.rows, shape, {}, std::move(plan.memory)};
  }

  // For a node that writes into another tensor.
  void forget(const ggml_tensor& changed) {
    const auto is_changed = [&](const ggml_tensor* tensor) {
      return tensor && (tensor == &changed || tensor->view_src == &changed);
    };
    for (size_t i = 0; i < used_; ++i) {
      if (is_changed(plans_[i].mask) || is_changed(plans_[i].rows)) plans_[i].mask = plans_[i].rows = nullptr;
    }
  }

 private:
  std::deque<Plan> plans_;
  size_t used_ = 0;
};

}  // namespace attnkit::plugin
