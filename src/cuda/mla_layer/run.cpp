// The launches of mla_preprocess:
//
//   1. stage the hidden states, if they must be normalised, quantised or aligned
//   2. both down projections, split along the hidden axis until they fill the GPU
//   3. finish the latents and write the cache
//   4. q_up, rotation and k_up: a block for each head; or, for many tokens or few heads, a launch for each product
#include <algorithm>

#include "cuda/mla_layer/product.h"
#include "cuda/mla_layer/token_rows.h"

namespace attnkit {
namespace cuda {
namespace {

// `memory` is null while the size is being found.
StagedRows add_rows(WorkspaceLayout& layout, char* memory, DType dtype, int tokens, int width) {
  const int64_t pitch = round_up(int64_t{width} * size_of(dtype), 16);
  return {{layout.add<char>(tokens * pitch).in(memory), 0, {pitch}, {size_of(dtype)}, 1, tokens, width, dtype},
          dtype == DType::kInt8 ? layout.add<float>(tokens).in(memory) : nullptr};
}

// A view [token, head, channel] as a product's input.
Matrix as_input(const View& view, int tokens, int heads, int width) {
  return {view.data, view.stride[1], {view.stride[0]}, {view.stride[2]}, heads, tokens, width, view.dtype};
}

CallInfo describe(const Gpu& gpu, const std::string& kernel, std::initializer_list<Matrix> matrices, size_t bytes = 0) {
  const bool aligned =
      std::ranges::all_of(matrices, [](const Matrix& matrix) { return !matrix || loads_in_pieces(matrix); });
  if (aligned) return {gpu.kernel_name(kernel), bytes};
  return {gpu.kernel_name(kernel + "_unaligned"), bytes, 0, "a matrix is not aligned to 16 bytes"};
}

class Preprocess {
 public:
  Preprocess(const Gpu& gpu, const MlaPreprocessProblem& problem, char* memory) : gpu_(gpu), problem_(problem) {
    const auto input_type = [&](const Linear& linear) { return linear.integer() ? DType::kInt8 : problem.type(); };
    const int tokens = problem.tokens;
    const View& states = problem.hidden;
    hidden_.rows = as_input({states.data, {states.stride[0], 0, states.stride[1]}, states.dtype}, tokens, 1,
                            problem.hidden_width());
    stages_hidden_ = problem.input_norm.gain || problem.kv_down.integer() || !loads_in_pieces(hidden_.rows);
    // The room is taken either way, so that the workspace's size does not depend on an address.
    const StagedRows staged = add_rows(layout_, memory, input_type(problem.kv_down), tokens, problem.hidden_width());
    if (stages_hidden_) hidden_ = staged;

    sums_.splits = best_splits(gpu, tokens, std::array{problem.kv_down.weight, problem.q_down.weight});
    sums_.q_at = round_up(problem.kv_down.weight.rows, kResultRun);
    sums_.pitch = sums_.q_at + round_up(problem.q_rank(), kResultRun);
    sums_.bits = layout_.add<uint32_t>(int64_t{sums_.splits} * tokens * sums_.pitch).in(memory);
    q_latent_ =
        problem.q_down ? add_rows(layout_, memory, input_type(problem.q_up), tokens, problem.q_rank()) : hidden_;
    angles_ = layout_.add<float2>(int64_t{tokens} * problem.rotation.width).in(memory);
    queries_ = add_rows(layout_, memory, problem.type(), tokens, problem.q_up.weight.rows).rows;
  }

  const WorkspaceLayout& layout() const { return layout_; }

  // [head, token, plain channel].
  Matrix plain_queries() const {
    Matrix plain = queries_;
    plain.heads = problem_.heads();
    plain.head_stride = problem_.head_width() * plain.column.inner;
    plain.columns = problem_.k_up.rows;
    return plain;
  }

