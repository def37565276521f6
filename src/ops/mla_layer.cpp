#include "attnkit/mla_layer.h"

#include "core/mla_layer_problem.h"
#include "ops/lower_cache.h"
#include "ops/lower_projection.h"

namespace attnkit {
namespace {

constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxRotaryWidth = 1024;

void check_activation_type(const Call& call, const Tensor& tensor) {
  if (tensor.dtype == DType::kFloat32 && call.device().type == DeviceType::kCuda) {
    call.fail(tensor, "has type float32, which runs only on the CPU: use float16 or bfloat16");
  }
}

// k_up or v_up, which are never quantised.
Matrix lower_up(const Call& call, const Projection& projection, DType type, const MatrixShape& shape) {
  const Argument weight = call[projection.weight];
  if (projection.scale || projection.bias) weight.fail("takes no scale or bias");
  weight.type({type});
  return lower_matrix(call, projection, shape);
}

Linear lower_projection(const Call& call, const Projection& projection, DType type, const MatrixShape& shape) {
  call[projection.weight].type({type, DType::kInt8, DType::kFloat8E4M3});
  return lower_linear(call, projection, shape);
}

View lower_vector(const Call& call, const Tensor& tensor, int width, const char* meaning) {
  return call[tensor].floats().shape({width}, meaning).view();
}

float checked_epsilon(const Call& call, const float& epsilon) {
  if (!(epsilon >= 0 && epsilon < kInfinity))
    call.fail(epsilon, "is ", epsilon, ", expected a finite number of 0 or more");
  return epsilon;
}

InputQuantizer lower_quantizer(const Argument& scale, const Argument& offset, bool applies) {
  if (offset && !scale) scale.fail("is required beside an offset");
  if (scale && !applies) scale.fail("is given, but no int8 weights read that input");
  for (const Argument* number : {&scale, &offset}) {
    if (*number && number->tensor().elements() != 1) {
      number->fail("has shape ", Shape(number->tensor()), ", expected one element");
    }
  }
  return {scale.floats().view(), offset.type({DType::kInt8}).view()};
}

int latent_rank(const Call& call, const Tensor& kv_norm) {
  const Argument gain = call[kv_norm];
  return gain.required().shape({kAny}, "[kv_rank]").count(0, 1, kMaxLayerWidth, "channels");
}

void lower_matrices(const Call& call, const MlaWeights& weights, int hidden_width, MlaPreprocessProblem& problem) {
  const DType type = problem.type();
  const int kv_rank = latent_rank(call, weights.kv_norm);
  problem.k_up = lower_up(call, weights.k_up, type, {true, kAny, kAny, kv_rank, "[heads, plain, kv_rank]"});
  problem.kv_down =
      lower_projection(call, weights.kv_down, type, {.columns = hidden_width, .meaning = "[kv_rank + rotary, hidden]"});
  const int rope_width = problem.kv_down.weight.rows - kv_rank;
  if (rope_width < 0 || rope_width % 2 != 0 || rope_width > kMaxRotaryWidth) {
    call.fail(weights.kv_down, "has ", problem.kv_down.weight.rows, " rows, expected the ", kv_rank, " of ",
              call.name(weights.kv_norm), " and an even number of rotary ones, at most ", kMaxRotaryWidth);
  }
  problem.rotation = {.width = rope_width, .interleaved = weights.pairing == Pairing::kAdjacent};

  const bool has_latent = static_cast<bool>(weights.q_down.weight);
  if (has_latent) {
    problem.q_down =
        lower_projection(call, weights.q_down, type, {.columns = hidden_width, .meaning = "[q_rank, hidden]"});
    call[weights.q_down.weight].count(-2, 1, kMaxLayerWidth, "rows");
  }
  problem.q_up = lower_projection(
      call, weights.q_up, type,
      {.rows = int64_t{problem.heads()} * problem.head_width(),
       .columns = has_latent ? problem.q_rank() : hidden_width,
       .meaning = has_latent ? "[heads * (plain + rotary), q_rank]" : "[heads * (plain + rotary), hidden]"});

  const DType beside = (has_latent ? problem.q_down : problem.q_up).weight.dtype;
  if (beside != problem.kv_down.weight.dtype) {
    call.fail(has_latent ? weights.q_down : weights.q_up, "has type ", beside, ", but ", call.name(weights.kv_down),
              " reads the same input and has type ", problem.kv_down.weight.dtype);
  }
}

void lower_norms(const Call& call, const MlaWeights& weights, MlaPreprocessProblem& problem) {
  if (weights.input_norm_bias && !weights.input_norm) call.fail(weights.input_norm, "is required by its bias");
  if (problem.q_down && !weights.q_norm) call.fail(weights.q_norm, "is required beside ", call.name(weights.q_down));
  if (!problem.q_down && (weights.q_norm || weights.q_norm_bias)) {
    call.fail(weights.q_down, "is required beside ", call.name(weights.q_norm));
  }
  const float latent_epsilon = checked_epsilon(call, weights.latent_epsilon);
  problem.input_norm = {lower_vector(call, weights.input_norm, problem.hidden_width(), "[hidden]"),
                        lower_vector(call, weights.input_norm_bias, problem.hidden_width(), "[hidden]"),
                        checked_epsilon(call, weights.input_epsilon)};
  problem.q_norm = {lower_vector(call, weights.q_norm, problem.q_rank(), "[q_rank]"),
                    lower_vector(call, weights.q_norm_bias, problem.q_rank(), "[q_rank]"), latent_epsilon};
  problem.kv_norm = {lower_vector(call, weights.kv_norm, problem.kv_rank(), "[kv_rank]"), {}, latent_epsilon};

  problem.hidden_quantizer =
      lower_quantizer(call[weights.hidden_scale], call[weights.hidden_offset], problem.kv_down.integer());
  problem.q_latent_quantizer = lower_quantizer(call[weights.q_latent_scale], call[weights.q_latent_offset],
                                               problem.q_down && problem.q_up.integer());

  // An int32 bias is in units of the sum, which mean nothing while each token has its own scale.
  const auto check_bias = [&](const Linear& linear, const InputQuantizer& quantizer, const Tensor& scale) {
    if (linear.bias.dtype == DType::kInt32 && !quantizer.scale) {
      call.fail(scale, "is required beside an int32 bias");
    }
  };
  check_bias(problem.kv_down, problem.hidden_quantizer, weights.hidden_scale);
  check_bias(problem.q_down ? problem.q_down : problem.q_up, problem.hidden_quantizer, weights.hidden_scale);
  if (problem.q_down) check_bias(problem.q_up, problem.q_latent_quantizer, weights.q_latent_scale);
}

void lower_queries(const Call& call, const Tensor& out, const MlaPreprocessOptions& options,
                   MlaPreprocessProblem& problem) {
  const Shape rows{problem.tokens, problem.heads()};
  const int rope_width = problem.rotation.width;
  const Argument scale = call[options.out_scale];
  problem.out_scale = scale.floats().shape({problem.heads()}, "[heads]").view();
  if (out.dtype == DType::kInt8 && !scale) scale.fail("is required for an int8 out");
  const Argument rope = call[options.out_rope];
  if (scale && !rope && rope_width > 0) rope.fail("is required beside ", scale, ": rotary channels are never int8");

  const Argument queries = call[out];
  queries.type({scale ? DType::kInt8 : problem.type()});
  if (rope) {
    problem.out = queries.shape(rows + Shape{problem.kv_rank()}, "[tokens, heads, kv_rank]").view();
    problem.out_rope = rope.type({problem.type()}).shape(rows + Shape{rope_width}, "[tokens, heads, rotary]").view();
  } else {
    queries.shape(rows + Shape{problem.kv_rank() + rope_width}, "[tokens, heads, kv_rank + rotary]");
    problem.out = problem.out_rope = queries.view();
    problem.out_rope.data = problem.out.at(0, 0, problem.kv_rank());
  }

  const Argument latent = call[options.q_latent];
  if (latent && !problem.q_down) latent.fail("is given, but these weights have no q_down");
  problem.q_latent = latent.type({problem.type()}).shape({problem.tokens, problem.q_rank()}, "[tokens, q_rank]").view();
}

CacheRows lower_latent_cache(const Call& call, const Cache& cache) {
  const CacheRows rows = lower_cache(call, cache);
  if (rows.heads != 1) call.fail(cache, "has ", rows.heads, " KV heads, expected 1");
  return rows;
}

}  // namespace

CallInfo mla_preprocess(const Tensor& hidden, const MlaWeights& weights, const Tensor& cos, const Tensor& sin,
                        const Cache& cache, const Tensor& slots, const Tensor& out, const MlaPreprocessOptions& options,
                        const Context& context) {
  Call call(signatures::kMlaPreprocess, hidden, weights, cos, sin, cache, slots, out, options, context);
  MlaPreprocessProblem problem;
  const Argument states = call[hidden];
  problem.hidden = states.floats().rank(2, 2, "[tokens, hidden]").view();
  check_activation_type(call, hidden);
  problem.tokens = states.count(0, 0, kMaxTokens, "tokens");
  lower_matrices(call, weights, states.count(1, 1, kMaxLayerWidth, "channels"), problem);
  lower_norms(call, weights, problem);

  if (!cos != !sin) call.fail(cos ? sin : cos, "is required beside ", call[cos ? cos : sin]);
  const Shape table{problem.tokens, problem.rotation.width};
  problem.rotation.cos = call[cos].floats().shape(table, "[tokens, rotary]").view();
  problem.rotation.sin = call[sin].floats().shape(table, "[tokens, rotary]").view();

  problem.cache = lower_latent_cache(call, cache);
  if (problem.cache.width() != problem.kv_down.weight.rows) {
    call.fail(cache, "has rows of ", problem.cache.width(),
              " channels, expected kv_rank + rotary = ", problem.kv_down.weight.rows);
  }
  problem.slots = call[slots].integers().shape({problem.tokens}, "[tokens]").view();
  lower_queries(call, out, options, problem);
  check_slot_values(call, slots, problem.tokens, 1, problem.cache);
  return call.run(problem);
}

CallInfo mla_project_values(const Tensor& latents, const MlaWeights& weights, const Tensor& out,
                            const Context& context) {
  Call call(signatures::kMlaProjectValues, latents, weights, out, context);
  MlaValuesProblem problem;
  const Argument input = call[latents];
  input.floats();
  check_activation_type(call, latents);
  const int kv_rank = latent_rank(call, weights.kv_norm);
  problem.v_up =
      lower_up(call, weights.v_up, latents.dtype, {true, kAny, kAny, kv_rank, "[heads, value channels, kv_rank]"});
  problem.latents = input.shape({kAny, problem.v_up.heads, kv_rank}, "[tokens, heads, kv_rank]").view();
  problem.tokens = input.count(0, 0, kMaxTokens, "tokens");
  const Argument values = call[out];
  values.type({latents.dtype});
  values.shape({problem.tokens, problem.v_up.heads, problem.v_up.rows}, "[tokens, heads, value channels]");
  problem.out = values.view();
  return call.run(problem);
}

CallInfo mla_expand(const Cache& cache, const Tensor& slots, const MlaWeights& weights, const Tensor& k,
                    const Tensor& v, const Context& context) {
  Call call(signatures::kMlaExpand, cache, slots, weights, k, v, context);
  MlaExpandProblem problem{.cache = lower_latent_cache(call, cache)};
  const Argument rows = call[slots];
  problem.slots = rows.integers().shape({kAny}, "[tokens]").view();
  problem.tokens = rows.count(0, 0, kMaxTokens, "tokens");

  const DType type = call[weights.k_up.weight].required().floats().tensor().dtype;
  check_activation_type(call, weights.k_up.weight);
  const int kv_rank = latent_rank(call, weights.kv_norm);
  problem.k_up = lower_up(call, weights.k_up, type, {true, kAny, kAny, kv_rank, "[heads, plain, kv_rank]"});
  const int heads = problem.k_up.heads;
  problem.v_up = lower_up(call, weights.v_up, type, {true, heads, kAny, kv_rank, "[heads, value channels, kv_rank]"});
  const int rope_width = problem.cache.width() - kv_rank;
  if (rope_width < 0 || rope_width > kMaxRotaryWidth) {
    call.fail(cache, "has rows of ", problem.cache.width(), " channels, but kv_rank is ", kv_rank);
  }

  const Shape per_head{problem.tokens, heads};
  const Argument keys = call[k];
  keys.type({type});
  problem.k = keys.shape(per_head + Shape{problem.k_up.rows + rope_width}, "[tokens, heads, plain + rotary]").view();
  const Argument values = call[v];
  values.type({type});
  problem.v = values.shape(per_head + Shape{problem.v_up.rows}, "[tokens, heads, value channels]").view();
  check_slot_values(call, slots, problem.tokens, 1, problem.cache);
  return call.run(problem);
}

}  // namespace attnkit
