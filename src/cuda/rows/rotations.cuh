#pragma once

#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

// Pair (a, b), turned. The order of operations is the CPU's.
__device__ __forceinline__ float turn_first(float a, float b, float cos, float sin) { return fmaf(b, -sin, a * cos); }
__device__ __forceinline__ float turn_second(float a, float b, float cos, float sin) { return fmaf(a, sin, b * cos); }

// The Hadamard transform of rows that lie end to end across the block, kRun channels to a thread. Every thread must
// call it. `exchange` is shared memory for all their channels.
template <int kRun>
__device__ __forceinline__ void hadamard_across_block(float (&x)[kRun], int width, float* exchange) {
  const int thread = ptx::thread_index();
  const float scale = 1 / sqrtf(static_cast<float>(width));
#pragma unroll
  for (int i = 0; i < kRun; ++i) x[i] = __fmul_rn(x[i], scale);
#pragma unroll
  for (int distance = 1; distance < kRun; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i & distance) continue;
      const float low = x[i];
      x[i] = low + x[i + distance];
      x[i + distance] = low - x[i + distance];
    }
  }
  for (int distance = 1; distance * kRun < width; distance *= 2) {
    const bool across_warps = distance >= 32;
    if (across_warps) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRun; ++i) exchange[i * blockDim.x + thread] = x[i];
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float partner =
          across_warps ? exchange[i * blockDim.x + (thread ^ distance)] : __shfl_xor_sync(~0U, x[i], distance);
      x[i] = partner + (thread & distance ? -x[i] : x[i]);
    }
  }
}

}  // namespace attnkit::cuda
