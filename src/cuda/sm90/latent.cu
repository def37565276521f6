// MLA on Hopper, dense or sparse: 64 query rows against keys of 512 or 576 channels, whose first 512 are the values.
//
// The sums of 64 rows take half of the register file, so the work is divided by stage and not by row:
//
//   warpgroup 3      gathers, and decodes, 64 keys into one of two tiles
//   warpgroup 2      multiplies q with them and does the softmax; the weights replace the tile's ninth block
//   warpgroups 0, 1  add the weighted values to 256 channels each, and free the tile
#include "cuda/attention/output.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/sm90/decoding_loader.cuh"
#include "cuda/sm90/kernels.h"

namespace attnkit::cuda::sm90 {
namespace {

constexpr int kRows = 64;
constexpr int kKeys = 64;
constexpr int kStages = 2;
constexpr int kBlockBytes = kKeys * 128;
constexpr int kWeightsAt = 8 * kBlockBytes;
constexpr int kThreads = 4 * kGroupThreads;
constexpr int kScorerBarrier = 2;

template <DType kType, int kWidth, bool kDecodes>
struct Latent {
  using Unit = cuda::Unit<kRows, kKeys>;
  using Copier = TileCopier<kKeys>;

  char queries[kRows * kWidth * 2];
  char tiles[kStages][9 * kBlockBytes];
  uint32_t present[kStages][kKeys / 32];
  float rescales[kStages][kRows];
  float factors[2][kRows];  // by unit
  Channel<1> query_channel;
  Channel<kStages> tile_channel;  // filled for the scorer, and freed by the summers
  ptx::Barrier weighed[kStages];
  ptx::Barrier finished[2];
  UnitQueue<Unit> queue;
  LoaderSlots<kKeys> slots;

  __device__ __forceinline__ void init() {
    query_channel.init_for_copies(kGroupWarps);
    tile_channel.init(kDecodes ? kGroupWarps : 2 * kGroupThreads, 2 * kGroupWarps);
    for (ptx::Barrier& barrier : weighed) barrier.init(kGroupWarps);
    for (ptx::Barrier& barrier : finished) barrier.init(kGroupWarps);
    queue.init(3 * kGroupWarps);
  }

  __device__ __forceinline__ static const CacheRows& keys_of(const AttentionProblem& p, const Unit& unit, int tile) {
    return p.streams[warp_uniform(unit.place(tile).stream)].keys;
  }

  // Finds a tile's slots and calls its rows to the L2 cache.
  __device__ __forceinline__ void look_ahead(const Launch& launch, const Unit& unit, int tile) {
    if (tile >= unit.tiles) return;
    const AttentionProblem& p = launch.problem;
    const int thread = thread_in_group();
    const Slot slot = slots.reach(p, unit, tile)[thread % kKeys];
    const CacheRows& keys = keys_of(p, unit, tile);
    if (launch.tune & 1) return;
    if (thread < kKeys) {
      prefetch_row(keys.main, slot, unit.kv_head);
    } else {
      prefetch_row(keys.rope, slot, unit.kv_head);
      if (kDecodes && slot && keys.main.scales)
        ptx::prefetch_l2(keys.main.scales.at(slot.page, slot.offset, unit.kv_head));
    }
  }

  __device__ __forceinline__ void load_queries(const AttentionProblem& p, const Unit& unit, unsigned use) {
    query_channel.wait_free(use);
    TileCopier<kRows>::copy_queries<kWidth>(p, unit, queries);
    query_channel.publish_copies(use);
  }

  __device__ __forceinline__ void copy_tiles(const Launch& launch, const Unit& unit, unsigned query_use, unsigned use) {
    const AttentionProblem& p = launch.problem;
    for (int tile = 0; tile < unit.tiles; ++tile, ++use) {
      tile_channel.wait_free(use);
      Copier::copy_keys<kWidth>(keys_of(p, unit, tile), unit.kv_head, slots.of(tile), tiles[use % kStages]);
      slots.copy_present(tile, present[use % kStages]);
      tile_channel.publish_copies(use);
      if (tile == 0 && query_use > 0) load_queries(p, unit, query_use);
      look_ahead(launch, unit, tile + 1);
    }
  }

