#include "gpu_read.h"

namespace attnkit::python {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;

__global__ void read_kernel(uint4* memory) {
  uint4* first = memory + size_t{blockIdx.x} * kThreads * kLoads + threadIdx.x;
  unsigned bits = 0;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const uint4 value = first[load * kThreads];
    bits |= value.x | value.y | value.z | value.w;
  }
  // Random data never gets here, but the compiler must keep the loads to know that.
  if (bits == 1) first->x = 0;
}

}  // namespace

cudaError_t read_gpu_memory(void* memory, size_t bytes) {
  read_kernel<<<bytes / (sizeof(uint4) * kThreads * kLoads), kThreads>>>(static_cast<uint4*>(memory));
  return cudaGetLastError();
}

}  // namespace attnkit::python
