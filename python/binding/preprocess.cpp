#include "arguments.h"
#include "attnkit/mla_layer.h"
#include "attnkit/padding.h"

namespace attnkit::python {
namespace {

// A bare array stands for a plain matrix.
Projection projection(Arguments& a, const char* name) {
  const nb::handle value = a.object(name);
  if (!value || nb::hasattr(value, "__dlpack__")) return a.tensor(name);
  Arguments given = a.fields(name, value, "Projection");
  Projection result(given.tensor("weight"));
  result.layout = given.choice<WeightLayout>("layout", "WeightLayout");
  result.scale = given.tensor("scale");
  result.bias = given.tensor("bias");
  return result;
}

Arguments weight_fields(Arguments& a) {
  const nb::handle value = a.object("weights");
  if (!value) a.fail("weights", "is required");
  return a.fields("weights", value, "MlaWeights");
}

MlaWeights preprocess_weights(Arguments& a) {
  Arguments given = weight_fields(a);
  const MlaWeights defaults;
  return {.kv_down = projection(given, "kv_down"),
          .q_down = projection(given, "q_down"),
          .q_up = projection(given, "q_up"),
          .k_up = projection(given, "k_up"),
          .input_norm = given.tensor("input_norm"),
          .input_norm_bias = given.tensor("input_norm_bias"),
          .q_norm = given.tensor("q_norm"),
          .q_norm_bias = given.tensor("q_norm_bias"),
          .kv_norm = given.tensor("kv_norm"),
          .input_epsilon = given.real("input_epsilon").value_or(defaults.input_epsilon),
          .latent_epsilon = given.real("latent_epsilon").value_or(defaults.latent_epsilon),
          .hidden_scale = given.tensor("hidden_scale"),
          .hidden_offset = given.tensor("hidden_offset"),
          .q_latent_scale = given.tensor("q_latent_scale"),
          .q_latent_offset = given.tensor("q_latent_offset"),
          .pairing = given.choice<Pairing>("pairing", "Pairing")};
}

MlaWeights up_weights(Arguments& a) {
  Arguments given = weight_fields(a);
  return {.k_up = projection(given, "k_up"), .v_up = projection(given, "v_up"), .kv_norm = given.tensor("kv_norm")};
}

const Operator kPackProjection("pack_projection", [](Arguments& a) {
  const Projection source = projection(a, "source");
  const Projection out = projection(a, "out");
  a.run([&](const Context& c) { return pack_projection(source, out, c); });
});

const Operator kMlaPreprocess("mla_preprocess", [](Arguments& a) {
  const Tensor hidden = a.tensor("hidden");
  const MlaWeights weights = preprocess_weights(a);
  const Tensor cos = a.tensor("cos");
  const Tensor sin = a.tensor("sin");
  const Cache cache = a.cache("cache");
  const Tensor slots = a.tensor("slots");
  const Tensor out = a.tensor("out");
  const MlaPreprocessOptions options{a.tensor("out_rope"), a.tensor("out_scale"), a.tensor("q_latent")};
  a.run([&](const Context& c) { return mla_preprocess(hidden, weights, cos, sin, cache, slots, out, options, c); });
});

const Operator kMlaProjectValues("mla_project_values", [](Arguments& a) {
  const Tensor latents = a.tensor("latents");
  const MlaWeights weights = up_weights(a);
  const Tensor out = a.tensor("out");
  a.run([&](const Context& c) { return mla_project_values(latents, weights, out, c); });
});

const Operator kMlaExpand("mla_expand", [](Arguments& a) {
  const Cache cache = a.cache("cache");
  const Tensor slots = a.tensor("slots");
  const MlaWeights weights = up_weights(a);
  const Tensor k = a.tensor("k");
  const Tensor v = a.tensor("v");
  a.run([&](const Context& c) { return mla_expand(cache, slots, weights, k, v, c); });
});

const Operator kUnpad("unpad", [](Arguments& a) {
  const Tensor padded = a.tensor("padded");
  const Tensor lens = a.tensor("lens");
  const Tensor out = a.tensor("out");
  const UnpadOptions options{a.tensor("cu_seqlens"), a.tensor("padding_offsets")};
  a.run([&](const Context& c) { return unpad(padded, lens, out, options, c); });
});

template <auto kOperator>
void from_packed(Arguments& a) {
  const Tensor packed = a.tensor("packed");
  const Tensor lens = a.tensor("lens");
  const Tensor out = a.tensor("out");
  a.run([&](const Context& c) { return kOperator(packed, lens, out, c); });
}

const Operator kRepad("repad", from_packed<repad>);
const Operator kLastTokens("last_tokens", from_packed<last_tokens>);

const Operator kLaPreprocess("la_preprocess", [](Arguments& a) {
  const Tensor q = a.tensor("q");
  const Tensor k = a.tensor("k");
  const Tensor v = a.tensor("v");
  const Tensor out_q = a.tensor("out_q");
  const Tensor out_k = a.tensor("out_k");
  const Tensor out_v = a.tensor("out_v");
  a.run([&](const Context& c) { return la_preprocess(q, k, v, out_q, out_k, out_v, c); });
});

}  // namespace
}  // namespace attnkit::python
