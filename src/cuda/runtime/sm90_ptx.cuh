// The assembly that only the Hopper kernels use.
#pragma once

#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda::ptx {

// ---- Barriers in shared memory

class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for the whole warp.
  __device__ __forceinline__ void arrive_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // Arrives when this thread's asynchronous copies so far have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Waits until the barrier has completed round `round`, counted from 0. Round -1 is complete from the start.
  __device__ __forceinline__ void wait(int round) {
#ifdef ATTNKIT_BOUNDED_WAITS
    // Faults once the upper half of the timer has ticked twice, after 4 to 9 seconds. Only a wait that fails reads it.
    // The fault is a store to address 0: with a `trap`, ptxas spills and serialises the products.
    asm volatile(
        "{.reg .pred done, late; .reg .b32 low, first, ticks; .reg .b64 time;"
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @done bra end;"
        "mov.u64 time, %%globaltimer; mov.b64 {low, first}, time;"
        "again: mov.u64 time, %%globaltimer; mov.b64 {low, ticks}, time;"
        "sub.s32 ticks, ticks, first; setp.ge.s32 late, ticks, 2;"
        "mov.u64 time, 0; @late st.volatile.global.u32 [time], ticks;"
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; end:}" ::"r"(shared_address(this)),
        "r"(round & 1)
        : "memory");
#else
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(this)),
        "r"(round & 1)
        : "memory");
#endif
  }

 private:
  uint64_t state_;
};

// Orders ordinary writes to shared memory before wgmma's reads of it.
__device__ __forceinline__ void fence_shared_for_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// The inverse of load_matrices.
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

// ---- Registers per thread, for a whole warpgroup

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Warpgroup products

// Describes a matrix of 128-byte swizzled rows: 1024 bytes from 8 rows to the next 8, and `block_bytes` from 64
// columns to the next 64. Adding n moves it 16 n bytes on.
__device__ __forceinline__ uint64_t describe_matrix(uint32_t address, int block_bytes) {
  return (address >> 4 | static_cast<uint32_t>(block_bytes >> 4) << 16) | uint64_t{1024 >> 4 | 1U << 30} << 32;
}

// Keeps the compiler from moving reads and writes of registers across the start or the end of a product.
template <int kGroups>
__device__ __forceinline__ void pin(float (&d)[kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}

__device__ __forceinline__ void pin(float (&x)[2]) { asm volatile("" : "+f"(x[0]), "+f"(x[1])::"memory"); }

template <int kSteps>
__device__ __forceinline__ void pin(uint32_t (&a)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define ATTNKIT_D4(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define ATTNKIT_D32(j) ATTNKIT_D4(j), ATTNKIT_D4(j + 1), ATTNKIT_D4(j + 2), ATTNKIT_D4(j + 3), \
                       ATTNKIT_D4(j + 4), ATTNKIT_D4(j + 5), ATTNKIT_D4(j + 6), ATTNKIT_D4(j + 7)
#define ATTNKIT_SUMS_64 ATTNKIT_D32(0)
#define ATTNKIT_SUMS_128 ATTNKIT_D32(0), ATTNKIT_D32(8)
#define ATTNKIT_SUMS_256 ATTNKIT_D32(0), ATTNKIT_D32(8), ATTNKIT_D32(16), ATTNKIT_D32(24)
#define ATTNKIT_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define ATTNKIT_THIRTY ATTNKIT_TEN() ATTNKIT_TEN(1) ATTNKIT_TEN(2)
#define ATTNKIT_SIXTY ATTNKIT_THIRTY ATTNKIT_TEN(3) ATTNKIT_TEN(4) ATTNKIT_TEN(5)
#define ATTNKIT_NAMES_64 ATTNKIT_THIRTY "%30,%31"
#define ATTNKIT_NAMES_128 ATTNKIT_SIXTY "%60,%61,%62,%63"
#define ATTNKIT_NAMES_256 ATTNKIT_SIXTY ATTNKIT_TEN(6) ATTNKIT_TEN(7) ATTNKIT_TEN(8) ATTNKIT_TEN(9) ATTNKIT_TEN(10) \
                          ATTNKIT_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define ATTNKIT_WGMMA_OF(n, type, operands, ...)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" ATTNKIT_NAMES_##n "}, " operands \
               : ATTNKIT_SUMS_##n : __VA_ARGS__, "l"(b), "n"(int{kAdd}), "n"(int{kRowsAreK}))
#define ATTNKIT_WGMMA(n, operands, ...)                                                            \
  if constexpr (8 * kGroups == n && kType == DType::kBFloat16) ATTNKIT_WGMMA_OF(n, "bf16", operands, __VA_ARGS__); \
  if constexpr (8 * kGroups == n && kType == DType::kFloat16) ATTNKIT_WGMMA_OF(n, "f16", operands, __VA_ARGS__)

// Starts d[64 x n] (+)= a[64 x 16] * b, where n = 8 kGroups. b's rows in memory are its n columns, as keys are, or with
// kRowsAreK its 16 rows, as values are. Each warp holds 16 rows of d, and of an `a` in registers, as mma lays them out.
template <DType kType, bool kAdd, bool kRowsAreK, int kGroups>
__device__ __forceinline__ void wgmma(float (&d)[kGroups][4], uint64_t a, uint64_t b) {
  static_assert(kGroups == 8 || kGroups == 16 || kGroups == 32);
  ATTNKIT_WGMMA(64, "%32, %33, %34, 1, 1, 0, %35;", "l"(a));
  ATTNKIT_WGMMA(128, "%64, %65, %66, 1, 1, 0, %67;", "l"(a));
  ATTNKIT_WGMMA(256, "%128, %129, %130, 1, 1, 0, %131;", "l"(a));
}

template <DType kType, bool kAdd, bool kRowsAreK, int kGroups>
__device__ __forceinline__ void wgmma(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kGroups == 8 || kGroups == 16 || kGroups == 32);
  ATTNKIT_WGMMA(64, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  ATTNKIT_WGMMA(128, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  ATTNKIT_WGMMA(256, "{%128,%129,%130,%131}, %132, %133, 1, 1, %134;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}
// clang-format on

}  // namespace attnkit::cuda::ptx
