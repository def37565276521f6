// Exact top-k of a row of ranks by one block. Histograms of one digit after another find the cut, and two more passes
// list what makes it, in order. Atomics only count, so the result does not depend on timing.
#include <bit>

#include "cuda/index/batch.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBinsPerThread = kBins / kThreads;
constexpr int kLoads = 8;  // in flight, for each thread
constexpr int kMostPoolingBlocks = 2048;

// The selected ranks: those whose `mask` bits are above `prefix`, and the first `ties` of those equal to it.
struct Cut {
  uint32_t mask;
  uint32_t prefix;
  int ties;
  int equal;  // how many there are to choose from
};

struct Shared {
  int bins[kBins];
  int warp_sums[2][kWarps];
  Cut cut;
};

// Calls visit(place, rank, whether there is one) for first, first + stride ... in whole warps.
template <class Visitor>
__device__ __forceinline__ void walk(const uint32_t* ranks, int first, int end, int stride, Visitor visit) {
  const int lane = ptx::thread_index() % 32;
  for (; first < end; first += kLoads * stride) {
    uint32_t loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = ranks[min_of(first + i * stride + lane, end - 1)];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int place = first + i * stride + lane;
      if (first + i * stride < end) visit(place, loaded[i], place < end);
    }
  }
}

__device__ __forceinline__ int sum_of_earlier_warps(const int* warp_sums) {
  const unsigned lane = threadIdx.x % 32;
  return __reduce_add_sync(~0U, lane < threadIdx.x / 32 ? warp_sums[lane] : 0);
}

// Settles the digit at `shift`. Bins are numbered from the highest digit down.
__device__ __forceinline__ Cut refine(const uint32_t* ranks, int count, Cut cut, int shift, Shared& shared) {
  const int thread = ptx::thread_index();
  int* const own_bins = shared.bins + thread * kBinsPerThread;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) own_bins[i] = 0;
  __syncthreads();
  walk(ranks, thread / 32 * 32, count, kThreads, [&](int /*place*/, uint32_t rank, bool valid) {
    if (valid && (rank & cut.mask) == cut.prefix) atomicAdd(&shared.bins[~rank >> shift & (kBins - 1)], 1);
  });
  __syncthreads();

  int own = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) own += own_bins[i];
  int through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, through, distance);
    if (thread % 32 >= distance) through += earlier;
  }
  if (thread % 32 == 31) shared.warp_sums[0][thread / 32] = through;
  __syncthreads();
  int above = sum_of_earlier_warps(shared.warp_sums[0]) + through - own;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (above < cut.ties && cut.ties <= above + own_bins[i]) {
      const uint32_t digit = kBins - 1 - (thread * kBinsPerThread + i);
      shared.cut = {~0U << shift, cut.prefix | digit << shift, cut.ties - above, own_bins[i]};
    }
    above += own_bins[i];
  }
  __syncthreads();
  return shared.cut;
}

// Calls emit(entry, place, rank) for the best `keep` of `count` ranks, with entries in order of place.
template <class Emit>
__device__ __forceinline__ void select(const uint32_t* ranks, int count, int keep, Emit emit) {
  __shared__ Shared shared;
  Cut cut{0, 0, min_of(keep, count), count};
  // The last digit overlaps the one before by a bit, which does no harm.
  for (int shift = 32 - kDigitBits; cut.ties < cut.equal && cut.mask != ~0U; shift = max_of(shift - kDigitBits, 0)) {
    cut = refine(ranks, count, cut, shift, shared);
  }

  // Each warp takes a stretch, counts what it will list, and then lists it.
  const int warp = ptx::thread_index() / 32;
  const int stretch = ceil_div(count, kThreads) * 32;
  const int end = min_of((warp + 1) * stretch, count);
  int above = 0;
  int equal = 0;
  walk(ranks, warp * stretch, end, 32, [&](int /*place*/, uint32_t rank, bool valid) {
    above += valid && (rank & cut.mask) > cut.prefix;
    equal += valid && (rank & cut.mask) == cut.prefix;
  });
  above = __reduce_add_sync(~0U, above);
  equal = __reduce_add_sync(~0U, equal);
  if (threadIdx.x % 32 == 0) {
    shared.warp_sums[0][warp] = above;
    shared.warp_sums[1][warp] = equal;
  }
  __syncthreads();
  above = sum_of_earlier_warps(shared.warp_sums[0]);
  equal = sum_of_earlier_warps(shared.warp_sums[1]);
  const uint32_t earlier_lanes = (1U << threadIdx.x % 32) - 1;
  walk(ranks, warp * stretch, end, 32, [&](int place, uint32_t rank, bool valid) {
    const bool is_above = valid && (rank & cut.mask) > cut.prefix;
    const bool is_equal = valid && (rank & cut.mask) == cut.prefix;
    const uint32_t lanes_above = __ballot_sync(~0U, is_above);
    const uint32_t lanes_equal = __ballot_sync(~0U, is_equal);
    const int earlier_ties = equal + __popc(lanes_equal & earlier_lanes);
    if (is_above || (is_equal && earlier_ties < cut.ties)) {
      emit(above + __popc(lanes_above & earlier_lanes) + min_of(earlier_ties, cut.ties), place, rank);
    }
    above += __popc(lanes_above);
    equal += __popc(lanes_equal);
  });
}

