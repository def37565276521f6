#include "attention.h"

#include <numeric>

#include "operands.h"

namespace attnkit::plugin {
namespace {

// Each sequence's cache is one page. A shared cache has pages of one row, and the node's lists are the page table.
class InPlace final : public Step {
 public:
  InPlace(const AttentionNode& node, MaskPlans::Plan* plan)
      : node_(node), plan_(plan), options_(node.options(slopes_)) {
    const int64_t sequences = node.sequences();
    numbers_.resize(2 * sequences, static_cast<int32_t>(node.keys()));
    std::iota(numbers_.begin() + sequences, numbers_.end(), 0);
    options_.mask_in_plan = plan != nullptr;
    plan_size_ = call({.stage = Stage::kDescribe, .threads = 1}).plan_size;
  }

  void run(const Resources& resources) override {
    if (node_.rows) drop_padding();
    if (plan_) options_.plan = plan_->contents;
    if (plan_ && !plan_->contents) {
      options_.plan = Tensor(plan_->memory.reserve<int32_t>(plan_size_), DType::kInt32, {plan_size_});
      Context planning = resources.context;
      planning.stage = Stage::kPlan;
      call(planning);
      plan_->contents = options_.plan;
    }
    call(resources.context);
  }

 private:
  // The mask hides it too, but attnkit would check that for every token.
  void drop_padding() {
    for (int64_t sequence = 0; sequence < node_.sequences(); ++sequence) {
      const auto* rows = row<const int32_t>(*node_.rows, sequence, 0, 0);
      for (int32_t& length = numbers_[sequence]; length > 0 && rows[length - 1] < 0;) --length;
    }
  }

  Cache pages(const ggml_tensor& tensor) const {
    return node_.rows ? cache(tensor, {1, 3, 2, 0}) : cache(tensor, {3, 1, 2, 0});
  }

  CallInfo call(const Context& context) const {
    const int64_t sequences = node_.sequences();
    const Tensor lengths(numbers_.data(), DType::kInt32, {sequences});
    const Tensor table =
        node_.rows ? view(*node_.rows, {1, 0}) : Tensor(&numbers_[sequences], DType::kInt32, {sequences, 1});
    const Tensor q = node_.queries(), out = node_.result();
    return node_.is_latent()
               ? mla_attention(q, pages(node_.k), table, lengths, out, options_, context)
               : paged_attention(q, pages(node_.k), pages(node_.v), table, lengths, out, options_, context);
  }

  AttentionNode node_;
  MaskPlans::Plan* plan_;
  int64_t plan_size_ = 0;
  std::vector<int32_t> numbers_;  // the sequences' lengths, then their pages
  std::vector<float> slopes_;
  AttentionOptions options_;
};

}  // namespace

Verdict judge_attention(const Graph& graph, int index, MaskPlans& plans) {
  const AttentionNode node(*graph[index]);
  if (const char* reason = node.unknown()) return {reason};

  if (!is_read_in_place(node.k.type) || !is_read_in_place(node.v.type)) {
    const auto is_known = [](ggml_type type) { return is_read_in_place(type) || is_widened(type); };
    if (!is_known(node.k.type) || !is_known(node.v.type)) return {"its cache has an unknown type"};
    // To widen a row takes two or three times as long as ggml's product of it with one query.
    if (node.tokens() * node.heads() < 3 * node.k.ne[2]) return {"ggml is faster on this type with so few queries"};
    return {"widened", attend_widened(node)};
  }
  if (const int join = find_needless_join(graph, index); join >= 0) {
    return {"in place, without joining its two caches", attend_to_halves(node), join};
  }
  // A plan saves nothing on one token, whose row of the mask attnkit would compare with it.
  const bool shares_mask = node.mask && node.tokens() > 1 && !graph.has_uses(*node.mask, 1);
  return {shares_mask ? "in place, with a plan of its mask" : "in place",
          std::make_unique<InPlace>(node, shares_mask ? &plans.find(node) : nullptr)};
}

}  // namespace attnkit::plugin
