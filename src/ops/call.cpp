#include "ops/call.h"

#include <algorithm>
#include <span>

namespace attnkit {
namespace {

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis])) return false;
  }
  return true;
}

}  // namespace

Shape Shape::operator+(const Shape& rest) const {
  Shape joined = *this;
  for (int axis = 0; axis < rest.rank(); ++axis) joined.extents_.at(joined.rank_++) = rest[axis];
  return joined;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) {
    out << (axis ? ", " : "") << (shape[axis] == kAny ? "any" : std::to_string(shape[axis]));
  }
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.type == DeviceType::kCpu ? out << "cpu" : out << "cuda:" << device.index;
}

Name Name::operator/(const char* member) const {
  Name name = *this;
  (!owner ? name.owner : !field ? name.field : name.subfield) = member;
  return name;
}

std::string Name::text() const {
  std::string joined = owner;
  for (const char* member : {field, subfield}) {
    if (member) joined.append(".").append(member);
  }
  return joined;
}

std::ostream& operator<<(std::ostream& out, const Name& name) { return out << name.text(); }

Tensor unsqueeze(Tensor tensor, int axis) {
  for (int i = tensor.rank++; i > axis; --i) {
    tensor.shape.at(i) = tensor.shape[i - 1];
    tensor.strides.at(i) = tensor.strides[i - 1];
  }
  tensor.shape.at(axis) = 1;
  tensor.strides.at(axis) = 0;
  return tensor;
}

const Argument& Argument::required() const {
  if (!tensor_) fail("is required");
  return *this;
}

const Argument& Argument::type(std::initializer_list<DType> allowed) const {
  if (!tensor_ || std::ranges::find(allowed, tensor_.dtype) != allowed.end()) return *this;
  std::string names;
  for (const DType* dtype = allowed.begin(); dtype != allowed.end(); ++dtype) {
    if (std::find(allowed.begin(), dtype, *dtype) != dtype) continue;
    names.append(names.empty() ? "" : " or ").append(name_of(*dtype));
  }
  fail("has type ", tensor_.dtype, ", expected ", names);
}

const Argument& Argument::rank(int least, int most, const char* meaning) const {
  if (tensor_ && (tensor_.rank < least || tensor_.rank > most)) {
    fail("has shape ", Shape(tensor_), ", expected ", meaning);
  }
  return *this;
}

const Argument& Argument::match(const Shape& expected, const char* meaning, bool broadcast) const {
  if (!tensor_) return *this;
  bool fits = tensor_.rank == expected.rank();
  for (int axis = 0; fits && axis < tensor_.rank; ++axis) {
    const int64_t extent = tensor_.shape[axis];
    fits = expected[axis] == kAny || extent == expected[axis] || (broadcast && extent == 1);
  }
  if (!fits) fail("has shape ", Shape(tensor_), ", expected ", meaning, " = ", expected);
  return *this;
}

const Argument& Argument::shape(const Shape& expected, const char* meaning) const {
  return match(expected, meaning, false);
}

const Argument& Argument::broadcasts_to(const Shape& expected, const char* meaning) const {
  return match(expected, meaning, true);
}

const Argument& Argument::contiguous() const {
  if (!tensor_ || tensor_.elements() == 0) return *this;
  int64_t expected = 1;
  for (int axis = tensor_.rank - 1; axis >= 0; expected *= tensor_.shape[axis--]) {
    if (tensor_.shape[axis] > 1 && tensor_.strides[axis] != expected) {
      fail("must be contiguous, but axis ", axis, " has stride ", tensor_.strides[axis]);
    }
  }
  return *this;
}

int Argument::count(int axis, int least, int most, const char* noun) const {
  if (!tensor_) return 0;
  const int64_t extent = tensor_.size(axis);
  if (extent < least || extent > most) fail("has ", extent, " ", noun, ", expected ", least, " to ", most);
  return static_cast<int>(extent);
}

View Argument::view(std::array<int, 4> axes) const {
  // Back ends compute addresses in a tensor that is empty or only described, which C++ forbids from a null pointer.
  constexpr uintptr_t kNowhere = uintptr_t{1} << (8 * sizeof(void*) - 2);
  View view{.data = static_cast<char*>(tensor_.data), .dtype = tensor_.dtype};
  if (tensor_ && !view.data) view.data = reinterpret_cast<char*>(kNowhere);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = axes[i];
    if (axis != kNoAxis && axis < tensor_.rank && tensor_.shape[axis] > 1) {
      view.stride[i] = tensor_.strides[axis] * size_of(tensor_.dtype);
    }
  }
  return view;
}

