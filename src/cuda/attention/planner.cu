// Plans on the device, so that lengths never come to the host. One block adds up the batch's work, tries a chunk size
// in each lane, and writes the plan for the best.
#include "cuda/attention/unit.cuh"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kMostWarps = 16;
static_assert(kChunkCandidates == 32, "a candidate to a lane");

__device__ RequestLoad measure(const Launch& launch, int request) {
  const AttentionProblem& p = launch.problem;
  if (request >= p.queries.requests) return {};
  const TokenSpan queries = p.queries.span(request);
  if (queries.used == 0) return {};
  RequestLoad load{launch.schedule.blocks_for(queries.used) * p.kv_heads};
  for (int s = 0; s < p.stream_count; ++s) {
    const Stream& stream = p.streams[s];
    const int distinct_heads = stream.lens.stride[1] != 0 ? p.kv_heads : 1;
    int longest = 0;
    for (int kv_head = 0; kv_head < distinct_heads; ++kv_head) {
      const KeySpan span = stream.span(request, kv_head);
      const int first = ceil_div(stream.select(span, queries, 0).entries.size(), kStepKeys);
      const int last = ceil_div(stream.select(span, queries, queries.used - 1).entries.size(), kStepKeys);
      longest = max_of(longest, max_of(first, last));
      load.mean += static_cast<float>(first + last) / static_cast<float>(2 * distinct_heads);
    }
    load.longest += longest;
  }
  return load;
}

// Each lane's estimate for the whole batch under its own chunk size.
__device__ Estimate estimate(const Launch& launch, int chunk) {
  __shared__ float by_warp[kMostWarps][32][4];
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int requests = launch.problem.queries.requests;
  Estimate mine;
  for (int first = 32 * warp; first < requests; first += static_cast<int>(blockDim.x)) {
    const RequestLoad load = measure(launch, first + lane_index());
    for (int from = 0; from < min_of(32, requests - first); ++from) {
      mine.add({__shfl_sync(kWholeWarp, load.items, from), __shfl_sync(kWholeWarp, load.longest, from),
                __shfl_sync(kWholeWarp, load.mean, from)},
               chunk);
    }
  }
  memcpy(by_warp[warp][lane_index()], &mine, sizeof mine);
  __syncthreads();
  Estimate all;
  for (unsigned w = 0; w < blockDim.x / 32; ++w) {
    const float* x = by_warp[w][lane_index()];
    all.add({x[0], x[1], x[2], x[3]});
  }
  return all;
}

// The sum of `x` over the threads before this one, on top of `carried`, which then gains the whole block's.
template <class T>
__device__ T running_sum(T x, T& carried) {
  __shared__ T by_warp[kMostWarps];
  T through = x;
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  if (lane_index() == 31) by_warp[threadIdx.x / 32] = through;
  __syncthreads();
  T before = through - x;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) {
    if (warp == threadIdx.x / 32) before += carried;
    carried += by_warp[warp];
  }
  __syncthreads();
  return before;
}

__global__ void __launch_bounds__(32 * kMostWarps) make_plan(const __grid_constant__ Launch launch, PlanEntry* plan) {
  ptx::let_next_kernel_start();
  const int requests = launch.problem.queries.requests;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);

  float own_steps = 0;
  for (int request = thread; request < requests; request += threads) {
    const RequestLoad load = measure(launch, request);
    own_steps += static_cast<float>(load.items) * load.mean;
  }
  float total_steps = 0;
  running_sum(own_steps, total_steps);

  // Positive floats order as their bits do. Of equals, the first candidate wins, which is not to split.
  const int own_chunk = candidate_chunk(lane_index(), total_steps, launch.schedule.workers);
  const int steps = bits_as<int>(estimate(launch, own_chunk).steps(launch.schedule));
  const int best =
      __ffs(static_cast<int>(__ballot_sync(kWholeWarp, steps == __reduce_min_sync(kWholeWarp, steps)))) - 1;
  const int chunk = __shfl_sync(kWholeWarp, own_chunk, best);

  PlanEntry totals{};
  for (int first = 0; first < requests; first += threads) {
    const RequestLoad load = measure(launch, first + thread);
    const int splits = load.splits(chunk);
    const int split_items = splits > 1 ? load.items : 0;
    const PlanEntry entry{running_sum(load.items * splits, totals.first_unit),
                          running_sum(split_items, totals.first_split_item),
                          running_sum(split_items * splits, totals.first_partial), splits};
    if (first + thread < requests) plan[first + thread] = entry;
  }
  if (thread == 0) plan[requests] = totals;
}

}  // namespace

void launch_planner(const Gpu& gpu, const Launch& launch, PlanEntry* plan) {
  const int warps = clamp_to(ceil_div(launch.problem.queries.requests, 32), 1, kMostWarps);
  gpu.launch(make_plan, {.blocks = dim3(1), .threads = 32 * warps}, launch, plan);
}

}  // namespace attnkit::cuda
