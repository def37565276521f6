// What the Hopper kernels share: a loading warpgroup that runs ahead of the computing ones, across units too.
//
// A tile is made of blocks of 64 channels. In a block each row takes 128 bytes, and its 16-byte chunk c lies at
// c ^ (row % 8), which is the swizzle that wgmma reads.
#pragma once

#include "cuda/attention/gather.cuh"
#include "cuda/sm90/ptx.cuh"

namespace attnkit::cuda::sm90 {

constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = 4;
constexpr int kLoaderBarrier = 1;

// The compiler knows that a shuffled value is the same in all lanes, and keeps what follows in uniform registers.
__device__ __forceinline__ int warp_uniform(int x) { return __shfl_sync(kWholeWarp, x, 0); }
__device__ __forceinline__ int warpgroup_index() { return warp_uniform(static_cast<int>(threadIdx.x / kGroupThreads)); }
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

  // For tiles that come by cp.async. Each of the loader's threads arrives twice: for its copies and for its stores.
  __device__ __forceinline__ void init_for_copies(int reader_warps) { init(2 * kGroupThreads, reader_warps); }
  __device__ __forceinline__ void publish_copies(unsigned use) {
    full(use).arrive_after_copies();
    full(use).arrive();
  }
  __device__ __forceinline__ void wait_for_copies(unsigned use) {
    wait_full(use);
    ptx::fence_shared_for_wgmma();
  }
};

// The block's units, found by the loader while the others still work on the one before.
template <class Unit>
struct UnitQueue {
  Unit units[2];
  Channel<2> channel;

  __device__ __forceinline__ void init(int reader_warps) { channel.init(1, reader_warps); }

