// The few functions of the driver that attnkit needs. They are asked of the runtime, so that the library does not link
// to the driver.
#pragma once

#include <cuda_runtime.h>

namespace attnkit::cuda {

// The function as CUDA 12.0 declares it, or null.
void* driver_function(const char* name);

// Makes a context of one GPU current on this thread, and then restores what was current, even if that was nothing.
// cudaSetDevice could only go back by creating a context on the thread's default GPU.
class ContextScope {
 public:
  ContextScope() = default;
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  cudaError_t enter(int device);

 private:
  bool pushed_ = false;
};

}  // namespace attnkit::cuda
