#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/tensor.h"

namespace attnkit {

/// A caller's own thread pool, used in place of OpenMP.
class Executor {
 public:
  virtual ~Executor() = default;
  /// The most workers that one call may ask for.
  virtual int threads() const = 0;
  /// Calls task(0) ... task(workers - 1) and returns when all have. Tasks neither throw nor wait for each other, so
  /// they may run in any order, even on one thread.
  virtual void run(int workers, const std::function<void(int)>& task) = 0;
};

/// How far a call goes. Every stage takes the same arguments and checks their types and shapes.
enum class Stage : uint8_t {
  kRun,       ///< compute the result
  kDescribe,  ///< only return the CallInfo; no tensor's memory is touched
  kPlan,      ///< attention operators: only read the lengths and fill the options' `plan`
};

/// Where and with what resources an operator runs. The defaults suit most callers.
struct Context {
  Stage stage = Stage::kRun;

  /// CUDA: the cudaStream_t that receives the work. Calls do not wait for it.
  void* stream = nullptr;

  /// CPU: the pool to run on (OpenMP if null), and the most threads to use (the pool's own number if 0).
  Executor* executor = nullptr;
  int threads = 0;

  /// Contiguous scratch memory on the call's device, of at least CallInfo::workspace_bytes. With it, a call allocates
  /// nothing. Its contents do not matter, and two calls that run at once cannot share it.
  Tensor workspace{};

  /// Without a workspace, supplies scratch memory on the call's device that stays valid until the call's work is done.
  /// If this is empty too, attnkit allocates for itself, on CUDA in stream order.
  std::function<void*(size_t bytes)> allocate{};

  /// One of the device's DeviceInfo::kernel_sets. Empty picks the best.
  std::string_view kernel_set{};

  /// CUDA: copy lengths, tables, slots and indices to the host and check them, as the CPU always does. This waits for
  /// the stream. Without it a bad value is skipped or clamped, and never causes an access out of bounds.
  bool check_values = false;
};

/// What every operator returns. It depends only on shapes, types, strides, options and the Context.
struct CallInfo {
  std::string_view kernel;  ///< "<kernel set>/<kernel>", in static storage
  size_t workspace_bytes = 0;
  int64_t plan_size = 0;  ///< int32 elements; 0 for operators that take no plan
  std::string_view
      declined{};  ///< why a faster kernel or path did not take the call, if one did not; in static storage
};

struct DeviceInfo {
  Device device;
  std::string name;
  std::vector<std::string> kernel_sets;  ///< those that it can run, best first
};

/// The CPU, then each GPU that this build can use.
std::vector<DeviceInfo> devices();

}  // namespace attnkit
