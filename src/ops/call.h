// Argument checking, shared by all operators and back ends. An operator reads like
//
//   Call call(signatures::kRope, x, cos, sin, out, options, context);
//   problem.x = call[x].floats().shape({tokens, kAny}, "[tokens, channels]").view();
//   return call.run(problem);
//
// An error finds an argument's name from its address, so pass arguments on by reference.
#pragma once

#include <array>
#include <ostream>
#include <vector>

#include "core/backend.h"
#include "core/float_mode.h"
#include "core/view.h"
#include "ops/footprint.h"
#include "ops/signatures.h"

namespace attnkit {

// In an expected shape: any extent will do.
constexpr int64_t kAny = -1;

// Up to Tensor::kMaxRank numbers, held by value.
class Shape {
 public:
  Shape(Tensor::Extents extents = {}) {  // NOLINT(google-explicit-constructor)
    for (const int64_t extent : extents) extents_.at(rank_++) = extent;
  }
  explicit Shape(const Tensor& tensor) : extents_(tensor.shape), rank_(tensor.rank) {}

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return extents_.at(axis); }
  Shape operator+(const Shape& rest) const;

 private:
  std::array<int64_t, Tensor::kMaxRank> extents_{};
  int rank_ = 0;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);

// Such a scale may serve a call on any device.
inline bool is_host_scalar(const Tensor& scale) {
  return scale.device.type == DeviceType::kCpu && (scale.rank == 0 || (scale.rank == 1 && scale.shape[0] == 1));
}

// In Argument::view: an axis that the tensor lacks.
constexpr int kNoAxis = -1;

class Call;

// A tensor under examination. One that was left out passes every check but required(), and gives an empty View.
class Argument {
 public:
  Argument(const Call& call, const Tensor& tensor) : call_(&call), origin_(&tensor), tensor_(tensor) {}

  // The same argument with a new axis of size 1.
  Argument unsqueezed(int axis) const;

  const Argument& required() const;
  const Argument& type(std::initializer_list<DType> allowed) const;
  const Argument& floats() const { return type({DType::kFloat32, DType::kFloat16, DType::kBFloat16}); }
  const Argument& integers() const { return type({DType::kInt32, DType::kInt64}); }
  const Argument& rank(int least, int most, const char* meaning) const;
  // `meaning` names the axes for the message, as in "[requests, pages]".
  const Argument& shape(const Shape& expected, const char* meaning) const;
  // The same, but an axis of size 1 fits any extent.
  const Argument& broadcasts_to(const Shape& expected, const char* meaning) const;
  const Argument& contiguous() const;
  // The extent of an axis, which must be from `least` to `most`. `noun` says what it counts.
  int count(int axis, int least, int most, const char* noun) const;

  // Axis i of the view is the tensor's axes[i]. Axes of size 1 get stride 0.
  View view(std::array<int, 4> axes = {0, 1, 2, 3}) const;

  const Tensor& tensor() const { return tensor_; }
  explicit operator bool() const { return static_cast<bool>(tensor_); }
  operator Name() const;  // NOLINT(google-explicit-constructor): a message can mention it

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const;

 private:
  const Argument& match(const Shape& expected, const char* meaning, bool broadcast) const;

  const Call* call_;
  const Tensor* origin_;
  Tensor tensor_;
};

// Only the operators know, so builds with and without CUDA have the same CPU objects.
constexpr bool kBuiltWithCuda = ATTNKIT_WITH_CUDA;

template <class Problem>
CallInfo dispatch(const BackendCall& call, Device device, const Problem& problem) {
  if constexpr (kBuiltWithCuda) {
    if (device.type == DeviceType::kCuda) return run(CudaCall{call, device.index}, problem);
  }
  return run(CpuCall{call}, problem);
}

class Call {
 public:
  // Checks what holds for any argument. Operands are there, enums are in range, and tensors have sound shapes, aligned
  // memory and one device. What the call writes is writable, and overlaps no other argument.
  template <class... Types>
  explicit Call(const Signature<Types...>& signature, const std::remove_cvref_t<Types>&... values)
      : arguments_(signature.arguments(values...)),
        backend_{signature.name, std::get<const Context&>(std::tie(values...))} {
    admit_arguments();
  }

  // Lets errors name the fields of a struct that the operator has put together from its own arguments.
  template <class Struct>
  const Struct& gathered(const Struct& fields) {
    gathered_ = record(fields);
    return fields;
  }

  Argument operator[](const Tensor& tensor) const { return {*this, tensor}; }

  template <class Value>
  Name name(const Value& argument) const {
    static_assert(!std::is_array_v<Value> && !std::is_pointer_v<Value>, "pass the argument, and not its name");
    return name_at(&argument);
  }

  template <class Value, class... Pieces>
  [[noreturn]] void fail(const Value& argument, const Pieces&... pieces) const {
    refuse(backend_.operator_name, name(argument), pieces...);
  }

  const Context& context() const { return backend_.context; }
  Device device() const { return device_; }

  // Whether lengths, tables and slots are to be checked. If so, on_host() makes a view of one readable.
  bool checks_values() const;
  View on_host(const View& view);

  template <class Problem>
  CallInfo run(const Problem& problem) const {
    const bool plans = requires { problem.plan; };
    if (context().stage == Stage::kPlan && !plans)
      backend_.fail("stage", "asks for a plan, but this operator has none");
    if (context().stage != Stage::kRun || has_results_) return dispatch(backend_, device_, problem);
    // An empty result can still have billions of rows.
    Context idle = context();
    idle.stage = Stage::kDescribe;
    return dispatch({backend_.operator_name, idle}, device_, problem);
  }

 private:
  struct Admitted {
    Name name;
    const Tensor* tensor;
    Footprint memory;
    bool written;
  };

  Name name_at(const void* address) const;
  template <class Enum>
  [[noreturn]] void fail_range(const Name& name, Enum value, Enum last) const;
  void admit_arguments();
  void admit(const Name& name, const Tensor& tensor, unsigned traits, const char* may_be);
  void admit_device(const Name& name, Device device);

  FloatMode mode_;
  Fields arguments_;
  Record gathered_{};
  BackendCall backend_;
  union {
    Admitted admitted_[2 * kMaxMergeParts + 3];  // merge_attention takes the most tensors
  };
  size_t admitted_count_ = 0;
  bool has_results_ = false;
  Name first_;
  Device device_;
  std::vector<std::vector<char>> host_copies_;
};

template <class... Pieces>
void Argument::fail(const Pieces&... pieces) const {
  call_->fail(*origin_, pieces...);
}

}  // namespace attnkit
