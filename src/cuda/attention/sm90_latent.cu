// MLA on Hopper, dense or sparse: 64 query rows against keys of 512 or 576 channels, whose first 512 are the values.
//
// The sums of 64 rows take half of the register file, so the work is divided by stage and not by row:
//
//   warpgroup 3      gathers, and decodes, 64 keys into one of two tiles
//   warpgroup 2      multiplies q with them and does the softmax; the weights replace the tile's ninth block
//   warpgroups 0, 1  add the weighted values of the tile's left and right side to 256 channels each
//
// Were both sides summed at once, the tensor cores would idle during each softmax. So the right side is handed over
// only after the next tile's scores, and fills that gap. Each side is refilled as soon as it is free, and the scores
// begin on the left while the right is still on its way.
#include "cuda/attention/output.cuh"
#include "cuda/attention/sm90_decoding_loader.cuh"
#include "cuda/attention/sm90_kernels.h"
#include "cuda/attention/softmax.cuh"

namespace attnkit::cuda::sm90 {
namespace {

constexpr int kRows = 64;
constexpr int kKeys = 64;
constexpr int kBlockBytes = kKeys * 128;
constexpr int kLeftBlocks = 4;
constexpr int kWeightsAt = 8 * kBlockBytes;
constexpr int kThreads = 4 * kGroupThreads;
constexpr int kScorerBarrier = 1;

enum Side : uint8_t { kLeft, kRight };

template <DType kType, int kWidth, bool kDecodes>
struct Latent {
  using Unit = cuda::Unit<kRows, kKeys>;
  using Copier = TileCopier<kKeys>;
  static constexpr int kBlocks = kWidth / 64;
  static constexpr int kLastBlockAt = (kBlocks - 1) * kBlockBytes;

  // Shared memory's bandwidth is scarcer than the tensor cores', so the registers that no decoder needs hold some of q.
  static constexpr bool kHoldsLeft = !kDecodes;
  static constexpr bool kStaggers = !kDecodes;  // a decoder fills both sides at once, so it wants both back early

  // For each thread. A multiprocessor has 512 for one thread of each warpgroup, and all start with 128.
  static constexpr int kSummerRegisters = 160;
  static constexpr int kScorerRegisters = kHoldsLeft ? 136 : 72;
  static constexpr int kLoaderRegisters = 512 - 2 * kSummerRegisters - kScorerRegisters;

  char queries[kRows * kWidth * 2];
  char tiles[kStages][9 * kBlockBytes];
  Itinerary<kRows, kKeys> itinerary;
  float2 rescales[kStages][kRows / 2];  // a lane's two rows
  float2 factors[2][kRows / 2];         // by unit
  Channel<1> query_channel;
  Channel<kStages> sides[2];  // filled for the scorer, and freed by the summers
  ptx::Barrier weighed[2][kStages];
  ptx::Barrier finished[2];

  __device__ __forceinline__ void init() {
    query_channel.init(kCopyThreads, kGroupWarps);
    sides[kLeft].init(kDecodes ? kCopyWarps : kCopyThreads, kGroupWarps);
    sides[kRight].init(kCopyThreads, 2 * kGroupWarps);  // both summers read the weights
    for (int i = 0; i < 2 * kStages; ++i) weighed[i / kStages][i % kStages].init(kGroupWarps);
    for (ptx::Barrier& barrier : finished) barrier.init(kGroupWarps);
    itinerary.init(3 * kGroupWarps);
  }

  __device__ __forceinline__ void load_queries(const AttentionProblem& p, const Unit& unit, unsigned use) {
    query_channel.wait_free(use);
    TileCopier<kRows>::copy_queries<kBlocks>(p, unit, queries);
    query_channel.publish_copies(use);
  }

  __device__ __forceinline__ void prefetch(const Launch& launch, const Unit& unit, int tile, unsigned use) {
    if (!launch.streams_keys || tile >= unit.tiles) return;
    const Slot* slots = itinerary.wait_for_slots(use);
    const PartChunks* parts = launch.chunks[warp_uniform(unit.stream_of(tile))];
#pragma unroll 1
    for (int which = kKeyMain; which <= kKeyRope; ++which) Copier::prefetch(parts[which], unit.kv_head, slots);
  }

  __device__ __forceinline__ void copy_tiles(const Launch& launch, const Unit& unit, unsigned query_use, unsigned use) {
    for (int tile = 0; tile < unit.tiles; ++tile, ++use) {
      const PartChunks* parts = launch.chunks[warp_uniform(unit.stream_of(tile))];
      const Slot* slots = itinerary.wait_for_slots(use);
      const char* to = tiles[use % kStages];
      const bool has_rope = parts[kKeyRope].count > 0;
      const Copier main(parts[kKeyMain], unit.kv_head, slots);
      sides[kLeft].wait_free(use);
      main.copy<0, kLeftBlocks>(to);
      sides[kLeft].publish_copies(use);
      itinerary.stage_returned(use);
      if (tile == 0 && query_use > 0) load_queries(launch.problem, unit, query_use);
      sides[kRight].wait_free(use);
      main.copy<kLeftBlocks, kBlocks>(to, has_rope);
      if (has_rope) Copier(parts[kKeyRope], unit.kv_head, slots).copy<0, 1>(to + kLastBlockAt);
      sides[kRight].publish_copies(use);
      prefetch(launch, unit, tile + 1, use + 1);
    }
  }

