// merge_attention. Lanes of one warp share a row, so that they have all read its LSEs before one of them overwrites
// the first part's. Parts are added in their order, and two are loaded at a time to keep memory busy.
#include <algorithm>
#include <bit>

#include "core/merge_problem.h"
#include "cuda/runtime/chunks.cuh"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPartsInFlight = 2;

// With kType, every part has that type and consists of aligned vectors.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 4) merge_parts(const __grid_constant__ MergeProblem p, int lane_shift) {
  const int64_t rows = int64_t{p.requests} * p.tokens * p.heads;
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> lane_shift;
  const auto lane = static_cast<int>(threadIdx.x & ((1 << lane_shift) - 1));
  const auto quotient = [&](int64_t x, uint32_t by) { return x >> 32 ? x / by : static_cast<uint32_t>(x) / by; };
  const int64_t flat_token = quotient(row, p.heads);
  const auto request = static_cast<int>(quotient(flat_token, p.tokens));
  const auto token = static_cast<int>(flat_token - int64_t{request} * p.tokens);
  const auto head = static_cast<int>(row - flat_token * p.heads);
  ptx::wait_for_previous_kernel();

  float lse = 0;
  for (int c = lane * kChunk; row < rows && c < p.width; c += kChunk << lane_shift) {
    const int count = min_of(p.width - c, kChunk);
    float top = -kInfinity;
    float sum = 0;
    Chunk merged{};
    for (int first = 0; first < p.parts; first += kPartsInFlight) {
      float lses[kPartsInFlight];
      Chunk values[kPartsInFlight];
      float new_top = top;
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        const int part = min_of(first + i, p.parts - 1);
        const View& view = p.outs[part];
        lses[i] = first + i < p.parts ? p.part_lse(part, request, token, head) : -kInfinity;
        if constexpr (kType == DType::kNone) {
          values[i] = load_strided(view.at(request, token, head, c), view.stride[3], view.dtype, count);
        } else {
          values[i] = load_vector<kType>(view.at(request, token, head, c));
        }
        new_top = fmaxf(new_top, lses[i]);
      }
      const float rescale = new_top == top ? 1 : expf(top - new_top);
      top = new_top;
      sum *= rescale;
#pragma unroll
      for (float& x : merged.x) x *= rescale;
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        if (lses[i] == -kInfinity) continue;  // whatever its values are
        const float weight = expf(lses[i] - top);
        sum += weight;
#pragma unroll
        for (int j = 0; j < kChunk; ++j) merged.x[j] = fmaf(weight, values[i].x[j], merged.x[j]);
      }
    }
    const float factor = sum == 0 ? 0 : 1 / sum;
#pragma unroll
    for (float& x : merged.x) x *= factor;
    store_strided(p.out.at(request, token, head, c), p.out.stride[3], p.out.dtype, count, merged);
    lse = top + logf(sum);
  }
  __syncwarp();
  if (p.lse && row < rows && lane == 0) *p.lse.at<float>(request, token, head) = lse;
}

auto pick_kernel(const MergeProblem& problem) {
  const DType dtype = problem.outs[0].dtype;
  const bool vectors = std::all_of(problem.outs, problem.outs + problem.parts, [&](const View& view) {
    const int64_t offsets = reinterpret_cast<intptr_t>(view.data) | view.stride[0] | view.stride[1] | view.stride[2];
    return view.dtype == dtype && view.stride[3] == size_of(dtype) && offsets % 16 == 0;
  });
  if (!vectors || problem.width % kChunk != 0) return merge_parts<DType::kNone>;
  if (dtype == DType::kFloat32) return merge_parts<DType::kFloat32>;
  return dtype == DType::kFloat16 ? merge_parts<DType::kFloat16> : merge_parts<DType::kBFloat16>;
}

}  // namespace
}  // namespace attnkit::cuda

namespace attnkit {

CallInfo run(const CudaCall& call, const MergeProblem& problem) {
  const cuda::Gpu gpu(call);
  const unsigned chunks = ceil_div(problem.width, cuda::kChunk);
  const int lane_shift = min_of<int>(std::bit_width(chunks - 1), 5);
  const int64_t rows = int64_t{problem.requests} * problem.tokens * problem.heads;
  const int64_t blocks = ceil_div(rows, cuda::kThreads >> lane_shift);
  if (blocks >> 31) call.fail("out", "has more rows than a GPU can hold");
  if (call.context.stage == Stage::kRun) {
    gpu.launch(cuda::pick_kernel(problem), {.blocks = dim3(blocks), .threads = cuda::kThreads, .overlap = true},
               problem, lane_shift);
  }
  return {gpu.kernel_name("merge")};
}

}  // namespace attnkit
