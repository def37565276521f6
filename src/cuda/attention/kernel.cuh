// Attention on mma.sync, for every GPU from Ampere on.
//
// A block takes one unit at a time and streams its keys through a ring of tiles. Its warps form a grid. Each row of the
// grid owns some query rows. Where a row's 512 sums would not fit one warp's registers, the columns of the grid share
// out the channels: each warp multiplies its own channels of q and k, the warps add up their parts of the scores, and
// each then repeats the same softmax, so the weights never leave the registers on their way to the values.
#pragma once

#include "cuda/attention/loader.cuh"
#include "cuda/attention/output.cuh"
#include "cuda/attention/softmax.cuh"

namespace attnkit::cuda {

struct TilingChoice {
  int key_width;
  int value_width;
  bool own_values = true;
  int row_warps = 1;
  int row_tiles = 1;  // of 16 rows, per warp
  int channel_warps = 1;
  int keys = 32;         // per tile
  int parked_steps = 0;  // 16-channel steps of a warp's q that wait in shared memory, for want of registers
  int blocks = 1;        // per multiprocessor, at most
  int most_stages = 4;
};

template <TilingChoice kChoice>
struct Tiling {
  static constexpr int kKeyWidth = kChoice.key_width;
  static constexpr int kValueWidth = kChoice.value_width;
  static constexpr bool kOwnValues = kChoice.own_values;
  static constexpr int kRowTiles = kChoice.row_tiles;
  static constexpr int kChannelWarps = kChoice.channel_warps;
  static constexpr int kKeys = kChoice.keys;
  static constexpr int kBlocks = kChoice.blocks;
  static constexpr int kMostStages = kChoice.most_stages;

  static constexpr int kRows = 16 * kRowTiles * kChoice.row_warps;
  static constexpr int kThreads = 32 * kChoice.row_warps * kChannelWarps;
  static constexpr int kSteps = kKeyWidth / 16 / kChannelWarps;
  static constexpr int kHeldSteps = kSteps - kChoice.parked_steps;
  static constexpr int kWarpValues = kValueWidth / kChannelWarps;
  static constexpr int kPitch = 2 * (kKeyWidth + (kOwnValues ? kValueWidth : 0)) + 16;
  static constexpr int kStageBytes = kKeys * kPitch;
  static_assert(kKeyWidth % (16 * kChannelWarps) == 0 && kWarpValues % 16 == 0 && kPitch % 32 == 16);
  static_assert(kChannelWarps == 1 || kRowTiles == 1);

  // Where memory is the limit, it is worth a second barrier to have every stage in flight while waiting for a tile.
  static constexpr bool kRefillsFirst = kRows == 16 || kMostStages == 1;

  // Slots are found a batch at a time, and the ring holds two.
  static constexpr int kBatchTiles = 256 / kKeys;
  static constexpr int kRingTiles = 2 * kBatchTiles;

  using Unit = cuda::Unit<kRows, kKeys>;
};

// The stages follow this in shared memory.
template <class T>
struct BlockState {
  static constexpr int kScoreParts = T::kChannelWarps > 1 ? T::kKeys / 8 * T::kThreads : 1;
  static constexpr int kParked = (T::kSteps - T::kHeldSteps) * T::kRowTiles * T::kThreads;

  float4 score_parts[kScoreParts];     // [group of keys][thread]
  uint4 parked_q[max_of(kParked, 1)];  // [step][row tile][thread]
  SlotRing<T::kKeys, T::kRingTiles> ring;
  typename T::Unit unit;
};

// One warp's share of one unit.
template <DType kType, class T>
class WarpAttention {
 public:
  __device__ __forceinline__ WarpAttention(const Launch& launch, BlockState<T>& state)
      : launch_(launch), state_(state) {}

  __device__ __forceinline__ bool has_rows() const { return first_row() < state_.unit.rows; }

  // Straight from global memory into the layout of mma's left operand.
  __device__ __forceinline__ void load_queries() {
    const AttentionProblem& p = launch_.problem;
    const int first_channel = column() * T::kSteps * 16 + lane_index() % 4 * 2;
#pragma unroll
    for (int m = 0; m < T::kRowTiles; ++m) {
      const char* main[2];
      const char* rope[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const QueryRow row = state_.unit.query_row(first_row() + 16 * m + 8 * half + lane_index() / 4);
        main[half] = p.q.at(row.request, row.token, row.head) + 2 * first_channel;
        rope[half] = p.q_rope.at(row.request, row.token, row.head) + 2 * (first_channel - p.q_width);
      }
#pragma unroll
      for (int step = T::kSteps - 1; step >= 0; --step) {
        uint32_t a[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int c = 16 * step + i / 2 * 8;
          const char* from = (first_channel + c < p.q_width ? main[i % 2] : rope[i % 2]) + 2 * c;
          if (first_channel + c < p.key_width) a[i] = __ldg(reinterpret_cast<const uint32_t*>(from));
          if (step < T::kHeldSteps) q_[m][step][i] = a[i];
        }
        if (step >= T::kHeldSteps) parked(step, m) = make_uint4(a[0], a[1], a[2], a[3]);
      }
    }
  }

