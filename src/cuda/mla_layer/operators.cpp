// The launches of mla_preprocess:
//
//   1. stage the hidden states, if they must be normalised, quantised or aligned
//   2. both down projections, split along the hidden axis until they fill the GPU
//   3. finish the latents and write the cache
//   4. q_up, rotation and k_up: a block for each head; or, for many tokens or few heads, a launch for each product
#include "cuda/mla_layer/product.h"
#include "cuda/mla_layer/token_rows.h"

namespace attnkit {
namespace cuda {
namespace {

// Lays out scratch memory from `base`, which is null while the size is being found.
class Scratch {
 public:
  explicit Scratch(char* base = nullptr) : base_(base) {}

  template <class T>
  T* take(int64_t count) {
    const size_t at = used_;
    used_ += round_up(count * sizeof(T), size_t{256});
    return base_ ? reinterpret_cast<T*>(base_ + at) : nullptr;
  }

  StagedRows rows(DType dtype, int tokens, int width) {
    const int64_t pitch = round_up(int64_t{width} * size_of(dtype), 16);
    return {{take<char>(tokens * pitch), 0, {pitch}, {size_of(dtype)}, 1, tokens, width, dtype},
            dtype == DType::kInt8 ? take<float>(tokens) : nullptr};
  }

  size_t bytes() const { return used_; }

 private:
  char* base_;
  size_t used_ = 0;
};

// A view [token, head, channel] as a product's input.
Matrix as_input(const View& view, int tokens, int heads, int width) {
  return {view.data, view.stride[1], {view.stride[0]}, {view.stride[2]}, heads, tokens, width, view.dtype};
}

// The kernel's name, which tells if some matrix must be gathered element by element.
std::string_view name_for(const Gpu& gpu, const std::string& kernel, std::initializer_list<Matrix> matrices) {
  bool aligned = true;
  for (const Matrix& matrix : matrices) aligned &= !matrix || loads_in_pieces(matrix);
  return gpu.kernel_name(aligned ? kernel : kernel + "_unaligned");
}

class Preprocess {
 public:
  Preprocess(const Gpu& gpu, const MlaPreprocessProblem& problem, Scratch& scratch) : gpu_(gpu), problem_(problem) {
    const auto input_type = [&](const Linear& linear) { return linear.integer() ? DType::kInt8 : problem.type(); };
    const int tokens = problem.tokens;
    const View& states = problem.hidden;
    hidden_.rows = as_input({states.data, {states.stride[0], 0, states.stride[1]}, states.dtype}, tokens, 1,
                            problem.hidden_width());
    stages_hidden_ = problem.input_norm.gain || problem.kv_down.integer() || !loads_in_pieces(hidden_.rows);
    // The room is taken either way, so that the workspace's size does not depend on an address.
    const StagedRows staged = scratch.rows(input_type(problem.kv_down), tokens, problem.hidden_width());
    if (stages_hidden_) hidden_ = staged;

    sums_.splits = best_splits(gpu, tokens, std::array{problem.kv_down.weight, problem.q_down.weight});
    sums_.q_at = round_up(problem.kv_down.weight.rows, kResultRun);
    sums_.pitch = sums_.q_at + round_up(problem.q_rank(), kResultRun);
    sums_.bits = scratch.take<uint32_t>(int64_t{sums_.splits} * tokens * sums_.pitch);
    q_latent_ = problem.q_down ? scratch.rows(input_type(problem.q_up), tokens, problem.q_rank()) : hidden_;
    angles_ = scratch.take<float2>(int64_t{tokens} * problem.rotation.width);
    queries_ = scratch.rows(problem.type(), tokens, problem.q_up.weight.rows).rows;
  }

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
  cuda::Scratch size;
  const cuda::Preprocess described(gpu, problem, size);
  const CallInfo info{cuda::name_for(gpu, "mla_preprocess",
                                     {problem.kv_down.weight, problem.q_down.weight, problem.q_up.weight, problem.k_up,
                                      described.plain_queries()}),
                      cuda::Gpu::workspace_bytes(size.bytes())};
  if (call.context.stage != Stage::kRun || problem.tokens == 0) return info;
  cuda::Scratch scratch(gpu.workspace(size.bytes()));
  cuda::Preprocess(gpu, problem, scratch).launch();
  return info;
}

CallInfo run(const CudaCall& call, const MlaValuesProblem& problem) {
  const cuda::Gpu gpu(call);
  const Matrix input = cuda::as_input(problem.latents, problem.tokens, problem.v_up.heads, problem.v_up.columns);
  const CallInfo info{cuda::name_for(gpu, "mla_project_values", {input, problem.v_up})};
  if (call.context.stage != Stage::kRun || problem.tokens == 0) return info;
  cuda::launch_products(gpu, {{{input, {problem.v_up}, nullptr, problem.out}}, {}, input.dtype});
  return info;
}

CallInfo run(const CudaCall& call, const MlaExpandProblem& problem) {
  cuda::Gpu gpu(call);
  const DType type = problem.k_up.dtype;
  cuda::Scratch size;
  size.rows(type, problem.tokens, problem.kv_rank());
  const CallInfo info{cuda::name_for(gpu, "mla_expand", {problem.k_up, problem.v_up}),
                      cuda::Gpu::workspace_bytes(size.bytes())};
  if (call.context.stage != Stage::kRun || problem.tokens == 0) return info;
  const Matrix latents = cuda::Scratch(gpu.workspace(size.bytes())).rows(type, problem.tokens, problem.kv_rank()).rows;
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