void Call::admit_device(Name name, Device device) {
  if (choice(name / "device", device.type, DeviceType::kCuda) == DeviceType::kCpu) device.index = 0;
  if (device.type == DeviceType::kCuda && !kBuiltWithCuda) {
    fail(name, "is on ", device, ", but this build of attnkit has no CUDA kernels. Put the CUDA toolkit's nvcc on ",
         "PATH and build it again, with -DATTNKIT_CUDA=ON (pip: -Ccmake.define.ATTNKIT_CUDA=ON)");
  }
  if (!first_.owner) {
    first_ = name;
    device_ = device;
  }
  if (device != device_) fail(name, "is on ", device, ", but ", first_, " is on ", device_);
}

Argument Call::input(Name name, const Tensor& tensor) { return admit(name, tensor, false, {}); }

Argument Call::output(Name name, const Tensor& tensor, const Tensor& in_place_of) {
  if (tensor && tensor.read_only) fail(name, "is read-only, but this call writes it");
  return admit(name, tensor, context().stage == Stage::kRun, in_place_of);
}

Argument Call::scratch(Name name, const Tensor& tensor) {
  if (tensor && tensor.read_only) fail(name, "is read-only, but this call writes it");
  return admit(name, tensor, true, {});
}

Argument Call::admit(Name name, const Tensor& tensor, bool written, const Tensor& in_place_of) {
  if (!tensor) return {*this, name, {}};
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) fail(name, "has rank ", tensor.rank);
  choice(name / "dtype", tensor.dtype, DType::kFloat64);
  admit_device(name, tensor.device);
  const std::optional<Footprint> memory = Footprint::of(tensor);
  if (!memory) fail(name, "has shape ", Shape(tensor), " and strides that no memory can hold");
  if (memory->empty() || context().stage == Stage::kDescribe) return {*this, name, tensor};

  const char* data = static_cast<const char*>(tensor.data);
  const auto address = [](const char* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  if (!data) fail(name, "has elements, but its data pointer is null");
  if (address(data) % size_of(tensor.dtype) != 0) fail(name, "is not aligned to its element size");
  if (written && memory->may_alias()) fail(name, "has strides under which its elements overlap");
  bool in_place = same_view(tensor, in_place_of);
  for (const Admitted& other : std::span(admitted_.data(), admitted_count_)) {
    if (!written && !other.written) continue;
    if (in_place && other.data == data && !other.written) {
      in_place = false;  // that was the one input which it may overlap
    } else if (overlap(*memory, other.memory, static_cast<int64_t>(address(other.data) - address(data)))) {
      fail(written ? name : other.name, "overlaps ", written ? other.name : name);
    }
  }
  admitted_.at(admitted_count_++) = {name, data, *memory, written};
  return {*this, name, tensor};
}

void Call::admit_context(bool plans) {
  if (choice("stage", context().stage, Stage::kPlan) == Stage::kPlan && !plans)
    fail("stage", "asks for a plan, but this operator has none");
  if (context().threads < 0) fail("threads", "is ", context().threads, ", expected 0 or more");
  scratch("workspace", context().workspace).contiguous();
}

bool Call::checks_values() const {
  return context().stage != Stage::kDescribe && (device_.type == DeviceType::kCpu || context().check_values);
}

View Call::on_host(const View& view) {
  if constexpr (kBuiltWithCuda) {
    if (device_.type == DeviceType::kCuda && view) {
      // Arguments can share their first element, as two slices of one table do; the copy covers them all.
      const char* begin = view.data;
      const char* end = view.data;
      for (size_t i = 0; i < admitted_count_; ++i) {
        if (admitted_[i].data != view.data) continue;
        begin = std::min<const char*>(begin, view.data + admitted_[i].memory.begin);
        end = std::max<const char*>(end, view.data + admitted_[i].memory.end);
      }
      std::vector<char>& copy = host_copies_.emplace_back(end - begin);
      cuda::copy_to_host({backend_, device_.index}, copy.data(), begin, copy.size());
      View mirrored = view;
      mirrored.data = copy.data() + (view.data - begin);
      return mirrored;
    }
  }
  return view;
}

}  // namespace attnkit
