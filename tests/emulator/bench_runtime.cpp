#include "bench_runtime.h"

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "../../python/binding/bench/gpu_read.h"
#include "controls.h"
#include "shared_memory.h"

// NOLINTBEGIN(readability-identifier-naming)
struct CUgraph_st {
  std::function<bool()> replay;
};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

template <class Handle>
cudaError_t give(Handle* to, std::type_identity_t<Handle> made) {
  *to = made;
  return cudaSuccess;
}

template <class Object>
cudaError_t destroy(Object* object) {
  delete object;
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }

cudaError_t cudaSetDevice(int device) {
  if (device != 0) return cudaErrorInvalidDevice;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  emulator::poison(*memory, bytes / 4 * 4);
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* memory, int byte, size_t bytes) {
  memset(memory, byte, bytes);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int /*kind*/) {
  memcpy(to, from, bytes);
  return cudaStreamSynchronize(nullptr);
}

// There is one stream, but callers tell a stream of their own from the default one by its address.
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  static char only;
  return give(stream, reinterpret_cast<cudaStream_t>(&only));
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/, int /*mode*/) {
  emulator::begin_capture();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  emulator::end_capture();
  return give(graph, new CUgraph_st{emulator::captured()});
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, int /*flags*/) {
  return give(executable, new CUgraph_st(*graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  return executable->replay() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }

cudaError_t cudaEventCreate(cudaEvent_t* event) { return give(event, new CUevent_st); }

cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event) { return give(&event->time, std::chrono::steady_clock::now()); }

cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaStreamSynchronize(nullptr); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(stop->time - start->time).count());
}
// NOLINTEND(readability-identifier-naming)

cudaError_t attnkit::python::read_gpu_memory(void* memory, size_t bytes) {
  const auto* first = static_cast<const volatile char*>(memory);
  for (size_t at = 0; at < bytes; at += 64) [[maybe_unused]] const char byte = first[at];
  return cudaSuccess;
}
