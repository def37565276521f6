#include "indexer.h"

#include <limits>

#include "attnkit/sparse_inputs.h"
#include "ggml-cpp.h"
#include "operands.h"

namespace attnkit::plugin {
namespace {

// B sequences of T tokens, each on S keys.
struct Operands {
  explicit Operands(const ggml_tensor& node)
      : q(view(*node.src[0], {3, 2, 1, 0})),
        weights(view(*node.src[2], {3, 1, 0})),
        scores(view(node, {3, 1, 0})),
        keys{.cache = cache(*node.src[1], {3, 2, 1, 0}), .mask = view(*node.src[3], {3, 1, 0})} {}

  Tensor q, weights, scores;
  KeyStream keys;
};

// For a node that only TOP_K reads. By the time of that node ggml may have reused the operands' memory, so the lists
// are made here, and wait where the scores would have.
class Select final : public Step {
 public:
  Select(const ggml_tensor& node, int64_t count) : operands_(node), lists_(slice(operands_.scores, 2, 0, count)) {
    lists_.dtype = DType::kInt32;
    call({.stage = Stage::kDescribe, .threads = 1});
  }

  void run(const Resources& resources) override { call(resources.context); }

 private:
  void call(const Context& context) const {
    index_topk(operands_.q, operands_.weights, operands_.keys, lists_, {}, context);
  }

  Operands operands_;
  Tensor lists_;
};

// Stands in for that TOP_K. ggml has no entry for "none": it completes a short list with other, hidden keys.
class DeliverLists final : public Step {
 public:
  explicit DeliverLists(const ggml_tensor& node) : node_(node) {}

  void run(const Resources& resources) override {
    parallel_for(resources.context, node_.ne[1] * node_.ne[3], [&](int64_t query) {
      const int64_t token = query % node_.ne[1], sequence = query / node_.ne[1];
      const auto* listed = row<const int32_t>(*node_.src[0], token, 0, sequence);
      const int32_t* listed_end = std::find(listed, listed + node_.ne[0], -1);
      auto* list = row<int32_t>(node_, token, 0, sequence);
      int32_t* next = std::copy(listed, listed_end, list);
      for (int32_t key = 0; next < list + node_.ne[0]; ++key) {
        if (listed < listed_end && *listed == key) {
          ++listed;
        } else {
          *next++ = key;
        }
      }
    });
  }

 private:
  const ggml_tensor& node_;
};

// For a node whose scores are wanted. They come from lists as long as the keys. attnkit gives each list to one thread,
// so the keys are cut into pieces that pose as requests.
class ScoreAll final : public Step {
 public:
  explicit ScoreAll(const ggml_tensor& node) : node_(node), operands_(node) {
    call({.keys = std::min(kPiece, node.ne[0])}, nullptr, {.stage = Stage::kDescribe, .threads = 1});
  }

  void run(const Resources& resources) override {
    const int64_t keys = node_.ne[0], tokens = node_.ne[1], pieces = keys / kPiece;
    auto* lists = resources.scratch.reserve<int32_t>(std::min(kTokens, tokens) * keys);
    for (int64_t sequence = 0; sequence < node_.ne[3]; ++sequence) {
      for (int64_t token = 0; token < tokens; token += kTokens) {
        const int64_t count = std::min(kTokens, tokens - token);
        score({sequence, token, count, 0, kPiece, pieces}, lists, resources.context);
        score({sequence, token, count, pieces * kPiece, keys % kPiece, 1}, lists, resources.context);
      }
    }
  }

 private:
  static constexpr int64_t kPiece = 1024, kTokens = 16;

  struct Part {
    int64_t sequence = 0, first_token = 0, tokens = 1, first_key = 0, keys = 0, pieces = 1;
  };

