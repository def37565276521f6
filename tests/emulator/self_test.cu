// The emulator must notice the mistakes that it is there to find. The operators' tests show that it runs correct code.
#include <algorithm>
#include <cstring>
#include <string>

#include "cuda/mla_layer/sm90_tma.cuh"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/ptx.cuh"

namespace {

namespace ptx = attnkit::cuda::ptx;

constexpr int kThreads = 64;
constexpr int kSharedBytes = 16 * kThreads;

alignas(16) float ones[4 * kThreads];

__device__ void require(bool holds) {
  if (!holds) __trap();
}

template <class T, bool kWaits>
__global__ void reads_another_warps_value() {
  __shared__ T values[kThreads];
  values[threadIdx.x] = 1;
  if (kWaits) __syncthreads();
  require(values[threadIdx.x ^ 32] == 1);
}

template <bool kWaits>
__global__ void reads_another_lanes_value() {
  auto* values = reinterpret_cast<float*>(ptx::dynamic_shared());
  values[threadIdx.x] = 1;
  if (kWaits) __syncwarp();
  require(values[threadIdx.x ^ 1] == 1);
}

template <int kPending>
__global__ void reads_its_copy() {
  auto* values = reinterpret_cast<float*>(ptx::dynamic_shared()) + 4 * threadIdx.x;
  ptx::copy_async(ptx::shared_address(values), ones + 4 * threadIdx.x);
  ptx::commit_copies();
  ptx::wait_copies<kPending>();
  require(values[3] == 1);
}

__global__ void finds_static_memory_poisoned() {
  __shared__ float value;
  require(isnan(value));
  __syncthreads();
  value = 0;
}

__global__ void votes_after_a_warp_has_left() {
  if (threadIdx.x < 32) return;
  require(__syncthreads_count(threadIdx.x % 4 == 0) == 8);
  require(__match_any_sync(~0U, threadIdx.x / 8) == 0xFFU << (threadIdx.x & 24));
  require(__shfl_down_sync(~0U, threadIdx.x, 3, 8) == threadIdx.x + (threadIdx.x % 8 < 5 ? 3 : 0));
}

__global__ void spins_until_the_last_thread_runs() {
  __shared__ volatile int flag;
  if (threadIdx.x == kThreads - 1) flag = 1;
  while (flag != 1) __nanosleep(1);
}

__global__ void waits_at_two_barriers() { ptx::sync_threads(1 + threadIdx.x / 32, kThreads); }

__global__ void splits_a_warp() {
  if (threadIdx.x % 2) __syncwarp();
  __syncthreads();
}

__global__ void loads_a_misaligned_vector() { require(reinterpret_cast<const float4*>(ones + threadIdx.x)->x == 1); }

[[maybe_unused]] __global__ void overruns_shared_memory() { ptx::dynamic_shared()[kSharedBytes - 1 + threadIdx.x] = 0; }

__global__ void loads_matrices_out_of_bounds() {
  uint32_t registers[4];
  ptx::load_matrices(registers, ptx::shared_address(ptx::dynamic_shared()) + 32 * threadIdx.x);
}

__global__ void multiplies_with_half_a_warp() {
  int32_t sums[4] = {};
  if (threadIdx.x % 2) ptx::mma_int8(sums, {0, 0, 0, 0}, 0, 0);
}

// The tile has 4 rows of 128 bytes.
template <int kAnnounced, bool kWaits>
__global__ void loads_a_tile() {
  __shared__ ptx::Barrier landed;
  if (threadIdx.x == 0) landed.init(1);
  __syncthreads();
  if (threadIdx.x == kThreads - 1) {
    ptx::arrive_with_tiles(landed, kAnnounced);
    ptx::load_tile(ptx::shared_address(ptx::dynamic_shared()), {.tile_rows = 4}, 0, 0, 0, landed);
  }
  if (kWaits) landed.wait(0);
}

}  // namespace

int main() {
  std::fill(std::begin(ones), std::end(ones), 1.F);
  int failures = 0;
  const auto expect = [&](void (*kernel)(), const char* wanted, const emulator::Site& site = emulator::Site()) {
    const cudaLaunchConfig_t config{.blockDim = dim3(kThreads), .dynamicSmemBytes = kSharedBytes};
    const char* message = cudaGetErrorString(cudaLaunchKernelEx(&config, kernel));
    if (strstr(message, wanted)) return;
    printf("%s: expected \"%s\", got \"%s\"\n", site.text().c_str(), wanted, message);
    ++failures;
  };
  expect(reads_its_copy<0>, "invalid device context");
  attnkit::cuda::ContextScope context;
  context.enter(0);
  expect(reads_another_warps_value<int, true>, "no error");
  expect(reads_another_warps_value<int, false>, "trap");
  expect(reads_another_lanes_value<true>, "no error");
  expect(reads_another_lanes_value<false>, "trap");
  expect(reads_its_copy<0>, "no error");
  expect(reads_its_copy<1>, "trap");
  expect(finds_static_memory_poisoned, "no error");
  expect(finds_static_memory_poisoned, "no error");
  expect(votes_after_a_warp_has_left, "no error");
  expect(spins_until_the_last_thread_runs, "no error");
  expect(waits_at_two_barriers, "deadlock");
  expect(splits_a_warp, "deadlock");
  expect(loads_a_misaligned_vector, "misaligned");
  expect(loads_matrices_out_of_bounds, "out of bounds");
  expect(multiplies_with_half_a_warp, "all 32 lanes");
  expect(loads_a_tile<512, true>, "no error");
  expect(loads_a_tile<528, true>, "16 more bytes");
  expect(loads_a_tile<496, true>, "16 fewer bytes");
  expect(loads_a_tile<0, true>, "512 fewer bytes");
  expect(loads_a_tile<528, false>, "16 more bytes");
#ifndef __SANITIZE_ADDRESS__  // which would end the process first
  expect(overruns_shared_memory, "past the end");
#endif
  printf("emulator: %d checks failed\n", failures);
  return failures;
}