  __device__ __forceinline__ void attend(int tile, uint32_t stage) {
    float s[T::kRowTiles][kGroups][4] = {};
    multiply_keys(stage, s);
    if constexpr (T::kChannelWarps > 1) add_score_parts(s[0]);

    const unsigned at = static_cast<unsigned>(tile) % T::kRingTiles;
    const bool masked = !needs_no_mask(state_.ring.bits[at]);
    uint32_t weights[T::kRowTiles][kGroups / 2][4];
#pragma unroll
    for (int m = 0; m < T::kRowTiles; ++m) {
      const int row = first_row() + 16 * m;
      if (launch_.modified) modify_scores(launch_, state_.unit, tile, state_.ring.slots[at], row, s[m]);
      if (masked) mask_scores(state_.unit, tile, state_.ring.bits[at], row, s[m]);
      float rescale[2];
      if (softmax_[m].raise(launch_, s[m], rescale)) rescale_sums(o_[m], rescale);
    }
#pragma unroll
    for (int m = 0; m < T::kRowTiles; ++m) {
      softmax_[m].template weigh<true>(launch_, s[m]);
#pragma unroll
      for (int j = 0; j < kGroups / 2; ++j) pack_weights<kType>(weights[m][j], s[m][2 * j], s[m][2 * j + 1]);
    }
    multiply_values(stage, weights);
  }

  __device__ __forceinline__ void store() {
#pragma unroll
    for (int m = 0; m < T::kRowTiles; ++m) {
      float factors[2];
      softmax_[m].finish(launch_, state_.unit, first_row() + 16 * m, column() == 0, factors);
      store_rows<kType>(launch_, state_.unit, first_row() + 16 * m, column() * T::kWarpValues, o_[m], factors);
    }
  }

 private:
  static constexpr int kGroups = T::kKeys / 8;

  __device__ __forceinline__ static int column() { return static_cast<int>(threadIdx.x / 32 % T::kChannelWarps); }
  __device__ __forceinline__ static int grid_row() { return static_cast<int>(threadIdx.x / 32 / T::kChannelWarps); }
  __device__ __forceinline__ static int first_row() { return grid_row() * 16 * T::kRowTiles; }

  __device__ __forceinline__ uint4& parked(int step, int m) const {
    return state_.parked_q[((step - T::kHeldSteps) * T::kRowTiles + m) * T::kThreads + threadIdx.x];
  }

