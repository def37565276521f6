#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#ifdef ATTNKIT_EMULATOR
#include "controls.h"
#endif

namespace attnkit::python {

// The start of DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* allocate;
  void* to_managed;
  void* from_managed;
  int (*view)(void* array, nb::dlpack::dltensor* out);
};

namespace {

// DLManagedTensor and DLManagedTensorVersioned. nanobind's ndarray hides their flags.
struct Unversioned {
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};
struct Versioned {
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};
constexpr uint64_t kReadOnly = 1;
constexpr uint64_t kIsCopy = 2;  // what is written to it would be lost

DType to_dtype(nb::dlpack::dtype dtype) {
  enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kE4M3 = 10, kE5M2 = 12 };
  constexpr std::pair<Code, DType> kTypes[] = {
      {kBFloat, DType::kBFloat16}, {kInt, DType::kInt32},       {kFloat, DType::kFloat32}, {kFloat, DType::kFloat16},
      {kInt, DType::kInt64},       {kInt, DType::kInt8},        {kUInt, DType::kUInt8},    {kBool, DType::kBool},
      {kE4M3, DType::kFloat8E4M3}, {kE5M2, DType::kFloat8E5M2}, {kFloat, DType::kFloat64}, {kInt, DType::kInt16},
      {kUInt, DType::kUInt16},     {kUInt, DType::kUInt32},     {kUInt, DType::kUInt64}};
  for (const auto& [code, type] : kTypes) {
    if (dtype.code == code && dtype.bits == 8 * size_of(type) && dtype.lanes == 1) return type;
  }
  throw std::invalid_argument("has an element type that attnkit does not know");
}

Device to_device(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
#ifdef ATTNKIT_EMULATOR
      if (emulator::host_is_gpu) return {DeviceType::kCuda, 0};
#endif
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return {DeviceType::kCuda, device.device_id};
    default:
      throw std::invalid_argument("is on a device that is neither a CPU nor a CUDA GPU");
  }
}

Tensor to_tensor(const nb::dlpack::dltensor& from) {
  if (from.ndim < 0 || from.ndim > Tensor::kMaxRank)
    throw std::invalid_argument("has " + std::to_string(from.ndim) + " axes, but the limit is " +
                                std::to_string(Tensor::kMaxRank));
  Tensor tensor;
  tensor.data = static_cast<char*>(from.data) + from.byte_offset;
  tensor.dtype = to_dtype(from.dtype);
  tensor.device = to_device(from.device);
  tensor.rank = from.ndim;
  uint64_t dense_stride = 1;  // an absurd shape wraps here, and the operator refuses it
  for (int axis = tensor.rank - 1; axis >= 0; dense_stride *= from.shape[axis--]) {
    tensor.shape[axis] = from.shape[axis];
    tensor.strides[axis] = from.strides ? from.strides[axis] : static_cast<int64_t>(dense_stride);
  }
  return tensor;
}

// A capsule under its new name no longer calls the deleter itself.
template <class Managed>
Loan take_over(nb::handle capsule, const char* name, const char* used_name) {
  void* managed = PyCapsule_GetPointer(capsule.ptr(), name);
  PyCapsule_SetName(capsule.ptr(), used_name);
  const auto give_back = [](void* pointer) {
    if (auto* self = static_cast<Managed*>(pointer); self->deleter) self->deleter(self);
  };
  return {{}, {managed, give_back}};
}

}  // namespace

Loan consume(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    Loan loan = take_over<Unversioned>(capsule, "dltensor", "used_dltensor");
    loan.tensor = to_tensor(static_cast<Unversioned*>(loan.owner.get())->tensor);
    return loan;
  }
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    throw std::invalid_argument("has a __dlpack__ that returns no fresh DLPack capsule");
  }
  Loan loan = take_over<Versioned>(capsule, "dltensor_versioned", "used_dltensor_versioned");
  const auto& versioned = *static_cast<Versioned*>(loan.owner.get());
  if (versioned.major != 1) {
    throw std::invalid_argument("uses DLPack " + std::to_string(versioned.major) + ", but attnkit knows up to 1");
  }
  loan.tensor = to_tensor(versioned.tensor);
  loan.tensor.read_only = (versioned.flags & (kReadOnly | kIsCopy)) != 0;
  return loan;
}

const ExchangeApi* exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api && api->major != 1) api = api->older;
  return api && api->view ? api : nullptr;
}

std::optional<Tensor> view_directly(const ExchangeApi& api, nb::handle array) {
  nb::dlpack::dltensor tensor;
  if (api.view(array.ptr(), &tensor) == 0) return to_tensor(tensor);
  PyErr_Clear();  // its message comes with a C++ backtrace; the capsule's is the plain one
  return std::nullopt;
}

std::optional<Tensor> view_buffer(nb::handle array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&buffer, PyBuffer_Release);
  constexpr std::pair<std::string_view, DType> kFormats[] = {
      {"f", DType::kFloat32}, {"e", DType::kFloat16}, {"i", DType::kInt32}, {"l", DType::kInt64},
      {"b", DType::kInt8},    {"B", DType::kUInt8},   {"?", DType::kBool}};
  const auto* known = std::ranges::find(kFormats, buffer.format, &std::pair<std::string_view, DType>::first);
  if (known == std::end(kFormats) || size_of(known->second) != buffer.itemsize || buffer.ndim > Tensor::kMaxRank)
    return std::nullopt;
  Tensor tensor(buffer.buf, known->second, {}, to_device({nb::device::cpu::value, 0}));
  tensor.read_only = buffer.readonly != 0;
  tensor.rank = buffer.ndim;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (buffer.strides[axis] % buffer.itemsize != 0) return std::nullopt;
    tensor.shape[axis] = buffer.shape[axis];
    tensor.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return tensor;
}

}  // namespace attnkit::python