  // Whole rows are decoded, so "left" stands for the codes and "right" for the rotary part, which is only copied. A
  // thread always has its next three rows on their way.
  __device__ __forceinline__ void decode_tiles(const Launch& launch, const Unit& unit, unsigned query_use,
                                               unsigned use) {
    using Decoder = RowDecoder<kType, kWidth, kBlockBytes>;
    constexpr int kAhead = Copier::kPasses / 2;
    const int own_row = Copier::row(0);
    const int passes = warp_uniform(ceil_div(kKeys - own_row, Copier::kPassRows));
    int stream = warp_uniform(unit.stream_of(0));
    Decoder decoder(launch, stream, unit.kv_head);
    typename Decoder::Row rows[kAhead];
    const Slot* slots = itinerary.wait_for_slots(use);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) decoder.fetch(slots[own_row + i * Copier::kPassRows], rows[i]);
    for (int tile = 0; tile < unit.tiles; ++tile, ++use) {
      char* to = tiles[use % kStages];
      prefetch(launch, unit, tile + 1, use + 1);
      sides[kLeft].wait_free(use);
      sides[kRight].wait_free(use);
      itinerary.stage_returned(use);
      const PartChunks& rope = launch.chunks[stream][kKeyRope];
      if (rope.count > 0) Copier(rope, unit.kv_head, slots).copy<0, 1>(to + kLastBlockAt);
      sides[kRight].publish_copies(use);
      const auto format = decoder.format();
#pragma unroll 1
      for (int first = 0; first < Copier::kPasses; first += kAhead) {
        const bool fetches = first == 0 || tile + 1 < unit.tiles;
        if (first > 0 && fetches) {
          slots = itinerary.wait_for_slots(use + 1);
          if (tile + 1 == unit.second_stream_tile) decoder = Decoder(launch, stream = 1, unit.kv_head);
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          const int next = kAhead - first + i;
          const Slot slot = fetches && next < passes ? slots[own_row + next * Copier::kPassRows] : Slot{};
          if (i + 1 < kAhead || first + i < passes)
            Decoder::store(format, rows[i], to, own_row + (first + i) * Copier::kPassRows);
          decoder.fetch(slot, rows[i]);
        }
      }
      ptx::fence_shared_for_wgmma();
      sides[kLeft].full(use).arrive_warp();
      if (tile == 0 && query_use > 0) load_queries(launch.problem, unit, query_use);
    }
  }