  __device__ __forceinline__ void multiply_keys(uint32_t stage, float (&s)[T::kRowTiles][kGroups][4]) const {
    const int lane = lane_index();
    const uint32_t keys =
        stage + (lane / 16 * 8 + lane % 8) * T::kPitch + lane / 8 % 2 * 16 + column() * T::kSteps * 32;
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      uint32_t a[T::kRowTiles][4];
#pragma unroll
      for (int m = 0; m < T::kRowTiles; ++m) {
        if (step < T::kHeldSteps) {
          memcpy(a[m], q_[m][step], sizeof a[m]);
        } else {
          const uint4 x = parked(step, m);
          memcpy(a[m], &x, sizeof x);
        }
      }
#pragma unroll
      for (int j = 0; j < kGroups; j += 2) {
        uint32_t b[4];
        ptx::load_matrices(b, keys + 8 * j * T::kPitch + 32 * step);
#pragma unroll
        for (int m = 0; m < T::kRowTiles; ++m) {
          ptx::mma<kType>(s[m][j], a[m], b[0], b[1]);
          ptx::mma<kType>(s[m][j + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  // Every warp of a grid row must get the same bits, so more than two parts are added in one fixed order.
  __device__ __forceinline__ void add_score_parts(float (&s)[kGroups][4]) const {
    float4* parts = state_.score_parts;
#pragma unroll
    for (int j = 0; j < kGroups; ++j)
      parts[j * T::kThreads + threadIdx.x] = make_float4(s[j][0], s[j][1], s[j][2], s[j][3]);
    if constexpr (T::kRows == 16) {
      __syncthreads();  // a barrier chosen at run time would reserve all 16, which limits the blocks that fit
    } else {
      ptx::sync_threads(1 + grid_row(), 32 * T::kChannelWarps);
    }
    constexpr bool kPair = T::kChannelWarps == 2;
    parts += kPair ? threadIdx.x ^ 32 : threadIdx.x - 32 * column();
#pragma unroll
    for (int j = 0; j < kGroups; ++j) {
#pragma unroll
      for (int warp = 0; warp < (kPair ? 1 : T::kChannelWarps); ++warp) {
        const float4 part = parts[j * T::kThreads + 32 * warp];
        const float x[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) s[j][i] = kPair || warp > 0 ? s[j][i] + x[i] : x[i];
      }
    }
  }

  __device__ __forceinline__ void multiply_values(uint32_t stage,
                                                  const uint32_t (&weights)[T::kRowTiles][kGroups / 2][4]) {
    const int lane = lane_index();
    const int start = T::kOwnValues && launch_.chunks[0][kValues].fetch != Fetch::kNone ? T::kKeyWidth : 0;
    const uint32_t values = stage + lane % 16 * T::kPitch + lane / 16 * 16 + 2 * (start + column() * T::kWarpValues);
#pragma unroll
    for (int step = 0; step < kGroups / 2; ++step) {
#pragma unroll
      for (int j = 0; j < T::kWarpValues / 8; j += 2) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, values + 16 * step * T::kPitch + 16 * j);
#pragma unroll
        for (int m = 0; m < T::kRowTiles; ++m) {
          ptx::mma<kType>(o_[m][j], weights[m][step], b[0], b[1]);
          ptx::mma<kType>(o_[m][j + 1], weights[m][step], b[2], b[3]);
        }
      }
    }
  }

  const Launch& launch_;
  BlockState<T>& state_;
  uint32_t q_[T::kRowTiles][T::kHeldSteps > 0 ? T::kHeldSteps : 1][4];
  float o_[T::kRowTiles][T::kWarpValues / 8][4] = {};
  Softmax softmax_[T::kRowTiles];
};

// Waits for all but this thread's last `pending` groups of copies.
__device__ __forceinline__ void wait_copies(int pending) {
  if (pending == 0) ptx::wait_copies<0>();
  if (pending == 1) ptx::wait_copies<1>();
  if (pending == 2) ptx::wait_copies<2>();
  if (pending == 3) ptx::wait_copies<3>();
  if (pending >= 4) ptx::wait_copies<4>();
}

template <DType kType, class T>
__device__ __forceinline__ void attend_unit(const Launch& launch, BlockState<T>& state, char* stages) {
  const auto& unit = state.unit;
  const auto loader = [&](int tile, int stage) {
    const Slot* slots = state.ring.slots[static_cast<unsigned>(tile) % T::kRingTiles];
    return TileLoader<kType, T>(launch, unit.stream_of(tile), unit.kv_head, slots, stages + stage * T::kStageBytes);
  };
  WarpAttention<kType, T> warp(launch, state);
  warp.load_queries();

  // Tile t + ahead is copied while tile t is used. The rounds before tile 0 only fill the ring.
  const int ahead = launch.stages - 1;
  int filling = 0;
  for (int tile = -ahead; tile < unit.tiles; ++tile) {
    const int next = tile + ahead;
    const int stage = filling == ahead ? 0 : filling + 1;
    if (next % T::kBatchTiles == 0 && next < unit.tiles) {
      constexpr int kWords = T::kBatchTiles * T::kKeys / T::kThreads;
      state.ring.template find<kWords, true>(launch, unit, next * T::kKeys + ptx::thread_index() / 32 * 32 * kWords, 0);
    }
    const auto start_next = [&] {
      if (next < unit.tiles) loader(next, filling).start();
      ptx::commit_copies();
    };
    if constexpr (T::kRefillsFirst) {
      __syncthreads();
      start_next();
    }
    if (tile >= 0) {
      wait_copies(T::kRefillsFirst ? ahead : ahead - 1);
      if (launch.finishes_tiles) loader(tile, stage).finish();
    }
    __syncthreads();  // this tile is whole, and no warp still reads the one before it
    if constexpr (!T::kRefillsFirst) start_next();
    if (tile >= 0 && warp.has_rows()) warp.attend(tile, ptx::shared_address(stages) + stage * T::kStageBytes);
    filling = stage;
  }
  if (warp.has_rows()) warp.store();
}

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks) attend(const __grid_constant__ Launch launch) {
  auto& state = *reinterpret_cast<BlockState<T>*>(ptx::dynamic_shared());
  char* stages = ptx::dynamic_shared() + sizeof(state);
  // Key channels past the width are never loaded, but they are multiplied.
  if (launch.problem.key_width < T::kKeyWidth) {
    for (int i = 16 * static_cast<int>(threadIdx.x); i < launch.stages * T::kStageBytes; i += 16 * T::kThreads) {
      *reinterpret_cast<uint4*>(stages + i) = make_uint4(0, 0, 0, 0);
    }
  }
  prefetch_lookups(launch);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  for (int round = 0; unit_in_round(round) < count_units(launch); ++round) {
    if (round > 0) __syncthreads();
    if (threadIdx.x < 32) state.unit.find(launch, unit_in_round(round));
    __syncthreads();
    if (state.unit.rows > 0) attend_unit<kType>(launch, state, stages);
  }
}

template <DType kType, TilingChoice kChoice>
constexpr Kernel mma_kernel(const char* name) {
  using T = Tiling<kChoice>;
  static_assert(sizeof(BlockState<T>) + min_of(2, T::kMostStages) * T::kStageBytes <= 99 << 10);
  static_assert(T::kMostStages <= T::kBatchTiles, "a batch of slots must outlast the tiles in flight");
  return {name,
          attend<kType, T>,
          T::kKeyWidth,
          T::kValueWidth,
          T::kOwnValues,
          T::kRows,
          T::kThreads,
          T::kBlocks,
          sizeof(BlockState<T>),
          T::kStageBytes,
          min_of(2, T::kMostStages),
          T::kMostStages};
}

}  // namespace attnkit::cuda
