// What the Hopper kernels share: a loading warpgroup that runs ahead of the computing ones, across units too. One of
// its warps finds units and slots, whose long chains of lookups then delay no copy. The other three copy.
//
// A tile is made of blocks of 64 channels. In a block each row takes 128 bytes, and its 16-byte chunk c lies at
// c ^ (row % 8), which is the swizzle that wgmma reads.
#pragma once

#include "cuda/attention/gather.cuh"
#include "cuda/runtime/sm90_ptx.cuh"

namespace attnkit::cuda::sm90 {

constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = 4;
constexpr int kStages = 2;
constexpr int kCopyWarps = 3;
constexpr int kCopyThreads = 32 * kCopyWarps;

// The compiler knows that a shuffled value is the same in all lanes, and keeps what follows in uniform registers.
__device__ __forceinline__ int warp_uniform(int x) { return __shfl_sync(kWholeWarp, x, 0); }
__device__ __forceinline__ int warpgroup_index() { return warp_uniform(static_cast<int>(threadIdx.x / kGroupThreads)); }
__device__ __forceinline__ int warp_in_group() {
  return warp_uniform(static_cast<int>(threadIdx.x / 32 % kGroupWarps));
}
__device__ __forceinline__ int thread_in_group() { return ptx::thread_index() % kGroupThreads; }

__device__ __forceinline__ uint32_t swizzled(int row, int chunk) { return row * 128 + ((chunk ^ (row & 7)) << 4); }

// Hands kDepth buffers round from writers to readers. Both sides count their uses from 0.
template <int kDepth>
struct Channel {
  ptx::Barrier filled[kDepth];
  ptx::Barrier freed[kDepth];

  __device__ __forceinline__ void init(int writer_arrivals, int reader_warps) {
    for (int i = 0; i < kDepth; ++i) {
      filled[i].init(writer_arrivals);
      freed[i].init(reader_warps);
    }
  }
  __device__ __forceinline__ void wait_free(unsigned use) {
    freed[use % kDepth].wait(static_cast<int>(use / kDepth) - 1);
  }
  __device__ __forceinline__ ptx::Barrier& full(unsigned use) { return filled[use % kDepth]; }
  __device__ __forceinline__ void wait_full(unsigned use) { full(use).wait(static_cast<int>(use / kDepth)); }
  __device__ __forceinline__ void release(unsigned use) { freed[use % kDepth].arrive_warp(); }

  // For tiles that the copying warps fill by cp.async.
  __device__ __forceinline__ void publish_copies(unsigned use) { full(use).arrive_after_copies(); }
  __device__ __forceinline__ void wait_for_copies(unsigned use) {
    wait_full(use);
    ptx::fence_shared_for_wgmma();
  }
};

// The block's units and the slots of their tiles. Tiles are counted across units.
template <int kRows, int kKeys>
class Itinerary {
 public:
  using Unit = cuda::Unit<kRows, kKeys>;

  __device__ __forceinline__ void init(int computing_warps) {
    unit_channel_.init(1, computing_warps + kCopyWarps);
    slot_channel_.init(1, kCopyWarps);
  }

  // The finding warp's whole job.
  __device__ __forceinline__ void find(const Launch& launch) {
    const int count = count_units(launch);
    unsigned unit_use = 0;
    unsigned use = 0;
    for (int round = 0;; ++round) {
      Unit& unit = units_[unit_use % 2];
      unit_channel_.wait_free(unit_use);
      if (unit_in_round(round) >= count) {
        if (lane_index() == 0) unit.rows = 0;
        unit_channel_.full(unit_use).arrive_warp();
        return;
      }
      __syncwarp();
      unit.find(launch, unit_in_round(round));
      __syncwarp();
      if (unit.rows == 0) continue;
      unit_channel_.full(unit_use++).arrive_warp();
      const int tiles = unit.tiles;
      for (int tile = 0; tile < tiles; tile += kTogether) {
        const int end = min_of(tile + kTogether, tiles);
        for (int t = tile; t < end; ++t) slot_channel_.wait_free(use + t);
        ring_.template find<kTogether * kKeys / 32>(launch, unit, tile * kKeys, use);
        for (int t = tile; t < end; ++t) slot_channel_.full(use + t).arrive_warp();
        if (tile == 0 && use > 0) prefetch_queries(launch.problem, unit);
      }
      use += tiles;
    }
  }

