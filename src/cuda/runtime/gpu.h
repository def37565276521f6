// The host side of every CUDA operator: the device, the kernel set, scratch memory and checked launches.
#pragma once

#include <cuda_runtime.h>

#include <string_view>

#include "core/backend.h"
#include "core/workspace.h"
#include "cuda/runtime/driver.h"

namespace attnkit::cuda {

using WorkspaceLayout = AlignedLayout<256>;

struct KernelSet {
  std::string_view name;
  int shared_bytes;  // the most that a block may use
  bool hopper;       // wgmma kernels where they apply, and launches that overlap
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  bool overlap = false;  // may start before the previous kernel ends: see ptx::wait_for_previous_kernel
};

struct DeviceFacts;

// One call's hold on its GPU. It makes the device current, and restores the caller's when it ends.
class Gpu {
 public:
  explicit Gpu(const CudaCall& call);
  ~Gpu();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  const KernelSet& kernel_set() const { return *kernel_set_; }
  int multiprocessors() const;
  // How many blocks with this much dynamic shared memory fit one multiprocessor under the kernel set's limit.
  int blocks_that_fit(int shared_bytes) const;

  // "<kernel set>/<kernel>", for CallInfo.
  std::string_view kernel_name(std::string_view kernel) const;

  // Uninitialised scratch memory. Ask once per call, before the first launch.
  char* workspace(const WorkspaceLayout& layout);

  // Does nothing for an empty grid.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, std::type_identity_t<Parameters>... arguments) const {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
    cudaLaunchAttribute attribute;
    const cudaLaunchConfig_t config = configure(reinterpret_cast<const void*>(kernel), grid, attribute);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(call_.context.stream); }
  // Throws DeviceError unless `status` is success.
  void check(cudaError_t status) const;

 private:
  cudaLaunchConfig_t configure(const void* kernel, const Grid& grid, cudaLaunchAttribute& attribute) const;

  const CudaCall& call_;
  const DeviceFacts* facts_ = nullptr;
  const KernelSet* kernel_set_ = nullptr;
  ContextScope context_;
  void* owned_workspace_ = nullptr;
};

}  // namespace attnkit::cuda
