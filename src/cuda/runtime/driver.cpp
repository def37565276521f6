#include "cuda/runtime/driver.h"

#include <map>
#include <mutex>

namespace attnkit::cuda {
namespace {

template <class... Parameters>
auto find(const char* name) {
  return reinterpret_cast<int (*)(Parameters...)>(driver_function(name));
}

// Each returns 0 for success. A CUdevice is an int, and a CUcontext a pointer.
struct Driver {
  int (*device_at)(int*, int) = find<int*, int>("cuDeviceGet");
  int (*current_device)(int*) = find<int*>("cuCtxGetDevice");
  int (*retain_primary)(void**, int) = find<void**, int>("cuDevicePrimaryCtxRetain");
  int (*push)(void*) = find<void*>("cuCtxPushCurrent");
  int (*pop)(void**) = find<void**>("cuCtxPopCurrent");
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

// The context that the runtime uses, in every library of the process. It is retained once.
void* primary_context(int device) {
  static std::mutex mutex;
  static std::map<int, void*> contexts;
  const std::scoped_lock lock(mutex);
  void*& context = contexts[device];
  if (!context && driver().retain_primary(&context, device) != 0) context = nullptr;
  return context;
}

}  // namespace

void* driver_function(const char* name) {
  void* entry = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &entry, cudaEnableDefault);
#endif
  return status == cudaSuccess ? entry : nullptr;
}

cudaError_t ContextScope::enter(int device) {
  const auto& [device_at, current_device, retain_primary, push, pop] = driver();
  if (!device_at || !current_device || !retain_primary || !push || !pop) return cudaErrorSymbolNotFound;
  int wanted = 0;
  if (device_at(&wanted, device) != 0) return cudaErrorInvalidDevice;
  // The caller's own context on that GPU stays: its memory and streams belong to it.
  if (int current = 0; current_device(&current) == 0 && current == wanted) return cudaSuccess;
  void* context = primary_context(wanted);
  pushed_ = context && push(context) == 0;
  return pushed_ ? cudaSuccess : cudaErrorDevicesUnavailable;
}

ContextScope::~ContextScope() {
  if (void* popped = nullptr; pushed_) driver().pop(&popped);
}

}  // namespace attnkit::cuda
