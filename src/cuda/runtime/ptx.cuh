// All the assembly that the portable kernels use. The test emulator has a file of the same name, which defines these
// functions for the host, so kernels hold no assembly of their own.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "attnkit/tensor.h"
#include "core/numeric.h"

namespace attnkit::cuda::ptx {

// The block's dynamic shared memory.
__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// A pointer into dynamic shared memory, as the instructions below take it.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// threadIdx.x, read anew: what derives from it is then recomputed here, not held in a register across a long loop.
__device__ __forceinline__ int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

// ---- Asynchronous copies from global to shared memory

// Copies kBytes (4, 8 or 16), or reads nothing and writes zeros if not `valid`.
template <int kBytes = 16>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool valid = true) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{.reg .pred skip; setp.eq.s32 skip, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;}" ::"r"(
            to),
        "l"(from), "r"(int{valid})
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred skip; setp.eq.s32 skip, %3, 0; cp.async.ca.shared.global [%0], [%1], %2, skip;}" ::"r"(to),
        "l"(from), "n"(kBytes), "r"(int{valid})
        : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Tensor cores

// Loads four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

// d[16x8] += a[16x16] * b[16x8], in bfloat16 or float16. With g = lane / 4 and t = lane % 4, a lane holds
//   a[0..3]: rows g, g + 8, g, g + 8, at columns 2t, 2t, 2t + 8, 2t + 8 and the next one
//   b0, b1:  column g, at rows 2t, 2t + 8 and the next one
//   d[0..3]: rows g, g, g + 8, g + 8, at columns 2t, 2t + 1, 2t, 2t + 1
template <DType kType>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == DType::kBFloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(kType == DType::kFloat16);
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// d[16x8] += a[16x32] * b[32x8], in int8. The layout is mma's with four elements to a register in place of two.
__device__ __forceinline__ void mma_int8(int32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Arithmetic. A "pair" is two 16-bit floats in one register, the first in its low half.

// a * b + c in one instruction. Left to itself the compiler widens the factors, and takes three.
__device__ __forceinline__ int64_t wide_product(int a, int b, int64_t c = 0) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(c) : "r"(a), "r"(b));
  return c;
}

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <DType kType>
__device__ __forceinline__ uint32_t make_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// a * b + c for each half, rounded once, with subnormals kept.
template <DType kType>
__device__ __forceinline__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// Two float8 codes, in the low half of `codes`, as an exact float16 pair. NaN stays NaN.
__device__ __forceinline__ uint32_t float8_pair_to_float16(uint32_t codes) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
#else
  // Moved into a float16's fields, a code is 2^-8 of its value. Only NaN's carries into the top exponent bit.
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitude = spread >> 1 & 0x3F803F80;
  pair = (spread & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
  pair = fma_pair<DType::kFloat16>(pair, 0x5C005C00, 0x80008000);
#endif
  return pair;
}

// The same for all four codes of a word.
__device__ __forceinline__ uint2 float8_quad_to_float16(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
#else
  return make_uint2(float8_pair_to_float16(codes), float8_pair_to_float16(codes >> 16));
#endif
}

// Two float8 codes in the low half, rounded and saturated as by to_float8.
__device__ __forceinline__ uint32_t make_float8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return to_float8(low) | uint32_t{to_float8(high)} << 8;
#endif
}

// ---- Synchronisation

// A barrier for `threads` threads, in whole warps. __syncthreads() is id 0.
__device__ __forceinline__ void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards that barrier without waiting.
__device__ __forceinline__ void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A kernel launched with Grid::overlap must call this before it touches global memory.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel start once every block of this one has come this far.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace attnkit::cuda::ptx
