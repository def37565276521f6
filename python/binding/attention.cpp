#include "arguments.h"

namespace attnkit::python {
namespace {

AttentionOptions attention_options(Arguments& a) {
  return {.cu_seqlens_q = a.tensor("cu_seqlens_q"),
          .q_lens = a.tensor("q_lens"),
          .q_positions = a.tensor("q_positions"),
          .kv_starts = a.tensor("kv_starts"),
          .q_rope = a.tensor("q_rope"),
          .scale = a.real("scale"),
          .causal = a.flag("causal"),
          .window = a.window("window"),
          .softcap = a.real("softcap").value_or(0),
          .request_scale = a.tensor("request_scale"),
          .q_scale = a.tensor("q_scale"),
          .out_scale = a.tensor("out_scale"),
          .alibi_slopes = a.tensor("alibi_slopes"),
          .mask = a.tensor("mask"),
          .mask_rows = a.choice<MaskRows>("mask_rows", "MaskRows"),
          .slot_bias = a.tensor("slot_bias"),
          .sinks = a.tensor("sinks"),
          .lse = a.tensor("lse"),
          .plan = a.tensor("plan"),
          .batch_invariant = a.flag("batch_invariant")};
}

const Operator kPagedAttention("paged_attention", [](Arguments& a) {
  const Tensor q = a.tensor("q");
  const Cache k_cache = a.cache("k_cache");
  const Cache v_cache = a.cache("v_cache");
  const Tensor page_table = a.tensor("page_table");
  const Tensor kv_lens = a.tensor("kv_lens");
  const Tensor out = a.tensor("out");
  const AttentionOptions options = attention_options(a);
  a.run([&](const Context& c) { return paged_attention(q, k_cache, v_cache, page_table, kv_lens, out, options, c); });
});

const Operator kAttention("attention", [](Arguments& a) {
  const Tensor q = a.tensor("q");
  const Cache k = a.cache("k");
  const Cache v = a.cache("v");
  const KeyLengths lengths{a.tensor("cu_seqlens_kv"), a.tensor("kv_lens")};
  const Tensor out = a.tensor("out");
  const AttentionOptions options = attention_options(a);
  a.run([&](const Context& c) { return attention(q, k, v, lengths, out, options, c); });
});

const Operator kMlaAttention("mla_attention", [](Arguments& a) {
  const Tensor q = a.tensor("q");
  const Cache cache = a.cache("cache");
  const Tensor page_table = a.tensor("page_table");
  const Tensor kv_lens = a.tensor("kv_lens");
  const Tensor out = a.tensor("out");
  const AttentionOptions options = attention_options(a);
  a.run([&](const Context& c) { return mla_attention(q, cache, page_table, kv_lens, out, options, c); });
});

const Operator kSparseMlaAttention("sparse_mla_attention", [](Arguments& a) {
  const Tensor q = a.tensor("q");
  const KeyStream kv = a.key_stream("kv");
  const KeyStream extra = a.key_stream("extra");
  const Tensor out = a.tensor("out");
  const SparseMlaOptions options{.cu_seqlens_q = a.tensor("cu_seqlens_q"),
                                 .q_lens = a.tensor("q_lens"),
                                 .q_rope = a.tensor("q_rope"),
                                 .scale = a.real("scale"),
                                 .sinks = a.tensor("sinks"),
                                 .lse = a.tensor("lse"),
                                 .lse_counts_sink = a.flag("lse_counts_sink", true),
                                 .max_scores = a.tensor("max_scores"),
                                 .plan = a.tensor("plan"),
                                 .batch_invariant = a.flag("batch_invariant")};
  a.run([&](const Context& c) { return sparse_mla_attention(q, kv, extra, out, options, c); });
});

}  // namespace
}  // namespace attnkit::python