  // For the loading warpgroup: calls load(unit) for each unit that has keys.
  template <class Load>
  __device__ __forceinline__ void produce(const Launch& launch, const Load& load) {
    unsigned use = 0;
    for (int round = 0;; ++round) {
      Unit& unit = units[use % 2];
      const bool done = unit_in_round(round) >= count_units(launch);
      channel.wait_free(use);
      ptx::sync_threads(kLoaderBarrier, kGroupThreads);
      if (thread_in_group() < 32) {
        if (!done) unit.find(launch, unit_in_round(round));
        if (done && lane_index() == 0) unit.rows = 0;
      }
      ptx::sync_threads(kLoaderBarrier, kGroupThreads);
      if (!done && unit.rows == 0) continue;
      if (thread_in_group() == 0) channel.full(use).arrive();
      if (done) break;
      if (unit.tiles > 0) load(unit);
      ++use;
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  // For the other warps: calls compute(unit, its number in this block) for each unit.
  template <class Compute>
  __device__ __forceinline__ void consume(const Compute& compute) {
    for (unsigned use = 0;; ++use) {
      channel.wait_full(use);
      if (warp_uniform(units[use % 2].rows) == 0) break;
      compute(units[use % 2], use);
      channel.release(use);
    }
  }
};

// The loading warpgroup's copies into tiles of kRows rows. Eight lanes serve a row.
template <int kRows>
struct TileCopier {
  static constexpr int kBlockBytes = kRows * 128;
  static constexpr int kRowStep = kGroupThreads / 8;

  __device__ __forceinline__ static uint32_t own_chunk(const char* tile) {
    const int thread = thread_in_group();
    return ptx::shared_address(tile) + swizzled(thread / 8, thread % 8);
  }

  // kWidth is the usual width of the part, for which the copies are unrolled.
  template <int kWidth>
  __device__ __forceinline__ static void copy_part(const RowPart& part, int kv_head, const Slot* slots,
                                                   const char* tile) {
    const int thread = thread_in_group();
    copy_rows<kRows / kRowStep, kRowStep, kRowStep * 128, kBlockBytes, 2 * kWidth>(part, kv_head, slots + thread / 8,
                                                                                   thread % 8, own_chunk(tile));
  }

  template <int kWidth>
  __device__ __forceinline__ static void copy_keys(const CacheRows& keys, int kv_head, const Slot* slots,
                                                   const char* tile) {
    copy_part<kWidth>(keys.main, kv_head, slots, tile);
    if (keys.rope.width > 0) copy_part<64>(keys.rope, kv_head, slots, tile + keys.main.width / 64 * kBlockBytes);
  }

  template <int kWidth, class Unit>
  __device__ __forceinline__ static void copy_queries(const AttentionProblem& p, const Unit& unit, const char* tile) {
    const int thread = thread_in_group();
    const uint32_t to = own_chunk(tile);
#pragma unroll 1
    for (int i = 0; i < kRows / kRowStep; ++i) {
      const QueryRow row = unit.query_row(i * kRowStep + thread / 8);
      const char* main = p.q.at(row.request, row.token, row.head) + thread % 8 * 16;
      const char* rope = p.q_rope.at(row.request, row.token, row.head) + thread % 8 * 16 - 2 * p.q_width;
#pragma unroll
      for (int block = 0; block < kWidth / 64; ++block) {
        const char* from = 64 * block + thread % 8 * 8 < p.q_width ? main : rope;
        ptx::copy_async(to + i * kRowStep * 128 + block * kBlockBytes, from + 128 * block);
      }
    }
  }
};

// A tile has only two stages, too few to hide the latency of device memory, so rows come to the L2 cache beforehand.
__device__ __forceinline__ void prefetch_row(const RowPart& part, Slot slot, int kv_head) {
  if (slot && part.width > 0 && part.contiguous())
    ptx::prefetch_l2(part.row(slot, kv_head), part.width * part.element_size);
}

template <class Unit>
__device__ __forceinline__ void prefetch_queries(const AttentionProblem& p, const Unit& unit) {
  if (thread_in_group() >= unit.rows) return;
  const QueryRow row = unit.query_row(thread_in_group());
  ptx::prefetch_l2(p.q.at(row.request, row.token, row.head), 2 * p.q_width);
}

// The loader's slots. Tiles are asked for in order, and stay valid until those of the batch after the next.
template <int kKeys>
struct LoaderSlots {
  SlotRing<kKeys> ring;

  template <class Unit>
  __device__ __forceinline__ const Slot* reach(const AttentionProblem& p, const Unit& unit, int tile) {
    if (tile % SlotRing<kKeys>::kBatchTiles == 0) {
      ptx::sync_threads(kLoaderBarrier, kGroupThreads);
      ring.template find_batch<kGroupThreads>(p, unit, tile, thread_in_group());
      ptx::sync_threads(kLoaderBarrier, kGroupThreads);
    }
    return of(tile);
  }

  __device__ __forceinline__ const Slot* of(int tile) const { return ring.slots + ring.start(tile); }

  __device__ __forceinline__ void copy_present(int tile, uint32_t* to) const {
    const int word = thread_in_group();
    if (word < kKeys / 32) to[word] = ring.present[ring.start(tile) / 32 + word];
  }
};

// Starts scores = q * keys^T, for tiles whose blocks have the given sizes.
template <DType kType, int kWidth, int kQueryBlockBytes, int kGroups>
__device__ __forceinline__ void start_scores(float (&s)[kGroups][4], uint32_t queries, uint32_t keys) {
  constexpr int kKeyBlockBytes = kGroups * 8 * 128;
  const uint64_t a = ptx::describe_matrix(queries, kQueryBlockBytes);
  const uint64_t b = ptx::describe_matrix(keys, kKeyBlockBytes);
  ptx::begin_products();
  ptx::wgmma<kType, false, false>(s, a, b);
#pragma unroll
  for (int step = 1; step < kWidth / 16; ++step) {
    ptx::wgmma<kType, true, false>(s, a + step / 4 * (kQueryBlockBytes / 16) + step % 4 * 2,
                                   b + step / 4 * (kKeyBlockBytes / 16) + step % 4 * 2);
  }
  ptx::commit_products();
}

}  // namespace attnkit::cuda::sm90
