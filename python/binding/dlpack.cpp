#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>
#include <unordered_map>

#ifdef ATTNKIT_EMULATOR
#include "controls.h"
#endif

namespace attnkit::python {
namespace {

namespace nb = nanobind;

// DLPack 1's wrapper. nanobind's ndarray hides the read-only flag, which the library needs to name the argument.
struct VersionedTensor {
  uint32_t major, minor;
  void* owner;
  void* deleter;
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};
constexpr uint64_t kReadOnlyFlag = 1;

// The start of DLPack 1's DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major, minor;
  void* older_api;
  void* allocate;
  void* to_managed;
  void* from_managed;
  int (*view)(void* array, nb::dlpack::dltensor* out);
};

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
  if (from.ndim > Tensor::kMaxRank) throw std::invalid_argument("has " + std::to_string(from.ndim) + " axes");
  Tensor tensor;
  tensor.data = static_cast<char*>(from.data) + from.byte_offset;
  tensor.dtype = to_dtype(from.dtype);
  tensor.device = to_device(from.device);
  tensor.rank = from.ndim;
  int64_t dense_stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; dense_stride *= from.shape[axis--]) {
    tensor.shape[axis] = from.shape[axis];
    tensor.strides[axis] = from.strides ? from.strides[axis] : dense_stride;
  }
  return tensor;
}

// The table gives no read-only flag, so it serves only torch, whose tensors are all writable.
const ExchangeApi* exchange_api(nb::handle array) {
  static const nb::handle torch_of = nb::object(nb::module_::import_("attnkit._arrays").attr("torch_of")).release();
  static std::unordered_map<PyObject*, const ExchangeApi*> by_type;
  const nb::handle type = array.type();
  if (const auto known = by_type.find(type.ptr()); known != by_type.end()) return known->second;

  const ExchangeApi* api = nullptr;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!torch_of(array).is_none() && PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major != 1 || !api->view) api = nullptr;
  }
  return by_type[type.inc_ref().ptr()] = api;  // the reference keeps another type from taking its address
}

}  // namespace

Tensor view_capsule(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* versioned = static_cast<VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (versioned->major != 1) throw std::invalid_argument("uses DLPack " + std::to_string(versioned->major));
    Tensor tensor = to_tensor(versioned->tensor);
    tensor.read_only = (versioned->flags & kReadOnlyFlag) != 0;
    return tensor;
  }
  const auto* tensor = static_cast<nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw nb::python_error();
  return to_tensor(*tensor);
}

std::optional<Tensor> view_directly(nb::handle array) {
  const ExchangeApi* api = exchange_api(array);
  if (!api) return std::nullopt;
  nb::dlpack::dltensor tensor;
  if (api->view(array.ptr(), &tensor) == 0) return to_tensor(tensor);
  PyErr_Clear();  // its message comes with a C++ backtrace; the capsule's is the plain one
  return std::nullopt;
}

}  // namespace attnkit::python
