// The warpgroup product of the MLA layer, whose heads have 192 channels.
#pragma once

#include "cuda/runtime/sm90_ptx.cuh"

namespace attnkit::cuda::ptx {

template <int kGroups>
__device__ __forceinline__ void pin(int32_t (&d)[kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) asm volatile("" : "+r"(d[i / 4][i % 4])::"memory");
}

// clang-format off
#define ATTNKIT_S4(c, j) c(d[j][0]), c(d[j][1]), c(d[j][2]), c(d[j][3])
#define ATTNKIT_S24(c, j) ATTNKIT_S4(c, j), ATTNKIT_S4(c, j + 1), ATTNKIT_S4(c, j + 2), \
                          ATTNKIT_S4(c, j + 3), ATTNKIT_S4(c, j + 4), ATTNKIT_S4(c, j + 5)
#define ATTNKIT_WGMMA_192(c, shape, options)                                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n192" shape " {" ATTNKIT_SIXTY ATTNKIT_TEN(6) ATTNKIT_TEN(7)       \
               ATTNKIT_TEN(8) "%90,%91,%92,%93,%94,%95}, %96, %97, 1" options ";"                                  \
               : ATTNKIT_S24(c, 0), ATTNKIT_S24(c, 6), ATTNKIT_S24(c, 12), ATTNKIT_S24(c, 18) : "l"(a), "l"(b))

// Starts d[64 x 192] += a * b over 32 bytes of each of their rows. b's rows in memory are its columns.
template <DType kType, class Sum>
__device__ __forceinline__ void wgmma_192(Sum (&d)[24][4], uint64_t a, uint64_t b) {
  if constexpr (kType == DType::kInt8) ATTNKIT_WGMMA_192("+r", "k32.s32.s8.s8", "");
  if constexpr (kType == DType::kFloat16) ATTNKIT_WGMMA_192("+f", "k16.f32.f16.f16", ", 1, 1, 0, 0");
  if constexpr (kType == DType::kBFloat16) ATTNKIT_WGMMA_192("+f", "k16.f32.bf16.bf16", ", 1, 1, 0, 0");
}
// clang-format on

}  // namespace attnkit::cuda::ptx