  // A thread decodes four rows of each tile, and always has the next two on their way.
  __device__ __forceinline__ void decode_tiles(const Launch& launch, const Unit& unit, unsigned query_use,
                                               unsigned use) {
    const AttentionProblem& p = launch.problem;
    const int thread = thread_in_group();
    RowInFlight<kType, kWidth, kBlockBytes> rows[2];
    const auto fetch = [&](int tile, int pass, auto& row) {
      row.fetch(keys_of(p, unit, tile), slots.of(tile)[pass * Copier::kRowStep + thread / 8], unit.kv_head, thread % 8);
    };
    fetch(0, 0, rows[0]);
    fetch(0, 1, rows[1]);
    look_ahead(launch, unit, 1);
    for (int tile = 0; tile < unit.tiles; ++tile, ++use) {
      look_ahead(launch, unit, tile + 2);
      const CacheRows& keys = keys_of(p, unit, tile);
      char* to = tiles[use % kStages] + swizzled(thread / 8, thread % 8);
      tile_channel.wait_free(use);
#pragma unroll 1
      for (int pair = 0; pair < 2; ++pair) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          rows[i].store(keys, to + (2 * pair + i) * Copier::kRowStep * 128);
          if (tile + pair < unit.tiles) fetch(tile + pair, 2 - 2 * pair + i, rows[i]);
        }
      }
      slots.copy_present(tile, present[use % kStages]);
      tile_channel.full(use).arrive_warp();
      if (tile == 0 && query_use > 0) load_queries(p, unit, query_use);
    }
  }

  // The first unit's queries go first. Later ones must wait for the scorer, so their first tile overtakes them.
  __device__ __forceinline__ void load(const Launch& launch) {
    unsigned query_use = 0;
    unsigned use = 0;
    queue.produce(launch, [&](const Unit& unit) {
      if (query_use == 0) {
        load_queries(launch.problem, unit, 0);
      } else {
        prefetch_queries(launch.problem, unit);
      }
      look_ahead(launch, unit, 0);
      if constexpr (kDecodes) {
        decode_tiles(launch, unit, query_use, use);
      } else {
        copy_tiles(launch, unit, query_use, use);
      }
      ++query_use;
      use += unit.tiles;
    });
  }

