// Both operators are bound by memory. A thread moves runs of channels: 8 where the strides allow 16-byte accesses, and
// otherwise 1.
#include "core/rope_problem.h"
#include "cuda/rows/rotations.cuh"
#include "cuda/runtime/chunks.cuh"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit {
namespace cuda {
namespace {

constexpr int kRopeThreads = 256;
constexpr int kMostBlockRows = kRopeThreads;

template <int kRun>
__device__ __forceinline__ void load_run(const View& view, RowIndex row, int channel, float* x) {
  const char* at = view.at(row.batch, row.token, row.head, channel);
  if constexpr (kRun == 1) {
    x[0] = load_float(at, view.dtype);
  } else {
    const Chunk chunk = view.dtype == DType::kBFloat16  ? load_vector<DType::kBFloat16>(at)
                        : view.dtype == DType::kFloat16 ? load_vector<DType::kFloat16>(at)
                                                        : load_vector<DType::kFloat32>(at);
    memcpy(x, chunk.x, sizeof chunk);
  }
}

template <int kRun>
__device__ __forceinline__ void store_run(const View& view, RowIndex row, int channel, const float* x) {
  char* at = view.at(row.batch, row.token, row.head, channel);
  if constexpr (kRun == 1) {
    store_float(at, view.dtype, x[0]);
  } else {
    Chunk chunk;
    memcpy(chunk.x, x, sizeof chunk);
    if (view.dtype == DType::kBFloat16) return store_vector<DType::kBFloat16>(at, chunk);
    if (view.dtype == DType::kFloat16) return store_vector<DType::kFloat16>(at, chunk);
    store_vector<DType::kFloat32>(at, chunk);
  }
}

// A block copies its rows' plain channels, and then turns the rotary ones, kRun pairs to a thread.
struct RopeShares {
  int turns = 0;  // in a row
  int copied_runs = 0;
  int block_rows = 0;
};

template <int kRun>
__device__ __forceinline__ void turn_runs(const RopeProblem& problem, RowIndex row, int pair) {
  const bool adjacent = problem.pairing == Pairing::kAdjacent;
  const int first = problem.first + (adjacent ? 2 * pair : pair);
  const int second = first + (adjacent ? kRun : problem.pairs);
  const RowIndex angles{row.batch, row.token, problem.table_row(row)};
  float x[2 * kRun];
  float cos[kRun];
  float sin[kRun];
  load_run<kRun>(problem.rows.x, row, first, x);
  load_run<kRun>(problem.rows.x, row, second, x + kRun);
  load_run<kRun>(problem.cos, angles, pair, cos);
  load_run<kRun>(problem.sin, angles, pair, sin);
  const auto turn = [&](float& a, float& b, int m) {
    const float turned = turn_first(a, b, cos[m], sin[m] * problem.sin_sign);
    b = turn_second(a, b, cos[m], sin[m] * problem.sin_sign);
    a = turned;
  };
  if (adjacent) {
#pragma unroll
    for (int m = 0; m < kRun; ++m) turn(x[2 * m], x[2 * m + 1], m);
  } else {
#pragma unroll
    for (int m = 0; m < kRun; ++m) turn(x[m], x[kRun + m], m);
  }
  store_run<kRun>(problem.rows.out, row, first, x);
  store_run<kRun>(problem.rows.out, row, second, x + kRun);
}

// For rows of one type in x and out. Their addresses are worked out once, as that costs more than moving a vector.
__device__ __forceinline__ void copy_vectors(const RowMap& rows, int first_row, int count, int channel,
                                             unsigned row_vectors) {
  constexpr int kLoads = 4;  // in flight, for each thread
  __shared__ const uint4* sources[kMostBlockRows];
  __shared__ uint4* targets[kMostBlockRows];
  if (const int thread = ptx::thread_index(); thread < count) {
    const RowIndex row = rows.index(first_row + thread);
    sources[thread] = rows.x.at<uint4>(row.batch, row.token, row.head, channel);
    targets[thread] = rows.out.at<uint4>(row.batch, row.token, row.head, channel);
  }
  __syncthreads();
  const unsigned items = count * row_vectors;
  for (unsigned first = threadIdx.x; first < items; first += kLoads * kRopeThreads) {
    uint4 vectors[kLoads];
    uint4* to[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned item = min_of(first + i * kRopeThreads, items - 1);
      vectors[i] = sources[item / row_vectors][item % row_vectors];
      to[i] = targets[item / row_vectors] + item % row_vectors;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kRopeThreads < items) *to[i] = vectors[i];
    }
  }
}

template <int kRun>
__global__ void __launch_bounds__(kRopeThreads) rope_kernel(RopeProblem problem, RopeShares shares) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const RowMap& rows = problem.rows;
  const int first_row = static_cast<int>(blockIdx.x) * shares.block_rows;
  const int count = min_of(shares.block_rows, rows.count - first_row);
  const int rest = problem.first == 0 ? 2 * problem.pairs : 0;
  if (kRun == kChunk && rows.x.dtype == rows.out.dtype && shares.copied_runs > 0) {
    copy_vectors(rows, first_row, count, rest, shares.copied_runs * element_bytes(rows.x.dtype) / 2);
  } else {
    for (int item = ptx::thread_index(); item < count * shares.copied_runs; item += kRopeThreads) {
      const RowIndex row = rows.index(first_row + item / shares.copied_runs);
      const int channel = rest + item % shares.copied_runs * kRun;
      float x[kRun];
      load_run<kRun>(rows.x, row, channel, x);
      store_run<kRun>(rows.out, row, channel, x);
    }
  }
  for (int item = ptx::thread_index(); item < count * shares.turns; item += kRopeThreads) {
    turn_runs<kRun>(problem, rows.index(first_row + item / shares.turns), item % shares.turns * kRun);
  }
}

