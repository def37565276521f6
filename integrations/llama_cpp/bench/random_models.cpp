#include "random_models.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <stdexcept>

#include "ggml-cpp.h"

namespace attnkit::plugin {
namespace {

constexpr int kLatent = 512, kRope = 64, kHead = 128, kExperts = 6;  // DeepSeek's

class Writer {
 public:
  explicit Writer(const ModelShape& shape) : shape_(shape) {
    gguf_set_val_str(file_.get(), "general.architecture", shape.architecture.c_str());
    gguf_set_val_str(file_.get(), "tokenizer.ggml.model", "none");
  }

  void set(const std::string& key, int value) { gguf_set_val_u32(file_.get(), full(key).c_str(), value); }
  void set(const std::string& key, float value) { gguf_set_val_f32(file_.get(), full(key).c_str(), value); }
  void set(const std::string& key, bool value) { gguf_set_val_bool(file_.get(), full(key).c_str(), value); }
  void set(const std::string& key, const std::vector<int>& values) {
    gguf_set_arr_data(file_.get(), full(key).c_str(), GGUF_TYPE_UINT32, values.data(), values.size());
  }

  void enter_layer(int layer) { prefix_ = "blk." + std::to_string(layer) + "."; }

  void norm(const std::string& name, int64_t size) {
    std::fill_n(static_cast<float*>(add(name + ".weight", GGML_TYPE_F32, {size})->data), size, 1.0F);
  }

  // Its outputs are about as large as its inputs.
  void matrix(const std::string& name, const std::vector<int64_t>& extents) {
    if (shape_.weights == GGML_TYPE_F32) return floats(name + ".weight", extents);
    const ggml_tensor* tensor = add(name + ".weight", GGML_TYPE_Q4_0, extents);
    const ggml_fp16_t scale = ggml_fp32_to_fp16(1 / std::sqrt(21.5F * static_cast<float>(extents[0])));
    auto* block = static_cast<char*>(tensor->data);
    for (const char* end = block + ggml_nbytes(tensor); block < end; block += ggml_type_size(GGML_TYPE_Q4_0)) {
      const uint64_t codes[] = {random_(), random_()};
      const ggml_fp16_t signed_scale = scale | (codes[0] * codes[1] >> 48 & 0x8000);
      memcpy(block, &signed_scale, sizeof scale);
      memcpy(block + sizeof scale, codes, sizeof codes);
    }
  }

  void floats(const std::string& name, const std::vector<int64_t>& extents) {
    const ggml_tensor* tensor = add(name, GGML_TYPE_F32, extents);
    const float reach = std::sqrt(3 / static_cast<float>(extents[0]));
    std::uniform_real_distribution<float> uniform(-reach, reach);
    std::generate_n(static_cast<float*>(tensor->data), ggml_nelements(tensor), [&] { return uniform(random_); });
  }

  void save(const std::string& path) const {
    if (!gguf_write_to_file(file_.get(), path.c_str(), false)) throw std::runtime_error("cannot write " + path);
  }

 private:
  std::string full(const std::string& key) const { return shape_.architecture + "." + key; }

  ggml_tensor* add(const std::string& name, ggml_type type, const std::vector<int64_t>& extents) {
    ggml_tensor* tensor = ggml_new_tensor(context_.get(), type, static_cast<int>(extents.size()), extents.data());
    tensor->data = memory_.emplace_back(ggml_nbytes(tensor)).data();
    gguf_add_tensor(file_.get(), ggml_set_name(tensor, (prefix_ + name).c_str()));
    return tensor;
  }