  // The first unit's queries go first. Later ones must wait for the scorer, so their first keys overtake them.
  __device__ __forceinline__ void load(const Launch& launch) {
    unsigned query_use = 0;
    unsigned use = 0;
    itinerary.for_each_unit([&](const Unit& unit, unsigned) {
      if (unit.tiles == 0) return;
      if (query_use == 0) load_queries(launch.problem, unit, 0);
      if constexpr (kDecodes) {
        decode_tiles(launch, unit, query_use, use);
      } else {
        copy_tiles(launch, unit, query_use, use);
      }
      ++query_use;
      use += unit.tiles;
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  __device__ __forceinline__ void score(const Launch& launch) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    const int first_row = static_cast<int>(threadIdx.x % kGroupThreads / 32 * 16);
    const int row_pair = first_row / 2 + lane / 4;
    unsigned query_use = 0;
    unsigned use = 0;
    itinerary.for_each_unit([&](const Unit& unit, unsigned unit_use) {
      const int count = warp_uniform(unit.tiles);
      Softmax softmax;
      if (count > 0) query_channel.wait_for_copies(query_use);
      uint32_t held[4 * kLeftBlocks][4];
      if (kHoldsLeft && count > 0) load_fragments(held, ptx::shared_address(queries), kRows * 128);
      for (int tile = 0; tile < count; ++tile, ++use) {
        const unsigned stage = use % kStages;
        const uint32_t keys = ptx::shared_address(tiles[stage]);
        float s[kKeys / 8][4];
        sides[kLeft].wait_for_copies(use);
        if constexpr (kHoldsLeft) {
          start_held_scores<kType>(s, held, keys);
        } else {
          start_scores<kType, 0, kLeftBlocks, kRows * 128>(s, ptx::shared_address(queries), keys);
        }
        sides[kRight].wait_for_copies(use);
        start_scores<kType, kLeftBlocks, kBlocks, kRows * 128>(s, ptx::shared_address(queries), keys);
        const bool masked = !needs_no_mask(itinerary.bits(use));
        ptx::wait_products<0>();
        ptx::pin(s);
        if (kStaggers && tile > 0) weighed[kRight][1 - stage].arrive_warp();
        if (tile == count - 1) query_channel.release(query_use++);

        if (masked) mask_scores(unit, tile, itinerary.bits(use), first_row, s);
        float rescale[2] = {1, 1};
        softmax.raise(launch, s, rescale);
        if (lane % 4 == 0) rescales[stage][row_pair] = make_float2(rescale[0], rescale[1]);
        if (kWidth > 512) ptx::sync_threads(kScorerBarrier, kGroupThreads);  // every warp has read the ninth block
        softmax.weigh<false>(launch, s);
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) {
          uint32_t weights[4];
          pack_weights<kType>(weights, s[2 * step], s[2 * step + 1]);
          ptx::store_matrices(keys + kWeightsAt + swizzled(first_row + lane % 16, 2 * step + lane / 16), weights);
        }
        ptx::fence_shared_for_wgmma();
        weighed[kLeft][stage].arrive_warp();
        if (!kStaggers || tile == count - 1) weighed[kRight][stage].arrive_warp();
      }
      float own[2];
      softmax.finish(launch, unit, first_row, true, own);
      if (lane % 4 == 0) factors[unit_use % 2][row_pair] = make_float2(own[0], own[1]);
      finished[unit_use % 2].arrive_warp();
    });
  }

  __device__ __forceinline__ void sum(const Launch& launch, int side) {
    const auto row_pair = [] { return thread_in_group() / 4; };
    unsigned use = 0;
    itinerary.for_each_unit([&](const Unit& unit, unsigned unit_use) {
      const int count = warp_uniform(unit.tiles);
      float o[32][4] = {};
      // In halves: no one instruction may use more registers than the 128 that a thread starts with.
      auto& halves = reinterpret_cast<float(&)[2][16][4]>(o);
      for (int tile = 0; tile < count; ++tile, ++use) {
        const unsigned stage = use % kStages;
        const uint32_t keys = ptx::shared_address(tiles[stage]);
        const uint64_t weights = ptx::describe_matrix(keys + kWeightsAt, kBlockBytes);
        const uint64_t values = ptx::describe_matrix(keys + side * kLeftBlocks * kBlockBytes, kBlockBytes);
        weighed[side][stage].wait(static_cast<int>(use / kStages));
        const float2 rescale = rescales[stage][row_pair()];
        if (tile > 0 && __any_sync(kWholeWarp, rescale.x != 1 || rescale.y != 1))
          rescale_sums(o, {rescale.x, rescale.y});
        ptx::pin(o);
        ptx::begin_products();
#pragma unroll
        for (int step = 0; step < kKeys / 16; ++step) {
          ptx::wgmma<kType, true, true>(halves[0], weights + 2 * step, values + 128 * step);
          ptx::wgmma<kType, true, true>(halves[1], weights + 2 * step, values + 128 * step + 2 * kBlockBytes / 16);
        }
        ptx::commit_products();
        ptx::wait_products<0>();
        ptx::pin(o);
        if (side == kLeft) sides[kLeft].release(use);
        sides[kRight].release(use);
      }
      finished[unit_use % 2].wait(static_cast<int>(unit_use / 2));
      const float2 factor = factors[unit_use % 2][row_pair()];
      store_rows<kType>(launch, unit, thread_in_group() / 32 * 16, 256 * side, o, {factor.x, factor.y});
    });
  }
};

template <class State>
__global__ void __launch_bounds__(kThreads, 1) latent(const __grid_constant__ Launch launch) {
  auto& state = *reinterpret_cast<State*>(ptx::dynamic_shared());
  prefetch_lookups(launch);
  if (threadIdx.x == 0) state.init();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (const int group = warpgroup_index(); group == 3) {
    ptx::give_up_registers<State::kLoaderRegisters>();
    if (warp_in_group() < kCopyWarps) {
      state.load(launch);
    } else {
      state.itinerary.find(launch);
    }
  } else if (group == 2) {
    if constexpr (State::kHoldsLeft) {
      ptx::claim_registers<State::kScorerRegisters>();
    } else {
      ptx::give_up_registers<State::kScorerRegisters>();
    }
    state.score(launch);
  } else {
    ptx::claim_registers<State::kSummerRegisters>();
    state.sum(launch, group);
  }
}

template <DType kType, int kWidth, bool kDecodes>
Kernel latent_kernel(const char* name) {
  using State = Latent<kType, kWidth, kDecodes>;
  return hopper_kernel<State>(name, latent<State>, kWidth, 512, false, kRows, kThreads,
                              bit(kDecodes ? Feature::kFloat8Keys : Feature::kPlainKeys));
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
