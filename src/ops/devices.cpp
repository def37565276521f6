#include "ops/call.h"

namespace attnkit {

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> all;
  if constexpr (kBuiltWithCuda) all = cuda::describe_devices();
  all.insert(all.begin(), cpu::describe_device());
  return all;
}

}  // namespace attnkit