  const ModelShape& shape_;
  gguf_context_ptr file_{gguf_init_empty()};
  ggml_context_ptr context_{ggml_init({1024 * ggml_tensor_overhead(), nullptr, true})};
  std::deque<std::vector<char>> memory_;
  std::string prefix_;
  std::mt19937_64 random_;
};

void dense_feed_forward(Writer& w, const ModelShape& shape, const std::string& suffix = "") {
  w.matrix("ffn_gate" + suffix, {shape.hidden, shape.feed_forward});
  w.matrix("ffn_up" + suffix, {shape.hidden, shape.feed_forward});
  w.matrix("ffn_down" + suffix, {shape.feed_forward, shape.hidden});
}

void low_rank_queries(Writer& w, const ModelShape& shape, int width) {
  w.matrix("attn_q_a", {shape.hidden, shape.q_rank});
  w.norm("attn_q_a_norm", shape.q_rank);
  w.matrix("attn_q_b", {shape.q_rank, shape.heads * width});
}

void indexer_queries(Writer& w, const ModelShape& shape) {
  w.set("attention.indexer.head_count", shape.index_heads);
  w.set("attention.indexer.key_length", kHead);
  w.set("attention.indexer.top_k", shape.top_k);
  w.matrix("indexer.proj", {shape.hidden, shape.index_heads});
  w.matrix("indexer.attn_q_b", {shape.q_rank, shape.index_heads * kHead});
}

void llama_layer(Writer& w, const ModelShape& shape) {
  const int kv_width = shape.hidden / shape.heads * shape.kv_heads;
  w.matrix("attn_q", {shape.hidden, shape.hidden});
  w.matrix("attn_k", {shape.hidden, kv_width});
  w.matrix("attn_v", {shape.hidden, kv_width});
  w.matrix("attn_output", {shape.hidden, shape.hidden});
  dense_feed_forward(w, shape);
}

void deepseek_keys(Writer& w, const ModelShape& shape, int key_width) {
  w.set("attention.key_length", key_width);
  w.set("attention.value_length", kLatent);
  w.set("attention.q_lora_rank", shape.q_rank);
  w.set("rope.dimension_count", kRope);
  w.set("expert_feed_forward_length", shape.feed_forward);
  w.set("expert_shared_count", 1);
  w.set("expert_count", kExperts);
  w.set("expert_used_count", kExperts);
}

void mla_layer(Writer& w, const ModelShape& shape) {
  deepseek_keys(w, shape, kLatent + kRope);
  w.set("leading_dense_block_count", shape.layers);
  w.set("expert_gating_func", 1);
  w.set("attention.kv_lora_rank", kLatent);
  w.set("attention.key_length_mla", kHead + kRope);
  w.set("attention.value_length_mla", kHead);
  shape.q_rank > 0 ? low_rank_queries(w, shape, kHead + kRope)
                   : w.matrix("attn_q", {shape.hidden, shape.heads * (kHead + kRope)});
  w.matrix("attn_kv_a_mqa", {shape.hidden, kLatent + kRope});
  w.norm("attn_kv_a_norm", kLatent);
  w.matrix("attn_k_b", {kHead, kLatent, shape.heads});
  w.matrix("attn_v_b", {kLatent, kHead, shape.heads});
  w.matrix("attn_output", {shape.heads * kHead, shape.hidden});
  if (shape.top_k > 0) {
    indexer_queries(w, shape);
    w.matrix("indexer.attn_k", {shape.hidden, kHead});
    w.norm("indexer.k_norm", kHead);
    w.floats("indexer.k_norm.bias", {kHead});
  }
  dense_feed_forward(w, shape);
}

constexpr int kStreams = 4, kOutputGroups = 8;  // V4's

void hyper_connection(Writer& w, const ModelShape& shape, const std::string& name, int mixes, int scales) {
  w.floats(name + "_fn.weight", {kStreams * shape.hidden, mixes});
  w.floats(name + "_base.weight", {mixes});
  w.floats(name + "_scale.weight", {scales});
}

void compressor(Writer& w, const ModelShape& shape, const std::string& name, int width, int ratio) {
  const int projected = ratio == 4 ? 2 * width : width;
  w.matrix(name + "_compressor_kv", {shape.hidden, projected});
  w.matrix(name + "_compressor_gate", {shape.hidden, projected});
  w.floats(name + "_compressor_ape.weight", {projected, ratio});
  w.norm(name + "_compressor_norm", width);
}

void v4_layer(Writer& w, const ModelShape& shape, int ratio) {
  deepseek_keys(w, shape, kLatent);
  w.set("attention.sliding_window", 128);
  w.set("attention.output_group_count", kOutputGroups);
  w.set("attention.output_lora_rank", shape.q_rank);
  w.set("attention.compress_rope_freq_base", 160000.0F);
  w.set("attention.compress_ratios", shape.ratios);
  w.set("hyper_connection.count", kStreams);
  w.set("hyper_connection.sinkhorn_iterations", 20);
  w.set("hyper_connection.epsilon", 1e-6F);
  w.set("hash_layer_count", 0);
  w.set("expert_gating_func", 4);
  w.set("expert_weights_scale", 1.5F);
  w.set("expert_weights_norm", true);
  w.set("swiglu_clamp_exp", 10.0F);

  for (const char* name : {"hc_attn", "hc_ffn"}) hyper_connection(w, shape, name, (2 + kStreams) * kStreams, 3);
  low_rank_queries(w, shape, kLatent);
  w.floats("attn_sinks.weight", {shape.heads});
  w.matrix("attn_kv", {shape.hidden, kLatent});
  w.norm("attn_kv_a_norm", kLatent);
  w.matrix("attn_output_a", {shape.heads * kLatent / kOutputGroups, shape.q_rank * kOutputGroups});
  w.matrix("attn_output_b", {shape.q_rank * kOutputGroups, shape.hidden});
  if (ratio != 0) compressor(w, shape, "attn", kLatent, ratio);
  if (ratio == 4) {
    indexer_queries(w, shape);
    compressor(w, shape, "indexer", kHead, ratio);
  }
  w.floats("ffn_gate_inp.weight", {shape.hidden, kExperts});
  w.floats("exp_probs_b.bias", {kExperts});
  w.matrix("ffn_gate_exps", {shape.hidden, shape.feed_forward, kExperts});
  w.matrix("ffn_up_exps", {shape.hidden, shape.feed_forward, kExperts});
  w.matrix("ffn_down_exps", {shape.feed_forward, shape.hidden, kExperts});
  dense_feed_forward(w, shape, "_shexp");
}

}  // namespace

void write_model(const ModelShape& shape, const std::string& path) {
  Writer w(shape);
  w.set("vocab_size", kVocabulary);
  w.set("context_length", 1 << 20);
  w.set("block_count", shape.layers);
  w.set("embedding_length", shape.hidden);
  w.set("feed_forward_length", shape.feed_forward);
  w.set("attention.head_count", shape.heads);
  w.set("attention.head_count_kv", shape.kv_heads);
  w.set("attention.layer_norm_rms_epsilon", 1e-6F);
  w.matrix("token_embd", {shape.hidden, kVocabulary});
  w.norm("output_norm", shape.hidden);
  w.matrix("output", {shape.hidden, kVocabulary});
  const bool is_v4 = shape.architecture == "deepseek4";
  if (is_v4) hyper_connection(w, shape, "output_hc", kStreams, 1);

  for (int layer = 0; layer < shape.layers; ++layer) {
    w.enter_layer(layer);
    w.norm("attn_norm", shape.hidden);
    w.norm("ffn_norm", shape.hidden);
    if (is_v4) {
      v4_layer(w, shape, shape.ratios.at(layer));
    } else {
      shape.architecture == "llama" ? llama_layer(w, shape) : mla_layer(w, shape);
    }
  }
  w.save(path);
}

}  // namespace attnkit::plugin
