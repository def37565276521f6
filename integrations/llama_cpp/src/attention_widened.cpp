// ggml decodes a span of keys to float32, attnkit attends to it, and the spans' results are merged. A span stays in the
// processor's caches, and the memory that this takes does not depend on the context's length.
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "attention.h"
#include "attnkit/merge.h"
#include "operands.h"

namespace attnkit::plugin {
namespace {

constexpr int64_t kSpanChannels = 1 << 20;
constexpr int64_t kShortestSpan = 256;
constexpr ggml_fp16_t kHidden = 0xfc00;  // -inf

class Widened final : public Step {
 public:
  explicit Widened(const AttentionNode& node)
      : node_(node),
        options_(node.options(slopes_)),
        key_channels_(channels_to_widen(node.k)),
        value_channels_(node.is_latent() ? 0 : channels_to_widen(node.v)),
        span_(std::min(node.keys(), std::max(kSpanChannels / (key_channels_ + value_channels_), kShortestSpan))) {
    attend(0, 0, span_, slice(node.result(), 0, 0, 1), {}, {.stage = Stage::kDescribe, .threads = 1});
  }

  void run(const Resources& resources) override {
    const int64_t tokens = node_.tokens(), heads = node_.heads(), width = node_.v.ne[0];
    const int64_t widened = span_ * (key_channels_ + value_channels_);
    keys_ = resources.scratch.reserve<float>(widened + tokens * heads * (width + 2));
    values_ = keys_ + span_ * key_channels_;
    float* rest = keys_ + widened;
    const Tensor part(rest, DType::kFloat32, {1, tokens, heads, width});
    const Tensor both_lses(rest + part.elements(), DType::kFloat32, {2, tokens, heads});
    const std::array lses{slice(both_lses, 0, 0, 1), slice(both_lses, 0, 1, 1)};

    for (int64_t sequence = 0; sequence < node_.sequences(); ++sequence) {
      const std::array outs{slice(node_.result(), 0, sequence, 1), part};
      for (int64_t first = 0; first < node_.keys(); first += span_) {
        const int64_t count = std::min(span_, node_.keys() - first);
        parallel_for(resources.context, count, [&](int64_t i) { widen(sequence, first + i, i); });
        if (strayed_) throw std::out_of_range("a mask shows a listed row that is not in the cache");
        const int side = first > 0;
        attend(sequence, first, count, outs[side], lses[side], resources.context);
        if (first > 0) merge_attention(outs, lses, outs[0], lses[0], resources.context);
      }
    }
  }

 private:
  // Listed rows are gathered on the way, so then both caches are copied.
  int64_t channels_to_widen(const ggml_tensor& tensor) const {
    return node_.rows || !is_read_in_place(tensor.type) ? tensor.ne[0] * tensor.ne[2] : 0;
  }

  bool is_seen(int64_t sequence, int64_t key) const {
    const ggml_tensor* mask = node_.mask;
    for (int64_t token = node_.tokens() - 1; mask && token >= 0; --token) {
      for (int64_t head = 0; head < mask->ne[2]; ++head) {
        if (row<const ggml_fp16_t>(*mask, token, head, sequence % mask->ne[3])[key] != kHidden) return true;
      }
    }
    return !mask;
  }

  // attnkit never reads a hidden row, so its place may keep anything.
  void widen(int64_t sequence, int64_t key, int64_t place) {
    if (!is_seen(sequence, key)) return;
    const int64_t source = node_.rows ? row<const int32_t>(*node_.rows, sequence, 0, 0)[key] : key;
    if (source < 0 || source >= node_.k.ne[1]) return strayed_.store(true);
    const auto decode = [&](const ggml_tensor& tensor, float* to) {
      const ggml_to_float_t to_float = ggml_get_type_traits(tensor.type)->to_float;
      for (int64_t head = 0; head < tensor.ne[2]; ++head, to += tensor.ne[0]) {
        const void* from = row<const void>(tensor, source, head, sequence % tensor.ne[3]);
        tensor.type == GGML_TYPE_F32 ? void(memcpy(to, from, tensor.ne[0] * sizeof(float)))
                                     : to_float(from, to, tensor.ne[0]);
      }
    };
    if (key_channels_ > 0) decode(node_.k, keys_ + place * key_channels_);
    if (value_channels_ > 0) decode(node_.v, values_ + place * value_channels_);
  }

  void attend(int64_t sequence, int64_t first, int64_t count, const Tensor& out, const Tensor& lse,
              const Context& context) const {
    const auto page = [&](const ggml_tensor& tensor, const float* widened) -> Cache {
      if (channels_to_widen(tensor) > 0)
        return Tensor(widened, DType::kFloat32, {1, count, tensor.ne[2], tensor.ne[0]});
      Cache whole = cache(tensor, {3, 1, 2, 0});
      whole.data = slice(slice(whole.data, 0, sequence, 1), 1, first, count);
      return whole;
    };
    AttentionOptions options = options_;
    if (node_.mask) options.mask = slice(slice(options.mask, 0, sequence % node_.mask->ne[3], 1), 3, first, count);
    if (first > 0) options.sinks = {};
    options.lse = lse;
    const int64_t only_page = 0;
    const Tensor q = slice(node_.queries(), 0, sequence, 1);
    const Tensor table(&only_page, DType::kInt64, {1, 1}), length(&count, DType::kInt64, {1});
    const Cache keys = page(node_.k, keys_);
    node_.is_latent() ? mla_attention(q, keys, table, length, out, options, context)
                      : paged_attention(q, keys, page(node_.v, values_), table, length, out, options, context);
  }

  AttentionNode node_;
  std::vector<float> slopes_;
  AttentionOptions options_;
  int64_t key_channels_, value_channels_;  // to widen for each key
  int64_t span_;
  float *keys_ = nullptr, *values_ = nullptr;
  std::atomic<bool> strayed_ = false;
};

}  // namespace

bool is_widened(ggml_type type) {
  return type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_0 || type == GGML_TYPE_Q5_1 || type == GGML_TYPE_IQ4_NL;
}

std::unique_ptr<Step> attend_widened(const AttentionNode& node) { return std::make_unique<Widened>(node); }

}  // namespace attnkit::plugin