template <int kRun>
__global__ void __launch_bounds__(kMaxHadamardWidth / kRun) hadamard_kernel(RowMap rows) {
  __shared__ float exchange[kMaxHadamardWidth];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int place = ptx::thread_index() * kRun;
  const int row = static_cast<int>(blockIdx.x * (blockDim.x * kRun / rows.width)) + place / rows.width;
  float x[kRun] = {};
  if (row < rows.count) load_run<kRun>(rows.x, rows.index(row), place % rows.width, x);
  hadamard_across_block(x, rows.width, exchange);
  if (row < rows.count) store_run<kRun>(rows.out, rows.index(row), place % rows.width, x);
}

bool holds_vectors(const View& view) {
  return view.stride[3] == size_of(view.dtype) &&
         (reinterpret_cast<intptr_t>(view.data) | view.stride[0] | view.stride[1] | view.stride[2]) % 16 == 0;
}

bool holds_vectors(const RowMap& rows) {
  return rows.width % kChunk == 0 && holds_vectors(rows.x) && holds_vectors(rows.out);
}

}  // namespace
}  // namespace cuda

CallInfo run(const CudaCall& call, const RopeProblem& problem) {
  using namespace cuda;
  const Gpu gpu(call);
  const RowMap& rows = problem.rows;
  const bool vectors =
      holds_vectors(rows) && problem.pairs % kChunk == 0 && holds_vectors(problem.cos) && holds_vectors(problem.sin);
  const CallInfo info{gpu.kernel_name(vectors ? "rope" : "rope_unaligned")};
  const int length = vectors ? kChunk : 1;
  RopeShares shares{problem.pairs / length, rows.in_place() ? 0 : (rows.width - 2 * problem.pairs) / length};
  if (call.context.stage != Stage::kRun || shares.turns + shares.copied_runs == 0) return info;
  // A turn for every thread, unless that leaves multiprocessors idle.
  shares.block_rows = max_of(min_of(kMostBlockRows / max_of(shares.turns, 1), rows.count / gpu.multiprocessors()), 1);
  gpu.launch(vectors ? rope_kernel<kChunk> : rope_kernel<1>,
             {dim3(ceil_div(rows.count, shares.block_rows)), kRopeThreads, 0, true}, problem, shares);
  return info;
}

CallInfo run(const CudaCall& call, const HadamardProblem& problem) {
  using namespace cuda;
  const Gpu gpu(call);
  const RowMap& rows = problem.rows;
  const bool vectors = holds_vectors(rows);
  const CallInfo info{gpu.kernel_name(vectors ? "hadamard" : "hadamard_unaligned")};
  if (call.context.stage != Stage::kRun) return info;
  const int channels = vectors ? kMaxHadamardWidth : max_of(rows.width, 128);  // of a block
  gpu.launch(vectors ? hadamard_kernel<kChunk> : hadamard_kernel<1>,
             {dim3(ceil_div(rows.count, channels / rows.width)), vectors ? channels / kChunk : channels, 0, true},
             rows);
  return info;
}

}  // namespace attnkit