// A block's rank is that of its best key. `lanes`, a power of two, share a block.
__global__ void __launch_bounds__(kThreads)
    pool_kernel(IndexProblem problem, IndexBatch batch, IndexOutput to, IndexRanks pooled, int lanes) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  if (!problem.needs_scores(batch.queries[row])) return;
  const Range keys = batch.searched[row].entries;
  const Range blocks = to.blocks_of(keys);
  const uint32_t* const ranks = batch.ranks + row * batch.pitch;
  const int lane = ptx::thread_index() % lanes;
  const int at_once = kThreads / lanes;
  for (int first = static_cast<int>(blockIdx.y) * at_once; first < blocks.size();
       first += static_cast<int>(gridDim.y) * at_once) {
    const int place = first + ptx::thread_index() / lanes;
    const int begin = min_of(blocks.begin + place, blocks.end - 1) * to.block_size;
    const Range own = intersect({begin, begin + to.block_size}, keys);
    uint32_t best = place >= blocks.size() - to.newest ? kKeptRank : 0;
    for (int key = own.begin + lane; key < own.end; key += lanes) best = max_of(best, ranks[key - keys.begin]);
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      best = max_of(best, __shfl_xor_sync(~0U, best, distance));
    if (lane == 0 && place < blocks.size()) pooled.ranks[row * pooled.pitch + place] = best;
  }
}

__device__ __forceinline__ bool is_long(const IndexRanks& from, int count) {
  return from.segments > 0 && count > 2 * from.segment;
}

__global__ void __launch_bounds__(kThreads) nominate_kernel(IndexBatch batch, IndexOutput to, IndexRanks from) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int count = to.blocks_of(batch.searched[row].entries).size();
  const int first = static_cast<int>(blockIdx.y) * from.segment;
  if (!is_long(from, count) || first >= count) return;
  const int64_t candidates = (row * from.segments + blockIdx.y) * to.topk;
  select(from.ranks + row * from.pitch + first, min_of(from.segment, count - first), to.topk,
         [&](int entry, int place, uint32_t rank) {
           from.candidate_ranks[candidates + entry] = rank;
           from.candidate_places[candidates + entry] = first + place;
         });
}

__global__ void __launch_bounds__(kThreads)
    select_kernel(IndexProblem problem, IndexBatch batch, IndexOutput to, IndexRanks from) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int thread = ptx::thread_index();
  const IndexQuery query = batch.queries[row];
  const SearchedKeys searched = batch.searched[row];
  const Range blocks = to.blocks_of(searched.entries);
  const int topk = to.topk;
  if (!problem.needs_scores(query)) {
    for (int entry = thread; entry < topk; entry += kThreads) problem.store_unranked(to, query, entry, blocks);
    return;
  }
  int count = blocks.size();
  const uint32_t* ranks = from.ranks + row * from.pitch;
  const int32_t* places = nullptr;
  if (is_long(from, count)) {
    count = count / from.segment * topk + min_of(count % from.segment, topk);
    ranks = from.candidate_ranks + row * from.segments * topk;
    places = from.candidate_places + row * from.segments * topk;
  }

  // The list is finished in a pass of its own, where all threads can look up places and slots at once.
  const auto entry_of = [&](int entry) {
    return to.indices.at<int32_t>(query.keys.request, query.token, query.list, entry);
  };
  select(ranks, count, topk, [&](int entry, int place, uint32_t /*rank*/) { *entry_of(entry) = place; });
  __syncthreads();
  for (int entry = thread; entry < topk; entry += kThreads) {
    if (entry >= count) {
      problem.store_padding(to, query, entry);
      continue;
    }
    const int place = clamp_to(*entry_of(entry), 0, count - 1);  // it has been in the caller's memory
    const int block = searched.position(blocks.begin + (places ? places[place] : place));
    problem.store(to, query, entry, block, score_of(ranks[place]));
  }
}

}  // namespace

void select_blocks(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch, const IndexOutput& to,
                   const IndexRanks& from) {
  if (!to.lists_best_keys()) {
    const auto lanes = static_cast<int>(std::bit_floor<unsigned>(min_of(to.block_size, 32)));
    const int splits = min_of(ceil_div(from.pitch, kThreads / lanes), ceil_div(kMostPoolingBlocks, batch.rows));
    gpu.launch(pool_kernel, {dim3(batch.rows, splits), kThreads, 0, true}, problem, batch, to, from, lanes);
  }
  gpu.launch(nominate_kernel, {dim3(batch.rows, from.segments), kThreads, 0, true}, batch, to, from);
  gpu.launch(select_kernel, {dim3(batch.rows), kThreads, 0, true}, problem, batch, to, from);
}

}  // namespace attnkit::cuda