  // For all other warps: calls visit(unit, its number in this block) for each unit.
  template <class Visit>
  __device__ __forceinline__ void for_each_unit(const Visit& visit) {
    for (unsigned use = 0;; ++use) {
      unit_channel_.wait_full(use);
      if (warp_uniform(units_[use % 2].rows) == 0) break;
      visit(units_[use % 2], use);
      unit_channel_.release(use);
    }
  }

  __device__ __forceinline__ const Slot* wait_for_slots(unsigned use) {
    slot_channel_.wait_full(use);
    return slots(use);
  }
  __device__ __forceinline__ const Slot* slots(unsigned use) const { return ring_.slots[use % kDepth]; }
  __device__ __forceinline__ const auto& bits(unsigned use) const { return ring_.bits[use % kDepth]; }

  // The computing warps read a tile's bits too, so the copying ones let go of it only once they have its stage back.
  __device__ __forceinline__ void stage_returned(unsigned use) {
    if (use >= kStages) slot_channel_.release(use - kStages);
  }

 private:
  static constexpr int kDepth = 8;
  static constexpr int kTogether = 128 / kKeys;

  // The next unit's queries can be copied only at the last moment, so they should be near.
  __device__ __forceinline__ static void prefetch_queries(const AttentionProblem& p, const Unit& unit) {
#pragma unroll 1
    for (int r = lane_index(); r < unit.rows; r += 32) {
      const char* row = p.q.at(unit.request, unit.row[r].token, unit.row[r].head);
      for (int at = 0; at < 2 * p.q_width; at += 64) ptx::prefetch_l2(row + at);
    }
  }

  SlotRing<kKeys, kDepth> ring_;
  Unit units_[2];
  Channel<2> unit_channel_;
  Channel<kDepth> slot_channel_;
};

// The copying warps' work on a tile of kRows rows. Eight lanes serve a row, so each pass takes twelve.
template <int kRows>
class TileCopier {
 public:
  static constexpr int kBlockBytes = kRows * 128;
  static constexpr int kPassRows = kCopyThreads / 8;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);

  __device__ __forceinline__ static int row(int pass) { return pass * kPassRows + thread_in_group() / 8; }

  // Finds a part's rows, which is best done before waiting for the tile.
  __device__ __forceinline__ TileCopier(const PartChunks& part, int kv_head, const Slot* slots)
      : contiguous_(part.contiguous()) {
    const ChunkSource source(part, kv_head, thread_in_group() % 8);
    const int first = row(0);
    step_ = source.step();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Slot slot = slots[min_of(first + pass * kPassRows, kRows - 1)];
      rows_[pass] = source.row(slot);
      pages_[pass] = slot.page;
    }
  }

  // The part's blocks from kFirst to kEnd, or to one less. Its block 0 belongs at `tile`. No slot gives zeros.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ void copy(const char* tile, bool without_last = false) const {
    const int thread = thread_in_group();
    const uint32_t even = ptx::shared_address(tile) + swizzled(thread / 8, thread % 8);
    const bool has_last_pass = thread / 8 + (kPasses - 1) * kPassRows < kRows;
    const auto copy_block = [&](int j, int64_t step) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t to = (pass % 2 == 0 ? even : even ^ 64) + pass * kPassRows * 128 + j * kBlockBytes;
        if (pass + 1 < kPasses || has_last_pass) ptx::copy_async(to, rows_[pass] + j * step, pages_[pass] >= 0);
      }
    };
    if (kEnd == 1 || contiguous_) {
#pragma unroll
      for (int j = kFirst; j < kEnd; ++j) {
        if (j + 1 < kEnd || !without_last) copy_block(j, 8);
      }
    } else {
#pragma unroll 1
      for (int j = kFirst; j < (without_last ? kEnd - 1 : kEnd); ++j) copy_block(j, step_);
    }
  }

  template <int kBlocks, class Unit>
  __device__ __forceinline__ static void copy_queries(const AttentionProblem& p, const Unit& unit, const char* tile) {
    const int lane = thread_in_group() % 8;
    const char* main = p.q.at(unit.request) + 16 * lane;
    const char* rope = p.q_rope.at(unit.request) + 16 * lane;
#pragma unroll 2
    for (int r = row(0); r < kRows; r += kPassRows) {
      const auto token = static_cast<uint32_t>(unit.row[r].token);
      const auto head = static_cast<uint32_t>(unit.row[r].head);
      const char* from = main + token * p.q.stride[1] + head * p.q.stride[2];
      const char* last =
          p.q_rope ? rope + token * p.q_rope.stride[1] + head * p.q_rope.stride[2] : from + 128 * (kBlocks - 1);
      const uint32_t to = ptx::shared_address(tile) + swizzled(r, lane);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) ptx::copy_async(to + j * kBlockBytes, j + 1 < kBlocks ? from + 128 * j : last);
    }
  }

  // Two stages cannot hide the latency of device memory, so the next tile's rows come to the L2 cache meanwhile.
  __device__ __forceinline__ static void prefetch(const PartChunks& part, int kv_head, const Slot* slots) {
    const int thread = thread_in_group();
    if (part.count == 0 || !part.contiguous() || thread >= kRows || !slots[thread]) return;
    const uint4* row = ChunkSource(part, kv_head, 0).row(slots[thread]);
    // A bulk prefetch goes one lane at a time, so it pays only for a run of adjacent rows.
    const Slot first = slots[thread & ~15];
    const Slot last = slots[thread | 15];
    const bool adjacent = first && first.page == last.page && last.offset == first.offset + 15;
    if (adjacent && part.slot_stride == part.count) {
      if (thread % 16 == 0) ptx::prefetch_l2(row, 256 * part.count);
    } else {
      for (int chunk = 0; chunk < part.count; chunk += 4) ptx::prefetch_l2(row + chunk);
    }
  }

 private:
  const uint4* rows_[kPasses];
  int pages_[kPasses];
  int64_t step_;
  bool contiguous_;
};

