// The assembly that only the streaming product uses.
#pragma once

#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda::ptx {

// 16 bytes that no kernel in flight writes and that are read only once, so that the caches drop them first. If not
// `valid`, it reads nothing and gives zeros.
__device__ __forceinline__ uint4 load_once(const void* from, bool valid) {
  uint4 x{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.nc.L2::256B.v4.b32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(from), "r"(int{valid}));
  return x;
}

// Asks L2 for some memory, on a GPU that can do so in one instruction. The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_span(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace attnkit::cuda::ptx
