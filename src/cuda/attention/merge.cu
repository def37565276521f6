// After the attention kernel: merges the splits of each split item in a fixed order, and clears rows of padding.
#include "cuda/attention/unit.cuh"
#include "cuda/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLoadsInFlight = 8;

// A warp merges 4 * kChannelLanes channels of one row. Its other lanes share out the splits.
template <int kChannelLanes>
__device__ __forceinline__ void merge_row(const Launch& launch, const Item& item, int r, int chunk) {
  constexpr int kSplitLanes = 32 / kChannelLanes;
  const AttentionProblem& p = launch.problem;
  const int channel = 4 * (chunk * kChannelLanes + lane_index() % kChannelLanes);
  const bool inside = channel < p.value_width;
  const int block_rows = launch.schedule.block_rows;
  const int64_t first_row = item.first_partial * block_rows + r;

  float top = -kInfinity;
  float sum = 0;
  float o[4] = {};
  const auto raise_to = [&](float new_top) {
    const float rescale = new_top == top ? 1 : ptx::exp2((top - new_top) * kLog2E);
    top = new_top;
    sum *= rescale;
    for (float& x : o) x *= rescale;
  };
  for (int first = lane_index() / kChannelLanes; first < item.splits; first += kLoadsInFlight * kSplitLanes) {
    PartialTotal totals[kLoadsInFlight];
    float4 values[kLoadsInFlight];
    float new_top = top;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int split = first + i * kSplitLanes;
      const int64_t row = first_row + split * block_rows;
      totals[i] = split < item.splits ? launch.partial_totals[row] : PartialTotal{-kInfinity, 0};
      values[i] = split < item.splits && inside
                      ? *reinterpret_cast<const float4*>(launch.partial_values + row * launch.partial_width + channel)
                      : make_float4(0, 0, 0, 0);
    }
#pragma unroll
    for (const PartialTotal& total : totals) new_top = fmaxf(new_top, total.max);
    raise_to(new_top);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float weight = totals[i].max == top ? 1 : ptx::exp2((totals[i].max - top) * kLog2E);
      sum = fmaf(weight, totals[i].sum, sum);
      o[0] = fmaf(weight, values[i].x, o[0]);
      o[1] = fmaf(weight, values[i].y, o[1]);
      o[2] = fmaf(weight, values[i].z, o[2]);
      o[3] = fmaf(weight, values[i].w, o[3]);
    }
  }
#pragma unroll
  for (int distance = kChannelLanes; distance < 32; distance *= 2) {
    raise_to(fmaxf(top, __shfl_xor_sync(kWholeWarp, top, distance)));
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    for (float& x : o) x += __shfl_xor_sync(kWholeWarp, x, distance);
  }
  if (!inside || lane_index() >= kChannelLanes) return;

  const QueryRow row = item.row(p, r);
  const float factor = p.finish(row, {top, sum}, top, channel == 0);
  char* to = p.out.at(row.request, row.token, row.head, channel);
  for (float& x : o) x *= factor;
  if (!launch.vector_out) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < p.value_width) store_float(to + i * p.out.stride[3], p.out.dtype, o[i]);
    }
  } else if (p.out.dtype == DType::kBFloat16) {
    *reinterpret_cast<uint2*>(to) =
        make_uint2(ptx::make_pair<DType::kBFloat16>(o[0], o[1]), ptx::make_pair<DType::kBFloat16>(o[2], o[3]));
  } else {
    *reinterpret_cast<uint2*>(to) =
        make_uint2(ptx::make_pair<DType::kFloat16>(o[0], o[1]), ptx::make_pair<DType::kFloat16>(o[2], o[3]));
  }
}

__device__ __forceinline__ void clear_padding(const AttentionProblem& p, int warp, int warps) {
  const Tokens& queries = p.queries;
  // Without lengths, only the last request can have padding.
  const int candidates = queries.lens ? queries.requests : queries.offsets ? 1 : 0;
  if (candidates == 0) return;
  const int parts = max_of(warps / candidates, 1);
  for (int task = warp; task < candidates * parts; task += warps) {
    const int request = queries.requests - 1 - task / parts;
    const TokenSpan span = queries.span(request);
    for (int64_t i = int64_t{span.used} * p.heads + task % parts; i < int64_t{span.owned} * p.heads; i += parts) {
      const QueryRow row{request, span.first + static_cast<int>(i / p.heads), static_cast<int>(i % p.heads)};
      for (int c = lane_index(); c < p.value_width; c += 32)
        store_float(p.out.at(request, row.token, row.head, c), p.out.dtype, 0);
      if (lane_index() == 0) p.store_statistics(row, -kInfinity, -kInfinity);
    }
  }
}

// The attention kernel lets this one start only after all earlier work is done, so plans and lengths can be read
// before waiting for it.
template <int kChannelLanes>
__global__ void __launch_bounds__(32 * kWarps) merge(const __grid_constant__ Launch launch, int item_rows) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  const auto warp = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  const auto warps = static_cast<int>(gridDim.x * kWarps);
  clear_padding(p, warp, warps);

  int split_items = schedule.splits > 1 ? p.queries.requests * schedule.blocks * p.kv_heads : 0;
  if (schedule.plan)
    split_items = clamp_to(schedule.plan[p.queries.requests].first_split_item, 0, schedule.max_partials);
  const int chunks = ceil_div(p.value_width, 4 * kChannelLanes);
  const int tasks_per_item = item_rows * chunks;
  // A warp keeps to one item, which it has to find only once.
  const int warps_per_item = clamp_to(warps / max_of(split_items, 1), 1, tasks_per_item);
  for (int share = warp; share < split_items * warps_per_item; share += warps) {
    const int index = share / warps_per_item;
    const RequestWork work = find_work(launch, &PlanEntry::first_split_item, index);
    const Item item = work.item(launch, static_cast<int>(static_cast<unsigned>(index) - work.entry.first_split_item));
    ptx::wait_for_previous_kernel();
    if (item.splits == 1) continue;
    for (int task = share % warps_per_item; task < item.rows * chunks; task += warps_per_item) {
      merge_row<kChannelLanes>(launch, item, task / chunks, task % chunks);
    }
  }
  // What follows this kernel in the stream waits for it alone.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

}  // namespace

void launch_merge(const Gpu& gpu, const Launch& launch, int64_t items) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  const int64_t tokens = p.tokens_share_keys() ? p.queries.extent : 1;
  const auto item_rows = static_cast<int>(min_of<int64_t>(tokens * p.group(), schedule.block_rows));
  const int64_t likely_splits = schedule.plan ? schedule.workers / items : schedule.splits;
  const bool many_splits = likely_splits > 2 * kLoadsInFlight;
  const int64_t tasks = items * item_rows * ceil_div(p.value_width, many_splits ? 16 : 128);
  const int blocks_each = schedule.plan && items >= schedule.workers ? 2 : 8;
  const auto blocks =
      static_cast<unsigned>(min_of<int64_t>(ceil_div(tasks, kWarps), int64_t{blocks_each} * gpu.multiprocessors()));
  gpu.launch(many_splits ? merge<4> : merge<32>, {.blocks = dim3(blocks), .threads = 32 * kWarps, .overlap = true},
             launch, item_rows);
}

}  // namespace attnkit::cuda
