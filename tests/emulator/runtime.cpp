#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "controls.h"
#include "cuda/runtime/multiprocessors.h"
#include "shared_memory.h"

namespace emulator {
namespace {

// An H100's. Unless a test lifts the limit, calls use few, and not a power of two, so that small cases already have
// more work than multiprocessors and divide unevenly.
constexpr int kMultiprocessors = 132;
[[maybe_unused]] const int kNoLimit = attnkit::cuda::limit_multiprocessors(6);
constexpr size_t kStatedMemory = 64 << 20;  // which keeps the benchmark's probes small
constexpr int kDefaultSharedLimit = 48 << 10;
constexpr size_t kAllocationAlignment = 256;

using Work = std::function<cudaError_t()>;

std::mutex mutex;  // over the GPU, and all below
std::map<const void*, int> shared_limits;
std::map<void*, std::shared_ptr<void>> allocations;
std::vector<Work> graph;
bool capturing = false;
bool hangs = false;
bool faults = false;
bool faulted = false;
thread_local std::string launch_failure;
// Unlike CUDA's runtime, this one binds no context by itself, as its driver would not.
thread_local int contexts_pushed = 0;

cudaError_t submit(Work work) {
  if (contexts_pushed != 1) return cudaErrorDeviceUninitialized;
  const std::scoped_lock lock(mutex);
  if (faulted) return cudaErrorLaunchFailure;
  if (!capturing) return work();
  graph.push_back(std::move(work));
  return cudaSuccess;
}

int shared_limit(const void* kernel) {
  const std::scoped_lock lock(mutex);
  return shared_limits.try_emplace(kernel, kDefaultSharedLimit).first->second;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> call) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  const bool empty = threads == 0 || grid.x == 0 || grid.y == 0 || grid.z == 0;
  if (empty || threads > kMaxThreads || block.z > 64 || grid.x >> 31 || grid.y >> 16 || grid.z >> 16) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t shared_bytes = config.dynamicSmemBytes;
  if (shared_bytes > static_cast<size_t>(shared_limit(kernel))) return cudaErrorInvalidValue;
  return submit([=, call = std::move(call)] {
    while (hangs) std::this_thread::sleep_for(std::chrono::seconds(1));  // NOLINT(bugprone-infinite-loop)
    faulted = faults;
    launch_failure = faulted ? "a planted fault" : run_grid(grid, block, shared_bytes, call);
    return launch_failure.empty() ? cudaSuccess : cudaErrorLaunchFailure;
  });
}

void begin_capture() {
  const std::scoped_lock lock(mutex);
  graph.clear();
  capturing = true;
}

void end_capture() {
  const std::scoped_lock lock(mutex);
  capturing = false;
}

std::string replay() {
  const std::scoped_lock lock(mutex);
  for (const Work& work : graph) {
    if (const cudaError_t status = work(); status != cudaSuccess) return cudaGetErrorString(status);
  }
  return {};
}

std::function<bool()> captured() {
  const std::scoped_lock lock(mutex);
  return [all = graph] {
    const std::scoped_lock replaying(mutex);
    return std::ranges::all_of(all, [](const Work& work) { return work() == cudaSuccess; });
  };
}

void plant_hang() { hangs = true; }

void plant_fault() { faults = true; }

}  // namespace emulator

// NOLINTBEGIN(readability-identifier-naming)
cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {"emulator", 9, 0, emulator::kMultiprocessors, emulator::kMaxSharedBytes, emulator::kStatedMemory};
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, int /*flags*/) {
  using emulator::contexts_pushed;
  const std::map<std::string_view, void*> functions{
      {"cuDeviceGet", reinterpret_cast<void*>(+[](int* device, int ordinal) { return *device = ordinal; })},
      {"cuCtxGetDevice", reinterpret_cast<void*>(+[](int* device) { return *device = contexts_pushed > 0 ? 0 : 1; })},
      {"cuDevicePrimaryCtxRetain",
       reinterpret_cast<void*>(+[](void** context, int device) { return *context = &emulator::mutex, device; })},
      {"cuCtxPushCurrent", reinterpret_cast<void*>(+[](void*) { return ++contexts_pushed, 0; })},
      {"cuCtxPopCurrent", reinterpret_cast<void*>(+[](void**) { return --contexts_pushed, 0; })}};
  if (!functions.contains(name)) return cudaErrorSymbolNotFound;
  *function = functions.at(name);
  return cudaSuccess;
}

// Every error is returned by the call that causes it.
cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  constexpr const char* kMessages[] = {"no error",
                                       "invalid argument",
                                       "out of memory",
                                       "invalid configuration argument",
                                       "invalid device ordinal",
                                       "too many resources requested for launch",
                                       nullptr,
                                       "operation not permitted when stream is capturing",
                                       "named symbol not found",
                                       "device is busy or unavailable",
                                       "invalid device context"};
  return status == cudaErrorLaunchFailure ? emulator::launch_failure.c_str() : kMessages[status];
}

cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t /*stream*/) {
  if (posix_memalign(memory, emulator::kAllocationAlignment, bytes) != 0) return cudaErrorMemoryAllocation;
  const std::shared_ptr<void> allocation(*memory, free);
  {
    const std::scoped_lock lock(emulator::mutex);
    emulator::allocations[*memory] = allocation;
  }
  // A graph keeps its allocations for as long as it can be replayed.
  return emulator::submit([=] {
    emulator::poison(allocation.get(), bytes / 4 * 4);
    return cudaSuccess;
  });
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t /*stream*/) {
  const std::scoped_lock lock(emulator::mutex);
  return emulator::allocations.erase(memory) == 1 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t /*stream*/) {
  return emulator::submit([=] {
    memset(memory, byte, bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  // A copy to the host waits for the stream.
  if (kind == cudaMemcpyDeviceToHost && cudaStreamSynchronize(stream) != cudaSuccess) {
    return cudaErrorStreamCaptureUnsupported;
  }
  return emulator::submit([=] {
    memcpy(to, from, bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
  const std::scoped_lock lock(emulator::mutex);
  if (emulator::faulted) return cudaErrorLaunchFailure;
  return emulator::capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {0, emulator::shared_limit(kernel)};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  if (value > emulator::kMaxSharedBytes) return cudaErrorInvalidValue;
  const std::scoped_lock lock(emulator::mutex);
  emulator::shared_limits[kernel] = value;
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming)
