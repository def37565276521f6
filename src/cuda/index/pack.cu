// Finds each list's query, rewrites its heads for the tensor cores, and puts the blocks that it searches in order.
#include "cuda/index/batch.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kPackedHeadsPerBlock = kFewIndexHeads;
constexpr int kSortThreads = 512;
constexpr int32_t kNoBlock = 0x7FFFFFFF;

// Lane l holds channels l, l + 32 ...
using Channels = float[kMaxIndexWidth / 32];

// Beside float8 keys, which widen to float16 in one instruction, a head is moved to the top of float16's range. Returns
// the power of two that undoes this.
__device__ __forceinline__ float pack_floats(const Channels& x, DType keys, int width, uint16_t* to) {
  uint32_t exponent = 127 + 14;
  if (keys == DType::kFloat8E4M3) {
    float largest = 0;
    for (const float channel : x) largest = fmaxf(largest, fabsf(channel));
    exponent = clamp_to(__reduce_max_sync(~0U, bits_as<uint32_t>(largest)) >> 23, 32U, 254U);
  }
  const DType type = keys == DType::kFloat8E4M3 ? DType::kFloat16 : keys;
  const auto scale = bits_as<float>((2 * 127 + 14 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < kMaxIndexWidth / 32; ++i) {
    if (32 * i < width) store_float(to + 32 * i + threadIdx.x % 32, type, x[i] * scale);
  }
  return bits_as<float>((exponent - 14) << 23);
}

// Quantises a head as its keys were. Returns the factor that its weight must take.
__device__ __forceinline__ float pack_mxfp4(const Channels& x, const RowPart& format, Mxfp4Head& to) {
  const unsigned lane = threadIdx.x % 32;
  float scales[Mxfp4Head::kGroups];
  float largest = 0;
#pragma unroll
  for (int group = 0; group < Mxfp4Head::kGroups; ++group) {
    // Magnitudes order as their bits do, with NaN above all.
    scales[group] = format.pick_scale(bits_as<float>(__reduce_max_sync(~0U, bits_as<uint32_t>(x[group]) & 0x7FFFFFFF)));
    to.codes[32 * group + lane] = static_cast<int8_t>(2 * from_float4(to_float4(x[group] / scales[group])));
    largest = fmaxf(largest, scales[group]);
  }
  // Extreme scales are shared between the two places, so that neither leaves a float's range.
  const float common = clamp_to(largest, 0x1p-64F, 0x1p64F);
#pragma unroll
  for (int group = 0; group < Mxfp4Head::kGroups; ++group) {
    if (lane == 0) to.scales[group] = scales[group] / common;
  }
  return common / 4;  // both sides' codes are doubled
}

// A warp packs a head.
__global__ void __launch_bounds__(32 * kPackedHeadsPerBlock) pack_kernel(IndexProblem problem, IndexBatch batch) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y * kPackedHeadsPerBlock + threadIdx.x / 32);
  const int lane = ptx::thread_index() % 32;
  const int list = batch.first_row + row;
  const TokenChunk token = TokenChunks{problem.queries, 1}[list / problem.lists_per_token()];
  const IndexQuery query = problem.query(token.request, token.index, list % problem.lists_per_token());
  if (head == 0 && lane == 0) {
    batch.queries[row] = query;
    batch.searched[row] = {query.visible};
  }
  if (query.visible.size() == 0 || !problem.needs_scores(query)) return;

  const bool real = head < problem.heads_per_list();
  Channels x;
#pragma unroll
  for (int i = 0; i < kMaxIndexWidth / 32; ++i) {
    const int c = 32 * i + lane;
    x[i] = real && c < problem.width ? problem.q.real(token.request, query.token, query.list + head, c) : 0.F;
  }
  const float weight = !real ? 0.F : problem.weights ? problem.weights.real(token.request, query.token, head) : 1.F;
  const RowPart& keys = problem.keys.keys.main;
  const float factor = problem.has_mxfp4_keys()
                           ? pack_mxfp4(x, keys, *reinterpret_cast<Mxfp4Head*>(batch.head(row, head)))
                           : pack_floats(x, keys.codes.dtype, batch.width, batch.head(row, head));
  if (lane == 0) batch.weights[int64_t{row} * batch.heads + head] = weight * factor;
}

// A bitonic network whose every exchange is ascending, so that any count will do. Most lists are in order already.
__device__ __forceinline__ void sort(int32_t* values, int count) {
  const int thread = ptx::thread_index();
  __syncthreads();
  bool falls = false;
  for (int i = thread + 1; i < count; i += kSortThreads) falls |= values[i - 1] > values[i];
  if (!__syncthreads_or(falls)) return;
  for (int half = 1; half < count; half *= 2) {
    for (int distance = half; distance > 0; distance /= 2) {
      for (int i = thread; i < count; i += kSortThreads) {
        const int other = i ^ (distance == half ? 2 * half - 1 : distance);
        if (other < i || other >= count) continue;
        const int32_t a = values[i];
        const int32_t b = values[other];
        values[i] = min_of(a, b);
        values[other] = max_of(a, b);
      }
      __syncthreads();
    }
  }
}

// A list may hold anything in any order, but ties and the result go by position.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(Stream keys, IndexBatch batch) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int thread = ptx::thread_index();
  const IndexQuery query = batch.queries[row];
  const int count = query.places;
  int32_t* const listed = batch.blocks + 2 * row * keys.topk;
  int32_t* const distinct = listed + keys.topk;
  const Range seen = blocks_of(query.visible, keys.block_size);
  if (thread == 0) batch.searched[row] = {};
  for (int i = thread; i < count; i += kSortThreads) {
    const int64_t block = keys.listed(query.keys, query.token, i);
    listed[i] = seen.contains(block) ? static_cast<int32_t>(block) : kNoBlock;
  }
  sort(listed, count);
  for (int i = thread; i < count; i += kSortThreads)
    distinct[i] = i > 0 && listed[i - 1] == listed[i] ? kNoBlock : listed[i];
  sort(distinct, count);
  for (int i = thread; i < count; i += kSortThreads) {
    if (distinct[i] == kNoBlock || (i + 1 < count && distinct[i + 1] != kNoBlock)) continue;
    batch.searched[row] = SearchedKeys::in_blocks(distinct, i + 1, keys.block_size, query.visible);
  }
}

}  // namespace

void pack_queries(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  gpu.launch(pack_kernel, {dim3(batch.rows, batch.heads / kPackedHeadsPerBlock), 32 * kPackedHeadsPerBlock, 0, true},
             problem, batch);
  if (problem.keys.indices) gpu.launch(sort_kernel, {dim3(batch.rows), kSortThreads, 0, true}, problem.keys, batch);
}

}  // namespace attnkit::cuda
