#include "ops/signatures.h"

#include "core/packed_formats.h"

namespace attnkit {
namespace {

Choice choice(const Pairing& pairing) { return choice(pairing, "Pairing", Pairing::kHalves); }

// What all attention operators take.
Fields softmax_fields(const auto& options) {
  return {nullptr,
          {{"cu_seqlens_q", &options.cu_seqlens_q},
           {"q_lens", &options.q_lens},
           {"q_rope", &options.q_rope},
           {"scale", &options.scale},
           {"sinks", &options.sinks},
           {"lse", &options.lse, kWritten},
           {"plan", &options.plan, kPlan},
           {"batch_invariant", &options.batch_invariant}}};
}

}  // namespace

Fields fields_of(const Context& context) {
  return {"Context",
          {{"stream", &context.stream},
           {"threads", &context.threads},
           {"workspace", &context.workspace, kWritten | kScratch},
           {"kernel_set", &context.kernel_set},
           {"check_values", &context.check_values}}};
}

Fields fields_of(const Cache& cache) {
  return {"Cache",
          {{"data", &cache.data, kMain | kWritten},
           {"layout", choice(cache.layout, "Layout", Layout::kNZ)},
           {"format", choice(cache.format, "Format", kLastFormat)},
           {"scale", &cache.scale, kScale | kWritten},
           {"offset", &cache.offset},
           {"rope", &cache.rope, kWritten}}};
}

Fields fields_of(const KeyStream& stream) {
  return {"KeyStream",
          {{"cache", record(stream.cache), kMain | kWritten},
           {"page_table", &stream.page_table},
           {"kv_lens", &stream.kv_lens},
           {"cu_seqlens_kv", &stream.cu_seqlens_kv},
           {"indices", &stream.indices},
           {"index_lens", &stream.index_lens},
           {"index_mode", choice(stream.index_mode, "IndexMode", IndexMode::kPhysical)},
           {"causal", &stream.causal},
           {"window", &stream.window},
           {"ratio", &stream.ratio},
           {"residual", &stream.residual},
           {"q_positions", &stream.q_positions},
           {"key_ranges", &stream.key_ranges},
           {"mask", &stream.mask},
           {"block_size", &stream.block_size}}};
}

Fields fields_of(const KeyLengths& lengths) {
  return {nullptr, {{"cu_seqlens_kv", &lengths.cu_seqlens_kv}, {"kv_lens", &lengths.kv_lens}}};
}

Fields fields_of(const AttentionOptions& options) {
  Fields fields = softmax_fields(options);
  fields.append({{"q_positions", &options.q_positions},
                 {"kv_starts", &options.kv_starts},
                 {"causal", &options.causal},
                 {"window", &options.window},
                 {"softcap", &options.softcap},
                 {"request_scale", &options.request_scale},
                 {"q_scale", &options.q_scale},
                 {"out_scale", &options.out_scale},
                 {"alibi_slopes", &options.alibi_slopes},
                 {"mask", &options.mask},
                 {"mask_rows", choice(options.mask_rows, "MaskRows", MaskRows::kPosition)},
                 {"slot_bias", &options.slot_bias},
                 {"key_ranges", &options.key_ranges},
                 {"mask_scale", &options.mask_scale},
                 {"cycle_mask_heads", &options.cycle_mask_heads},
                 {"quantise_q", &options.quantise_q},
                 {"mask_in_plan", &options.mask_in_plan},
                 {"indices", &options.indices},
                 {"index_lens", &options.index_lens},
                 {"block_size", &options.block_size}});
  return fields;
}

Fields fields_of(const SparseMlaOptions& options) {
  Fields fields = softmax_fields(options);
  fields.append({{"lse_counts_sink", &options.lse_counts_sink},
                 {"max_scores", &options.max_scores, kWritten},
                 {"mask_in_plan", &options.mask_in_plan}});
  return fields;
}

Fields fields_of(const RopeOptions& options) {
  return {nullptr,
          {{"positions", &options.positions},
           {"pairing", choice(options.pairing)},
           {"leading", &options.leading},
           {"inverse", &options.inverse}}};
}

Fields fields_of(const Compressor& compressor) {
  return {"Compressor",
          {{"position_bias", &compressor.position_bias},
           {"gain", &compressor.gain},
           {"cos", &compressor.cos},
           {"sin", &compressor.sin},
           {"epsilon", &compressor.epsilon},
           {"hadamard", &compressor.hadamard},
           {"pairing", choice(compressor.pairing)},
           {"leading", &compressor.leading}}};
}

Fields fields_of(const CompressOptions& options) {
  return {nullptr,
          {{"cu_seqlens_q", &options.cu_seqlens_q},
           {"q_lens", &options.q_lens},
           {"state_slots", &options.state_slots},
           {"state_table", &options.state_table},
           {"latents", &options.latents, kWritten}}};
}

Fields fields_of(const IndexOptions& options) {
  return {nullptr,
          {{"cu_seqlens_q", &options.cu_seqlens_q},
           {"q_lens", &options.q_lens},
           {"scores", &options.scores, kWritten},
           {"slots_in", record(options.slots_in)},
           {"block_size", &options.block_size},
           {"newest_blocks", &options.newest_blocks},
           {"rows", &options.rows, kWritten}}};
}

Fields fields_of(const Projection& projection) {
  return {"Projection",
          {{"weight", &projection.weight, kMain | kWritten},
           {"layout", choice(projection.layout, "WeightLayout", WeightLayout::kTiled)},
           {"scale", &projection.scale, kWritten},
           {"bias", &projection.bias}}};
}

Fields fields_of(const MlaWeights& weights) {
  return {"MlaWeights",
          {{"kv_down", record(weights.kv_down)},
           {"q_down", record(weights.q_down)},
           {"q_up", record(weights.q_up)},
           {"k_up", record(weights.k_up)},
           {"v_up", record(weights.v_up)},
           {"input_norm", &weights.input_norm},
           {"input_norm_bias", &weights.input_norm_bias},
           {"q_norm", &weights.q_norm},
           {"q_norm_bias", &weights.q_norm_bias},
           {"kv_norm", &weights.kv_norm},
           {"input_epsilon", &weights.input_epsilon},
           {"latent_epsilon", &weights.latent_epsilon},
           {"hidden_scale", &weights.hidden_scale},
           {"hidden_offset", &weights.hidden_offset},
           {"q_latent_scale", &weights.q_latent_scale},
           {"q_latent_offset", &weights.q_latent_offset},
           {"pairing", choice(weights.pairing)}}};
}

Fields fields_of(const MlaPreprocessOptions& options) {
  return {nullptr,
          {{"out_rope", &options.out_rope, kWritten},
           {"out_scale", &options.out_scale},
           {"q_latent", &options.q_latent, kWritten}}};
}

Fields fields_of(const UnpadOptions& options) {
  return {nullptr,
          {{"cu_seqlens", &options.cu_seqlens, kWritten}, {"padding_offsets", &options.padding_offsets, kWritten}}};
}

}  // namespace attnkit
