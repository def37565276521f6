#include "ops/call.h"

#include <algorithm>
#include <cstring>

namespace attnkit {
namespace {

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis])) return false;
  }
  return true;
}

// Calls visit(owner, field, traits) for each field of a record, or of one that it holds.
void walk(const Record& record, const Name& name, unsigned traits, const auto& visit) {
  for (const Field& field : record.fields()) {
    if (const Record* inner = std::get_if<Record>(&field.value)) {
      walk(*inner, name_of(field, name), traits_within(field, traits), visit);
    } else {
      visit(name, field, traits_within(field, traits));
    }
  }
}

// The fields of the last argument, the Context, go by their own names.
void walk(const Fields& arguments, const auto& visit) {
  for (const Field& field : arguments) {
    const Record* record = std::get_if<Record>(&field.value);
    const Name name = Name() / (&field + 1 == arguments.end() ? nullptr : field.name);
    record ? walk(*record, name, field.traits, visit) : visit(Name{}, field, field.traits);
  }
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

Argument Argument::unsqueezed(int axis) const {
  Argument wider = *this;
  Tensor& tensor = wider.tensor_;
  for (int i = tensor.rank++; i > axis; --i) {
    tensor.shape.at(i) = tensor.shape[i - 1];
    tensor.strides.at(i) = tensor.strides[i - 1];
  }
  tensor.shape.at(axis) = 1;
  tensor.strides.at(axis) = 0;
  return wider;
}

Argument::operator Name() const { return call_->name(*origin_); }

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

// A record shares its address with its first field, and so is named like that.
Name Call::name_at(const void* address) const {
  std::optional<Name> found;
  const auto search = [&](const Name& owner, const Field& field, unsigned /*traits*/) {
    Name name = name_of(field, owner);
    const auto at = [](const auto& value) -> const void* {
      if constexpr (std::is_pointer_v<std::decay_t<decltype(value)>>) return value;
      return nullptr;
    };
    const Choice* choice = std::get_if<Choice>(&field.value);
    if (!found && address == (choice ? choice->value : std::visit(at, field.value))) found = name;
    const auto* list = field.get<std::span<const Tensor>>();
    for (name.index = 0; list && !found && name.index < std::ssize(*list); ++name.index) {
      if (address == &(*list)[name.index]) found = name;
    }
  };
  walk(arguments_, search);
  if (gathered_.object) walk(gathered_, {}, 0, search);
  if (!found) throw std::logic_error(std::string(backend_.operator_name) + " refused a copy of an argument");
  return *found;
}

// A C++ caller can cast any number to an enum.
template <class Enum>
void Call::fail_range(const Name& name, Enum value, Enum last) const {
  refuse(backend_.operator_name, name, "is ", static_cast<int>(value), ", expected 0 to ", static_cast<int>(last));
}

void Call::admit_arguments() {
  if (context().stage > Stage::kPlan) fail_range(Name() / "stage", context().stage, Stage::kPlan);
  if (context().threads < 0) backend_.fail("threads", "is ", context().threads, ", expected 0 or more");
  walk(arguments_, [this](const Name& owner, const Field& field, unsigned traits) {
    if (const Tensor* tensor = field.get<Tensor>()) {
      if (*tensor || !(traits & kOptional)) admit(name_of(field, owner), *tensor, traits, field.may_be);
    } else if (const auto* list = field.get<std::span<const Tensor>>()) {
      if (list->empty() || list->size() > kMaxMergeParts) {
        fail(*list, "has ", list->size(), " parts, expected 1 to ", kMaxMergeParts);
      }
      Name part = name_of(field, owner);
      for (part.index = 0; part.index < std::ssize(*list); ++part.index)
        admit(part, (*list)[part.index], traits, nullptr);
    } else if (const Choice* choice = std::get_if<Choice>(&field.value); choice && *choice->value > choice->last) {
      fail_range(name_of(field, owner), *choice->value, choice->last);
    }
  });
  (*this)[context().workspace].contiguous();
}

void Call::admit_device(const Name& name, Device device) {
  const auto fail = [&](const auto&... pieces) { refuse(backend_.operator_name, name, pieces...); };
  if (device.type > DeviceType::kCuda) fail_range(name / "device", device.type, DeviceType::kCuda);
  if (device.type == DeviceType::kCpu) device.index = 0;
  if (device.type == DeviceType::kCuda && !kBuiltWithCuda) {
    fail("is on ", device, ", but this build of attnkit has no CUDA kernels. Put the CUDA toolkit's nvcc on ",
         "PATH and build it again, with -DATTNKIT_CUDA=ON (pip: -Ccmake.define.ATTNKIT_CUDA=ON)");
  }
  if (!first_.path[0]) {
    first_ = name;
    device_ = device;
  }
  if (device != device_) fail("is on ", device, ", but ", first_, " is on ", device_);
}

void Call::admit(const Name& name, const Tensor& tensor, unsigned traits, const char* may_be) {
  const auto fail = [&](const auto&... pieces) { refuse(backend_.operator_name, name, pieces...); };
  if (!tensor) fail("is required");
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) fail("has rank ", tensor.rank);
  if (tensor.dtype > DType::kFloat64) fail_range(name / "dtype", tensor.dtype, DType::kFloat64);
  const std::optional<Footprint> memory = Footprint::of(tensor);
  if (!memory) fail("has shape ", Shape(tensor), " and strides that no memory can hold");
  const bool host_scalar = (traits & kScale) && is_host_scalar(tensor);
  if (!host_scalar) admit_device(name, tensor.device);

  const Stage stage = context().stage;
  const bool written = writes(traits, tensor, stage);
  const bool result = writes(traits, tensor, Stage::kRun) && !(traits & kScratch);
  if (tensor.read_only && (written || result)) fail("is read-only, but this call writes it");
  if (memory->empty() || stage == Stage::kDescribe || (result && !written)) return;
  has_results_ |= result;

  const auto address = [](const Tensor& of) { return reinterpret_cast<uintptr_t>(of.data); };
  if (!tensor.data) fail("has elements, but its data pointer is null");
  if (address(tensor) % size_of(tensor.dtype) != 0) fail("is not aligned to its element size");
  if (written && memory->may_alias()) fail("has strides under which its elements overlap");
  if (host_scalar && device_.type != DeviceType::kCpu) return;
  for (const Admitted& other : std::span(admitted_, admitted_count_)) {
    if (!written && !other.written) continue;
    const bool in_place =
        may_be && other.name.index <= 0 && !strcmp(may_be, other.name.path[0]) && same_view(tensor, *other.tensor);
    if (!in_place && overlap(*memory, other.memory, static_cast<int64_t>(address(*other.tensor) - address(tensor)))) {
      refuse(backend_.operator_name, written ? name : other.name, "overlaps ", written ? other.name : name);
    }
  }
  admitted_[admitted_count_++] = {name, &tensor, *memory, written};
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
        if (admitted_[i].tensor->data != view.data) continue;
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
