// Prefill on Hopper, for heads of up to 256 channels.
//
// The tensor cores are the limit, so the aim is that they never wait for a softmax. Two warpgroups take 64 query rows
// each. Each starts the scores of one tile together with the values of the tile before, and does its softmax while
// those run; and the two take turns, so that one's products fall into the other's softmax. A third warpgroup loads.
#include "cuda/attention/output.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/pipeline.cuh"

namespace attnkit::cuda::sm90 {
namespace {

constexpr int kRows = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kFirstTurnBarrier = 2;

template <DType kType, int kKeyWidth, int kValueWidth>
struct Prefill {
  static constexpr int kKeys = kValueWidth > 128 ? 64 : 128;
  static constexpr int kStages = 2;
  using Unit = cuda::Unit<kRows, kKeys>;

  char queries[kRows * kKeyWidth * 2];
  char keys[kStages][kKeys * kKeyWidth * 2];
  char values[kStages][kKeys * kValueWidth * 2];
  uint32_t present[kStages][kKeys / 32];
  Channel<1> query_channel;
  Channel<kStages> key_channel;
  Channel<kStages> value_channel;
  UnitQueue<Unit> queue;
  LoaderSlots<kKeys> slots;

  __device__ __forceinline__ void init() {
    query_channel.init_for_copies(2 * kGroupWarps);
    key_channel.init_for_copies(2 * kGroupWarps);
    value_channel.init_for_copies(2 * kGroupWarps);
    queue.init(2 * kGroupWarps);
  }

  // In the order of use: the keys run one tile ahead of the values.
  __device__ __forceinline__ void load(const Launch& launch) {
    const AttentionProblem& p = launch.problem;
    const Stream& stream = p.streams[0];
    unsigned query_use = 0;
    unsigned use = 0;
    queue.produce(launch, [&](const Unit& unit) {
      prefetch_queries(p, unit);
      slots.reach(p, unit, 0);
      for (int tile = 0; tile <= unit.tiles; ++tile) {
        if (tile < unit.tiles) {
          const unsigned stage = (use + tile) % kStages;
          key_channel.wait_free(use + tile);
          TileCopier<kKeys>::template copy_keys<kKeyWidth>(stream.keys, unit.kv_head, slots.of(tile), keys[stage]);
          slots.copy_present(tile, present[stage]);
          key_channel.publish_copies(use + tile);
        }
        if (tile == 0) {
          query_channel.wait_free(query_use);
          TileCopier<kRows>::copy_queries<kKeyWidth>(p, unit, queries);
          query_channel.publish_copies(query_use++);
        } else {
          const unsigned previous = use + tile - 1;
          value_channel.wait_free(previous);
          TileCopier<kKeys>::template copy_part<kValueWidth>(stream.values, unit.kv_head, slots.of(tile - 1),
                                                             values[previous % kStages]);
          value_channel.publish_copies(previous);
        }
        if (tile + 1 < unit.tiles) slots.reach(p, unit, tile + 1);
      }
      use += unit.tiles;
    });
  }

  __device__ __forceinline__ void compute(const Launch& launch, int group) {
    const auto take_turn = [&] { ptx::sync_threads(kFirstTurnBarrier + group, 2 * kGroupThreads); };
    const auto pass_turn = [&] { ptx::arrive_threads(kFirstTurnBarrier + 1 - group, 2 * kGroupThreads); };
    if (group == 1) pass_turn();

    const int first_row = 64 * group + static_cast<int>(threadIdx.x) % kGroupThreads / 32 * 16;
    const uint32_t own_queries = ptx::shared_address(queries) + group * 64 * 128;
    unsigned query_use = 0;
    unsigned use = 0;
    queue.consume([&](const Unit& unit, unsigned) {
      const int tiles = warp_uniform(unit.tiles);
      float o[kValueWidth / 8][4] = {};
      float s[kKeys / 8][4];
      uint32_t weights[kKeys / 16][4];
      float rescale[2];
      Softmax softmax;

      const auto start_keys = [&] {
        take_turn();
        start_scores<kType, kKeyWidth, kRows * 128>(s, own_queries, ptx::shared_address(keys[use % kStages]));
      };
      const auto start_values = [&](unsigned value_use) {
        const uint64_t b = ptx::describe_matrix(ptx::shared_address(values[value_use % kStages]), kKeys * 128);
        ptx::pin(o);
        ptx::pin(weights);
        ptx::begin_products();
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) ptx::wgmma<kType, true, true>(o, weights[step], b + step * 128);
        ptx::commit_products();
      };
      const auto finish_values = [&](unsigned value_use) {
        ptx::wait_products<0>();
        ptx::pin(o);
        value_channel.release(value_use);
      };
      const auto weigh = [&](int tile) {
        ptx::pin(s);
        if (tile == tiles - 1) query_channel.release(query_use++);
        mask_scores(unit, tile, present[use % kStages], first_row, s);
        key_channel.release(use++);
        softmax.update<false>(launch, s, rescale);
        // This wait also ends a basic block, without which ptxas moves the wait for the values above the softmax.
        ptx::pin(s);
        if (tile + 1 < tiles) key_channel.wait_full(use);
      };
      const auto pack = [&] {
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) pack_weights<kType>(weights[step], s[2 * step], s[2 * step + 1]);
      };

      if (tiles > 0) {
        query_channel.wait_full(query_use);
        key_channel.wait_for_copies(use);
        start_keys();
        pass_turn();
        ptx::wait_products<0>();
        weigh(0);
        pack();
        for (int tile = 1; tile < tiles; ++tile) {
          value_channel.wait_for_copies(use - 1);
          start_keys();
          start_values(use - 1);
          pass_turn();
          ptx::wait_products<1>();
          weigh(tile);
          finish_values(use - 2);
          rescale_sums(o, rescale);
          pack();
        }
        value_channel.wait_for_copies(use - 1);
        start_values(use - 1);
        finish_values(use - 1);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int r = first_row + 8 * half + lane_index() / 4;
        store_row<kType>(launch, unit, r, half, 0, o, softmax.finish(launch, unit, r, half, true));
      }
    });
    if (group == 0) take_turn();  // the one that the other passed last
  }
};

template <class State>
__global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Launch launch) {
  auto& state = *reinterpret_cast<State*>(ptx::dynamic_shared());
  if (threadIdx.x == 0) state.init();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (const int group = warpgroup_index(); group == 2) {
    ptx::give_up_registers<72>();
    state.load(launch);
  } else {
    ptx::claim_registers<216>();
    state.compute(launch, group);
  }
}

template <DType kType, int kKeyWidth, int kValueWidth>
Kernel prefill_kernel(const char* name) {
  using State = Prefill<kType, kKeyWidth, kValueWidth>;
  return hopper_kernel<State>(name, prefill<State>, kKeyWidth, kValueWidth, true, kRows, kThreads);
}

template <DType kType>
std::span<const Kernel> kernels_of() {
  static const Kernel kKernels[] = {
      prefill_kernel<kType, 64, 64>("wgmma_128x64"), prefill_kernel<kType, 128, 128>("wgmma_128x128"),
      prefill_kernel<kType, 192, 128>("wgmma_128x192"), prefill_kernel<kType, 256, 256>("wgmma_128x256")};
  return kKernels;
}

}  // namespace

std::span<const Kernel> prefill_kernels(DType type) {
  return type == DType::kBFloat16 ? kernels_of<DType::kBFloat16>() : kernels_of<DType::kFloat16>();
}

}  // namespace attnkit::cuda::sm90
