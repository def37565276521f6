// Prefill on Hopper, for heads of up to 256 channels.
//
// The tensor cores are the limit, so the aim is that they never wait for a softmax. Two warpgroups take 64 query rows
// each. Each starts the scores of one tile together with the values of the tile before, and does its softmax while
// those run; and the two take turns, so that one's products fall into the other's softmax. A third warpgroup loads.
#include "cuda/attention/output.cuh"
#include "cuda/attention/sm90_kernels.h"
#include "cuda/attention/sm90_pipeline.cuh"
#include "cuda/attention/softmax.cuh"

namespace attnkit::cuda::sm90 {
namespace {

constexpr int kRows = 128;
constexpr int kThreads = 3 * kGroupThreads;
// For each thread. The three warpgroups start with 168 each.
constexpr int kComputerRegisters = 208;
constexpr int kLoaderRegisters = 3 * 168 - 2 * kComputerRegisters;
constexpr int kFirstTurnBarrier = 1;

template <DType kType, int kKeyWidth, int kValueWidth>
struct Prefill {
  static constexpr int kKeys = kValueWidth > 128 ? 64 : 128;
  using Unit = cuda::Unit<kRows, kKeys>;

  char queries[kRows * kKeyWidth * 2];
  char keys[kStages][kKeys * kKeyWidth * 2];
  char values[kStages][kKeys * kValueWidth * 2];
  Itinerary<kRows, kKeys> itinerary;
  Channel<1> query_channel;
  Channel<kStages> key_channel;
  Channel<kStages> value_channel;

  __device__ __forceinline__ void init() {
    query_channel.init(kCopyThreads, 2 * kGroupWarps);
    key_channel.init(kCopyThreads, 2 * kGroupWarps);
    value_channel.init(kCopyThreads, 2 * kGroupWarps);
    itinerary.init(2 * kGroupWarps);
  }

  // In the order of use: the keys run one tile ahead of the values.
  __device__ __forceinline__ void load(const Launch& launch) {
    using Copier = TileCopier<kKeys>;
    const PartChunks* parts = launch.chunks[0];
    unsigned query_use = 0;
    unsigned use = 0;
    itinerary.for_each_unit([&](const Unit& unit, unsigned) {
      const int tiles = unit.tiles;
      if (tiles == 0) return;
      for (int tile = 0; tile <= tiles; ++tile) {
        if (tile < tiles) {
          const Slot* slots = itinerary.wait_for_slots(use + tile);
          const char* to = keys[(use + tile) % kStages];
          const bool has_rope = parts[kKeyRope].count > 0;
          const Copier main(parts[kKeyMain], unit.kv_head, slots);
          key_channel.wait_free(use + tile);
          main.template copy<0, kKeyWidth / 64>(to, has_rope);
          if (has_rope)
            Copier(parts[kKeyRope], unit.kv_head, slots).template copy<0, 1>(to + (kKeyWidth - 64) * 2 * kKeys);
          key_channel.publish_copies(use + tile);
          itinerary.stage_returned(use + tile);
        }
        if (tile == 0) {
          query_channel.wait_free(query_use);
          TileCopier<kRows>::copy_queries<kKeyWidth / 64>(launch.problem, unit, queries);
          query_channel.publish_copies(query_use++);
        } else {
          const unsigned previous = use + tile - 1;
          const Copier rows(parts[kValues], unit.kv_head, itinerary.slots(previous));
          value_channel.wait_free(previous);
          rows.template copy<0, kValueWidth / 64>(values[previous % kStages]);
          value_channel.publish_copies(previous);
        }
      }
      use += tiles;
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  __device__ __forceinline__ void compute(const Launch& launch, int group) {
    const auto take_turn = [&] { ptx::sync_threads(kFirstTurnBarrier + group, 2 * kGroupThreads); };
    const auto pass_turn = [&] { ptx::arrive_threads(kFirstTurnBarrier + 1 - group, 2 * kGroupThreads); };
    if (group == 1) pass_turn();

    const int first_row = 64 * group + static_cast<int>(threadIdx.x) % kGroupThreads / 32 * 16;
    const uint32_t own_queries = ptx::shared_address(queries) + group * 64 * 128;
    unsigned query_use = 0;
    unsigned use = 0;
    itinerary.for_each_unit([&](const Unit& unit, unsigned) {
      const int tiles = warp_uniform(unit.tiles);
      float o[kValueWidth / 8][4] = {};
      float s[kKeys / 8][4];
      uint32_t weights[kKeys / 16][4];
      float rescale[2];
      bool raised = false;
      Softmax softmax;

      const auto start_keys = [&] {
        take_turn();
        start_scores<kType, 0, kKeyWidth / 64, kRows * 128>(s, own_queries, ptx::shared_address(keys[use % kStages]));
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
      const auto weigh = [&](int tile, bool masked) {
        ptx::pin(s);
        if (tile == tiles - 1) query_channel.release(query_use++);
        if (masked) mask_scores(unit, tile, itinerary.bits(use), first_row, s);
        key_channel.release(use++);
        raised = softmax.raise(launch, s, rescale);
        softmax.weigh<false>(launch, s);
        // This wait also ends a basic block, without which ptxas moves the wait for the values above the softmax.
        ptx::pin(s);
        ptx::pin(softmax.sum);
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
        weigh(0, !needs_no_mask(itinerary.bits(use)));
        pack();
        for (int tile = 1; tile < tiles; ++tile) {
          const bool masked = !needs_no_mask(itinerary.bits(use));
          value_channel.wait_for_copies(use - 1);
          start_keys();
          start_values(use - 1);
          pass_turn();
          ptx::wait_products<1>();
          weigh(tile, masked);
          finish_values(use - 2);
          if (raised) rescale_sums(o, rescale);
          pack();
        }
        value_channel.wait_for_copies(use - 1);
        start_values(use - 1);
        finish_values(use - 1);
      }
      float factors[2];
      softmax.finish(launch, unit, first_row, true, factors);
      store_rows<kType>(launch, unit, first_row, 0, o, factors);
    });
    if (group == 0) take_turn();  // the one that the other passed last
  }
};

template <class State>
__global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Launch launch) {
  auto& state = *reinterpret_cast<State*>(ptx::dynamic_shared());
  prefetch_lookups(launch);
  if (threadIdx.x == 0) state.init();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (const int group = warpgroup_index(); group == 2) {
    ptx::give_up_registers<kLoaderRegisters>();
    if (warp_in_group() < kCopyWarps) {
      state.load(launch);
    } else {
      state.itinerary.find(launch);
    }
  } else {
    ptx::claim_registers<kComputerRegisters>();
    state.compute(launch, group);
  }
}

template <DType kType, int kKeyWidth, int kValueWidth>
Kernel prefill_kernel(const char* name) {
  using State = Prefill<kType, kKeyWidth, kValueWidth>;
  return hopper_kernel<State>(name, prefill<State>, kKeyWidth, kValueWidth, true, kRows, kThreads,
                              bit(Feature::kPlainKeys));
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