  __device__ __forceinline__ void score(const Launch& launch) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    const int first_row = static_cast<int>(threadIdx.x % kGroupThreads / 32 * 16);
    unsigned query_use = 0;
    unsigned use = 0;
    queue.consume([&](const Unit& unit, unsigned unit_use) {
      const int count = warp_uniform(unit.tiles);
      Softmax softmax;
      if (count > 0) query_channel.wait_full(query_use);
      for (int tile = 0; tile < count; ++tile, ++use) {
        const unsigned stage = use % kStages;
        const uint32_t keys = ptx::shared_address(tiles[stage]);
        float s[kKeys / 8][4];
        tile_channel.wait_for_copies(use);
        start_scores<kType, kWidth, kRows * 128>(s, ptx::shared_address(queries), keys);
        ptx::wait_products<0>();
        ptx::pin(s);
        if (tile == count - 1) query_channel.release(query_use++);

        float rescale[2];
        mask_scores(unit, tile, present[stage], first_row, s);
        softmax.update<false>(launch, s, rescale);
        if (lane % 4 < 2)
          rescales[stage][first_row + lane / 4 + lane % 4 * 8] = lane % 4 == 0 ? rescale[0] : rescale[1];
        if (kWidth > 512) ptx::sync_threads(kScorerBarrier, kGroupThreads);  // every warp has read the ninth block
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) {
          uint32_t weights[4];
          pack_weights<kType>(weights, s[2 * step], s[2 * step + 1]);
          ptx::store_matrices(keys + kWeightsAt + swizzled(first_row + lane % 16, 2 * step + lane / 16), weights);
        }
        ptx::fence_shared_for_wgmma();
        weighed[stage].arrive_warp();
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int r = first_row + 8 * half + lane / 4;
        const float factor = softmax.finish(launch, unit, r, half, true);
        if (lane % 4 == 0) factors[unit_use % 2][r] = factor;
      }
      finished[unit_use % 2].arrive_warp();
    });
  }

  __device__ __forceinline__ void sum(const Launch& launch, int group) {
    const auto own_row = [] { return thread_in_group() / 32 * 16 + lane_index() / 4; };
    unsigned use = 0;
    queue.consume([&](const Unit& unit, unsigned unit_use) {
      const int count = warp_uniform(unit.tiles);
      const int r = own_row();
      // In halves: no one instruction may use more registers than the 128 that a thread starts with.
      float low[16][4] = {};
      float high[16][4] = {};
      for (int tile = 0; tile < count; ++tile, ++use) {
        const unsigned stage = use % kStages;
        const uint32_t keys = ptx::shared_address(tiles[stage]);
        weighed[stage].wait(static_cast<int>(use / kStages));
        if (tile > 0) {
          const float rescale[2] = {rescales[stage][r], rescales[stage][r + 8]};
          rescale_sums(low, rescale);
          rescale_sums(high, rescale);
        }
        const uint64_t weights = ptx::describe_matrix(keys + kWeightsAt, kBlockBytes);
        const uint64_t values = ptx::describe_matrix(keys + group * 4 * kBlockBytes, kBlockBytes);
        ptx::pin(low);
        ptx::pin(high);
        ptx::begin_products();
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) {
          ptx::wgmma<kType, true, true>(low, weights + 2 * step, values + 128 * step);
          ptx::wgmma<kType, true, true>(high, weights + 2 * step, values + 128 * step + 2 * kBlockBytes / 16);
        }
        ptx::commit_products();
        ptx::wait_products<0>();
        ptx::pin(low);
        ptx::pin(high);
        tile_channel.release(use);
      }
      finished[unit_use % 2].wait(static_cast<int>(unit_use / 2));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float factor = factors[unit_use % 2][r + 8 * half];
        store_row<kType>(launch, unit, r + 8 * half, half, 256 * group, low, factor);
        store_row<kType>(launch, unit, r + 8 * half, half, 256 * group + 128, high, factor);
      }
    });
  }
};

template <class State>
__global__ void __launch_bounds__(kThreads, 1) latent(const __grid_constant__ Launch launch) {
  auto& state = *reinterpret_cast<State*>(ptx::dynamic_shared());
  if (threadIdx.x == 0) state.init();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (const int group = warpgroup_index(); group == 3) {
    ptx::give_up_registers<120>();
    state.load(launch);
  } else if (group == 2) {
    ptx::give_up_registers<72>();
    state.score(launch);
  } else {
    ptx::claim_registers<160>();
    state.sum(launch, group);
  }
}

template <DType kType, int kWidth, bool kDecodes>
Kernel latent_kernel(const char* name) {
  using State = Latent<kType, kWidth, kDecodes>;
  return hopper_kernel<State>(name, latent<State>, kWidth, 512, false, kRows, kThreads);
}

template <DType kType, bool kDecodes>
std::span<const Kernel> kernels_of() {
  static const Kernel kKernels[] = {
      latent_kernel<kType, 512, kDecodes>(kDecodes ? "wgmma_64x512_fp8" : "wgmma_64x512"),
      latent_kernel<kType, 576, kDecodes>(kDecodes ? "wgmma_64x576_fp8" : "wgmma_64x576")};
  return kKernels;
}

}  // namespace

std::span<const Kernel> latent_kernels(DType type, bool decodes) {
  if (type == DType::kBFloat16)
    return decodes ? kernels_of<DType::kBFloat16, true>() : kernels_of<DType::kBFloat16, false>();
  return decodes ? kernels_of<DType::kFloat16, true>() : kernels_of<DType::kFloat16, false>();
}

}  // namespace attnkit::cuda::sm90