// Starts adding blocks kFirst to kEnd of q * keys^T to the scores, or with block 0, setting them.
template <DType kType, int kFirst, int kEnd, int kQueryBlockBytes, int kGroups>
__device__ __forceinline__ void start_scores(float (&s)[kGroups][4], uint32_t queries, uint32_t keys) {
  constexpr int kKeyBlockBytes = kGroups * 8 * 128;
  const uint64_t a = ptx::describe_matrix(queries, kQueryBlockBytes);
  const uint64_t b = ptx::describe_matrix(keys, kKeyBlockBytes);
  ptx::begin_products();
  if constexpr (kFirst == 0) ptx::wgmma<kType, false, false>(s, a, b);
#pragma unroll
  for (int step = max_of(4 * kFirst, 1); step < 4 * kEnd; ++step) {
    ptx::wgmma<kType, true, false>(s, a + step / 4 * (kQueryBlockBytes / 16) + step % 4 * 2,
                                   b + step / 4 * (kKeyBlockBytes / 16) + step % 4 * 2);
  }
  ptx::commit_products();
}

// The warp's 16 rows of a tile's first kSteps * 16 channels, as wgmma takes its left operand from registers.
template <int kSteps>
__device__ __forceinline__ void load_fragments(uint32_t (&a)[kSteps][4], uint32_t tile, int block_bytes) {
  const int thread = thread_in_group();
  const uint32_t first = tile + swizzled(thread / 32 * 16 + thread % 16, thread / 16 % 2);
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    ptx::load_matrices(a[step], (first ^ step % 4 * 32) + step / 4 * block_bytes);
}

// As start_scores from block 0, for channels of q that are held in registers.
template <DType kType, int kSteps, int kGroups>
__device__ __forceinline__ void start_held_scores(float (&s)[kGroups][4], uint32_t (&q)[kSteps][4], uint32_t keys) {
  constexpr int kKeyBlockBytes = kGroups * 8 * 128;
  const uint64_t b = ptx::describe_matrix(keys, kKeyBlockBytes);
  ptx::pin(q);
  ptx::begin_products();
  ptx::wgmma<kType, false, false>(s, q[0], b);
#pragma unroll
  for (int step = 1; step < kSteps; ++step)
    ptx::wgmma<kType, true, false>(s, q[step], b + step / 4 * (kKeyBlockBytes / 16) + step % 4 * 2);
  ptx::commit_products();
}

}  // namespace attnkit::cuda::sm90
