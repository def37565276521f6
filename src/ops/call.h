// Argument checking, shared by all operators and back ends. An operator reads like
//
//   Call call("rope", context);
//   problem.x = call.input("x", x).required().floats().shape({tokens, kAny}, "[tokens, channels]").view();
//   return call.run(problem);
#pragma once

#include <array>
#include <ostream>
#include <vector>

#include "attnkit/merge.h"
#include "core/backend.h"
#include "core/view.h"
#include "ops/footprint.h"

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

// An argument's name: "kv_lens", or "extra.kv_lens" for a field of a struct.
struct Name {
  const char* owner = nullptr;
  const char* field = nullptr;
  const char* subfield = nullptr;

  Name() = default;
  Name(const char* plain) : owner(plain) {}  // NOLINT(google-explicit-constructor)
  // A field of this argument, or a plain name if this one is empty.
  Name operator/(const char* member) const;
  std::string text() const;
};

std::ostream& operator<<(std::ostream& out, const Name& name);

// The tensor with a new axis of size 1.
Tensor unsqueeze(Tensor tensor, int axis);

// In Argument::view: an axis that the tensor lacks.
constexpr int kNoAxis = -1;

class Call;

// A tensor under examination. One that was left out passes every check but required(), and gives an empty View.
class Argument {
 public:
  Argument(const Call& call, Name name, const Tensor& tensor) : call_(call), name_(name), tensor_(tensor) {}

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

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const;

 private:
  const Argument& match(const Shape& expected, const char* meaning, bool broadcast) const;

  const Call& call_;
  Name name_;
  Tensor tensor_;
};

template <class Problem>
CallInfo dispatch(const BackendCall& call, Device device, const Problem& problem) {
  if constexpr (kBuiltWithCuda) {
    if (device.type == DeviceType::kCuda) return run(CudaCall{call, device.index}, problem);
  }
  return run(CpuCall{call}, problem);
}

class Call {
 public:
  Call(const char* operator_name, const Context& context) : backend_{operator_name, context} {}

  // These check what holds for any tensor: a sound shape, aligned memory, and the device of the first one. An output
  // must also be writable and must not overlap another argument, unless it is exactly the input `in_place_of`.
  Argument input(Name name, const Tensor& tensor);
  Argument output(Name name, const Tensor& tensor, const Tensor& in_place_of = {});
  // An output that planning writes too.
  Argument scratch(Name name, const Tensor& tensor);

  template <class... Pieces>
  [[noreturn]] void fail(Name argument, const Pieces&... pieces) const {
    backend_.fail(argument.text(), pieces...);
  }

  // A C++ caller can cast any number to an enum.
  template <class Enum>
  Enum choice(Name name, Enum value, Enum last) const {
    if (value > last) fail(name, "is ", static_cast<int>(value), ", expected 0 to ", static_cast<int>(last));
    return value;
  }

  const Context& context() const { return backend_.context; }
  Device device() const { return device_; }

  // Whether lengths, tables and slots are to be checked. If so, on_host() makes a view of one readable.
  bool checks_values() const;
  View on_host(const View& view);

  template <class Problem>
  CallInfo run(const Problem& problem) {
    admit_context(requires { problem.plan; });
    return dispatch(backend_, device_, problem);
  }

 private:
  struct Admitted {
    Name name;
    const char* data;
    Footprint memory;
    bool written;
  };

  Argument admit(Name name, const Tensor& tensor, bool written, const Tensor& in_place_of);
  void admit_device(Name name, Device device);
  void admit_context(bool plans);

  std::array<Admitted, 2 * kMaxMergeParts + 3> admitted_;  // merge_attention takes the most tensors
  size_t admitted_count_ = 0;
  Name first_;
  Device device_;
  BackendCall backend_;
  std::vector<std::vector<char>> host_copies_;
};

template <class... Pieces>
void Argument::fail(const Pieces&... pieces) const {
  call_.fail(name_, pieces...);
}

}  // namespace attnkit
