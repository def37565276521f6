// The seam between operators and back ends. An operator lowers its arguments to a problem, and each back end overloads
//
//   CallInfo run(const CpuCall&, const Problem&);      CallInfo run(const CudaCall&, const Problem&);
//
// which is declared beside the problem. It honours Context::stage, and raises before it writes anything.
#pragma once

#include "attnkit/context.h"
#include "core/refusal.h"

namespace attnkit {

struct BackendCall {
  const char* operator_name;
  const Context& context;

  template <class... Pieces>
  [[noreturn]] void fail(const char* argument, const Pieces&... pieces) const {
    refuse(operator_name, Name() / argument, pieces...);
  }

  // The caller's scratch memory, or null if the back end must allocate its own. It may have any alignment.
  char* supplied_workspace(size_t bytes) const {
    if (!context.workspace) return context.allocate ? static_cast<char*>(context.allocate(bytes)) : nullptr;
    const auto given = static_cast<size_t>(context.workspace.elements()) * size_of(context.workspace.dtype);
    if (given < bytes) fail("workspace", "has ", given, " bytes, but this call needs ", bytes);
    return static_cast<char*>(context.workspace.data);
  }
};

struct CpuCall : BackendCall {};

struct CudaCall : BackendCall {
  int device;
};

namespace cpu {
DeviceInfo describe_device();
}

namespace cuda {
std::vector<DeviceInfo> describe_devices();
// Waits for the call's stream.
void copy_to_host(const CudaCall& call, void* to, const void* from, size_t bytes);
}  // namespace cuda

}  // namespace attnkit