  void call(const Part& part, int32_t* lists, const Context& context) const {
    const auto as_pieces = [&](Tensor tensor, int key_axis) {
      tensor = slice(tensor, 0, part.sequence % tensor.shape[0], 1);
      if (key_axis != 1) tensor = slice(tensor, 1, part.first_token, part.tokens);
      if (key_axis != 0) tensor = slice(tensor, key_axis, part.first_key, part.keys);
      tensor.shape[0] = part.pieces;
      tensor.strides[0] = key_axis == 0 ? 0 : part.keys * tensor.strides[key_axis];
      return tensor;
    };
    KeyStream keys{.cache = operands_.keys.cache, .mask = as_pieces(operands_.keys.mask, 2)};
    keys.cache.data = as_pieces(keys.cache.data, 1);
    index_topk(as_pieces(operands_.q, 0), as_pieces(operands_.weights, 0), keys,
               Tensor(lists, DType::kInt32, {part.pieces, part.tokens, part.keys}),
               {.scores = as_pieces(operands_.scores, 2)}, context);
  }

  void score(const Part& part, int32_t* lists, const Context& context) const {
    if (part.keys == 0 || part.pieces == 0) return;
    call(part, lists, context);
    parallel_for(context, part.pieces * part.tokens, [&](int64_t index) {
      const int32_t* list = lists + index * part.keys;
      float* scores = row<float>(node_, part.first_token + index % part.tokens, 0, part.sequence) + part.first_key +
                      index / part.tokens * part.keys;
      // A list ascends and leaves out hidden keys, so from the end each score can move to its key's place.
      int64_t entry = std::partition_point(list, list + part.keys, [](int32_t key) { return key >= 0; }) - list - 1;
      for (int64_t key = part.keys - 1; key > entry; --key) {
        scores[key] = entry >= 0 && list[entry] == key ? scores[entry--] : -std::numeric_limits<float>::infinity();
      }
    });
  }

  const ggml_tensor& node_;
  Operands operands_;
};

}  // namespace

int indexer_operator() {
  static const int number = [] {
    if (!ggml_lightning_indexer) return -1;
    const ggml_context_ptr context(ggml_init({4 * ggml_tensor_overhead(), nullptr, true}));
    ggml_tensor* one = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 1);
    ggml_tensor* mask = ggml_new_tensor_1d(context.get(), GGML_TYPE_F16, 1);
    return static_cast<int>(ggml_lightning_indexer(context.get(), one, one, one, mask)->op);
  }();
  return number;
}

Verdict judge_indexer(const Graph& graph, int index) {
  const ggml_tensor& node = *graph[index];
  if (!has_at_most(node, 4, 0) || !node.src[3]) return {"it has an unknown operand or parameter"};
  const ggml_tensor &q = *node.src[0], &k = *node.src[1], &weights = *node.src[2], &mask = *node.src[3];
  if (!is_read_in_place(k.type)) return {"its cache has an unknown type"};
  if (!has_plain_rows(node, GGML_TYPE_F32) || !has_plain_rows(q, GGML_TYPE_F32) || !has_plain_rows(k) ||
      !has_plain_rows(weights, GGML_TYPE_F32) || !has_plain_rows(mask, GGML_TYPE_F16)) {
    return {"an operand has an unknown type or layout"};
  }
  if (node.ne[2] != 1 || weights.ne[2] != 1 || mask.ne[2] != 1 || k.ne[3] != q.ne[3])
    return {"it has an unknown shape"};
  if (mask.ne[3] != 1 && mask.ne[3] != q.ne[3]) return {"its sequences take masks in turn"};

  const int reader = graph.has_uses(node, 1) ? graph.find_reader(node, index + 1) : -1;
  const ggml_tensor* top = reader >= 0 ? graph[reader] : nullptr;
  if (top && top->op == GGML_OP_TOP_K && Graph::is_computed(*top) && has_at_most(*top, 1, 0) &&
      has_plain_rows(*top, GGML_TYPE_I32)) {
    return {"fused with its top-k", std::make_unique<Select>(node, top->ne[0]), reader,
            std::make_unique<DeliverLists>(*top)};
  }
  return {"with all its scores", std::make_unique<ScoreAll>(node)};
}

}  // namespace attnkit::plugin