  void launch() const {
    if (stages_hidden_) stage_hidden(gpu_, problem_, hidden_);
    const DType type = problem_.type();
    launch_products(gpu_, {{down(problem_.kv_down, 0), down(problem_.q_down, sums_.q_at)}, {}, type, stages_hidden_});
    finish_latents(gpu_, problem_, sums_, hidden_, q_latent_, angles_);

    const Product q_up{q_latent_.rows, problem_.q_up, q_latent_.token_scales,
                       View{queries_.data, {queries_.row.inner, 0, queries_.column.inner}, queries_.dtype}};
    const Absorption absorption{{plain_queries(), {problem_.k_up}, nullptr, problem_.out, problem_.out_scale},
                                problem_.rotation,
                                angles_,
                                problem_.out_rope};
    // Decoding keeps to four launches.
    launch_products(gpu_, {{q_up}, absorption, type, true, stages_hidden_ && problem_.tokens <= kDecodeTokens});
  }

 private:
  Product down(const Linear& linear, int at) const {
    const int64_t pitch = int64_t{sums_.pitch} * 4;
    const View out{reinterpret_cast<char*>(sums_.bits + at), {pitch, 0, 4, pitch * problem_.tokens}, DType::kInt32};
    return {.input = hidden_.rows, .linear = linear, .out = out, .splits = sums_.splits};
  }

  const Gpu& gpu_;
  const MlaPreprocessProblem& problem_;
  WorkspaceLayout layout_;
  bool stages_hidden_ = false;
  StagedRows hidden_, q_latent_;
  SplitSums sums_;
  float2* angles_ = nullptr;
  Matrix queries_;
};

}  // namespace
}  // namespace cuda

CallInfo run(const CudaCall& call, const MlaPreprocessProblem& problem) {
  cuda::Gpu gpu(call);
  const cuda::Preprocess described(gpu, problem, nullptr);
  const CallInfo info = cuda::describe(
      gpu, "mla_preprocess",
      {problem.kv_down.weight, problem.q_down.weight, problem.q_up.weight, problem.k_up, described.plain_queries()},
      described.layout().bytes());
  if (call.context.stage != Stage::kRun || problem.tokens == 0) return info;
  cuda::Preprocess(gpu, problem, gpu.workspace(described.layout())).launch();
  return info;
}

CallInfo run(const CudaCall& call, const MlaValuesProblem& problem) {
  const cuda::Gpu gpu(call);
  const Matrix input = cuda::as_input(problem.latents, problem.tokens, problem.v_up.heads, problem.v_up.columns);
  const CallInfo info = cuda::describe(gpu, "mla_project_values", {input, problem.v_up});
  if (call.context.stage != Stage::kRun || problem.tokens == 0) return info;
  cuda::launch_products(gpu, {{{input, {problem.v_up}, nullptr, problem.out}}, {}, input.dtype});
  return info;
}

CallInfo run(const CudaCall& call, const MlaExpandProblem& problem) {
  cuda::Gpu gpu(call);
  const DType type = problem.k_up.dtype;
  cuda::WorkspaceLayout layout;
  Matrix latents = cuda::add_rows(layout, nullptr, type, problem.tokens, problem.kv_rank()).rows;
  const CallInfo info = cuda::describe(gpu, "mla_expand", {problem.k_up, problem.v_up}, layout.bytes());
  if (call.context.stage != Stage::kRun || problem.tokens == 0) return info;
  latents.data = gpu.workspace(layout);
  cuda::gather_latents(gpu, problem, latents);
  const cuda::Product keys{latents, {problem.k_up}, nullptr, problem.k};
  const cuda::Product values{latents, {problem.v_up}, nullptr, problem.v};
  cuda::launch_products(gpu, {{keys, values}, {}, type, true});
  return info;
}

CallInfo run(const CudaCall& call, const PackProblem& problem) {
  const cuda::Gpu gpu(call);
  if (call.context.stage == Stage::kRun) cuda::pack_rows(gpu, problem);
  return {gpu.kernel_name("pack_projection")};
}

}  // namespace attnkit
