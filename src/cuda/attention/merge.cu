// After the attention kernel: merges the splits of each split item in a fixed order, and clears rows of padding.
#include "cuda/attention/output.cuh"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kWarps = 4;

// A warp merges kChannels channels of one row. If those are too few for its lanes, the lanes share out the splits.
template <int kChannels, int kSplitsInFlight>
class RowMerge {
 public:
  __device__ __forceinline__ explicit RowMerge(int chunk)
      : first_(chunk * kChannels + 4 * (lane_index() % kChannelLanes)) {}

  __device__ __forceinline__ void add_splits(const Launch& launch, const Item& item, int r) {
    const int block_rows = launch.schedule.block_rows;
    for (int first = lane_index() / kChannelLanes; first < item.splits; first += kSplitsInFlight * kSplitLanes) {
      PartialTotal totals[kSplitsInFlight];
      float4 values[kSplitsInFlight][kVectors];
#pragma unroll
      for (int i = 0; i < kSplitsInFlight; ++i) {
        const int split = first + i * kSplitLanes;
        const int row = (item.first_partial + split) * block_rows + r;
        const float* from = launch.partial_values + int64_t{row} * launch.partial_width + first_;
        totals[i] = split < item.splits ? launch.partial_totals[row] : PartialTotal{-kInfinity, 0};
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const bool inside = split < item.splits && first_ + 128 * v < launch.partial_width;
          values[i][v] = inside ? *reinterpret_cast<const float4*>(from + 128 * v) : make_float4(0, 0, 0, 0);
        }
      }
      float top = total_.reference;
#pragma unroll
      for (const PartialTotal& total : totals) top = fmaxf(top, total.reference);
      raise_to(top);
#pragma unroll
      for (int i = 0; i < kSplitsInFlight; ++i) {
        const float weight = weigh(totals[i].reference, top);
        total_.sum = fmaf(weight, totals[i].sum, total_.sum);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const float x[4] = {values[i][v].x, values[i][v].y, values[i][v].z, values[i][v].w};
#pragma unroll
          for (int c = 0; c < 4; ++c) o_[v][c] = fmaf(weight, x[c], o_[v][c]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_lanes() {
    if constexpr (kSplitLanes > 1) {
      float top = total_.reference;
      for (int away = kChannelLanes; away < 32; away *= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, away));
      raise_to(top);
      for (int away = kChannelLanes; away < 32; away *= 2) {
        total_.sum += __shfl_xor_sync(kWholeWarp, total_.sum, away);
        for (float& x : o_[0]) x += __shfl_xor_sync(kWholeWarp, x, away);
      }
    }
  }

  __device__ __forceinline__ void store(const Launch& launch, QueryRow row, float sink) const {
    const AttentionProblem& p = launch.problem;
    if (lane_index() >= kChannelLanes) return;
    const float factor = finish_row(p, row, total_, sink, first_ == 0);
    const int first = first_ / 16 * 16 + first_ % 16 / 2;  // undoes store_partial's order
    char* to = p.out.at(row.request, row.token, row.head, first);
    const auto store_pairs = [&](const auto& store_pair) {
#pragma unroll
      for (int i = 0; i < 2 * kVectors; ++i) {
        const int c = i / 2 * 128 + i % 2 * 8;
        if (first + c < p.value_width) store_pair(c, o_[i / 2][i % 2 * 2] * factor, o_[i / 2][i % 2 * 2 + 1] * factor);
      }
    };
    if (launch.vector_out) {
      const bool bfloat16 = p.out.dtype == DType::kBFloat16;
      store_pairs([&](int c, float x, float y) {
        *reinterpret_cast<uint32_t*>(to + 2 * c) =
            bfloat16 ? ptx::make_pair<DType::kBFloat16>(x, y) : ptx::make_pair<DType::kFloat16>(x, y);
      });
    } else {
      store_pairs([&](int c, float x, float y) {
#pragma unroll 1
        for (int i = 0; i < 2 && first + c + i < p.value_width; ++i)
          store_float(to + (c + i) * p.out.stride[3], p.out.dtype, i == 0 ? x : y);
      });
    }
  }

 private:
  static constexpr int kChannelLanes = min_of(kChannels / 4, 32);
  static constexpr int kSplitLanes = 32 / kChannelLanes;
  static constexpr int kVectors = kChannels / 4 / kChannelLanes;

  __device__ __forceinline__ static float weigh(float reference, float top) {
    return reference == top ? 1 : ptx::exp2((reference - top) * kLog2E);
  }

  __device__ __forceinline__ void raise_to(float top) {
    const float rescale = weigh(total_.reference, top);
    total_ = {top, total_.sum * rescale};
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) o_[i / 4][i % 4] *= rescale;
  }

  int first_;  // of the lane's places in a partial row
  PartialTotal total_{-kInfinity, 0};
  float o_[kVectors][4] = {};
};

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
template <int kChannels, int kSplitsInFlight>
__global__ void __launch_bounds__(32 * kWarps) merge(const __grid_constant__ Launch launch, int item_tasks) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  const auto warp = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  const auto warps = static_cast<int>(gridDim.x * kWarps);

  int split_items = schedule.splits > 1 ? p.queries.requests * schedule.blocks * p.kv_heads : 0;
  if (schedule.plan)
    split_items = clamp_to(schedule.plan[p.queries.requests].first_split_item, 0, schedule.max_partials);
  const int chunks = quotient(p.value_width + kChannels - 1, kChannels);
  for (int task = warp; task < split_items * item_tasks; task += warps) {
    const int index = quotient(task, item_tasks);
    const int own_task = task - index * item_tasks;
    const int r = chunks == 1 ? own_task : quotient(own_task, chunks);
    const RequestWork work = find_work(launch, &PlanEntry::first_split_item, index);
    const Item item = work.item(launch, static_cast<int>(static_cast<unsigned>(index) - work.entry.first_split_item));
    if (item.splits == 1 || r >= item.rows) continue;
    const QueryRow row = item.row(schedule, r);
    const float sink = sink_of(p, row);
    ptx::wait_for_previous_kernel();
    RowMerge<kChannels, kSplitsInFlight> merged(own_task - r * chunks);
    merged.add_splits(launch, item, r);
    merged.add_lanes();
    merged.store(launch, row, sink);
  }
  clear_padding(p, warp, warps);
  // What follows this kernel in the stream waits for it alone.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

}  // namespace

void launch_merge(const Gpu& gpu, const Launch& launch, int64_t items) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  const int tokens = p.tokens_share_keys() ? p.queries.extent : 1;
  const int item_rows = min_of(tokens * p.group(), schedule.block_rows);
  const auto run = [&](auto kernel, int channels) {
    const int item_tasks = item_rows * ceil_div(p.value_width, channels);
    const int blocks_each = schedule.plan && items >= schedule.workers ? 2 : 8;
    const int64_t blocks = min_of(ceil_div(items * item_tasks, kWarps), int64_t{blocks_each} * gpu.multiprocessors());
    gpu.launch(kernel, {.blocks = dim3(blocks), .threads = 32 * kWarps, .overlap = true}, launch, item_tasks);
  };
  // Latency is the limit, so a warp should get all its loads under way in one or two rounds.
  const int64_t likely_splits = schedule.plan ? schedule.workers / items : schedule.splits;
  if (likely_splits <= 4) return run(merge<512, 2>, 512);
  if (likely_splits <= 16) return run(merge<128, 8>, 128);
  run(merge<16, 16>, 16);
}

}  // namespace attnkit::cuda
