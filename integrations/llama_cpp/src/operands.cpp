#include "operands.h"

#include <algorithm>
#include <span>
#include <string_view>

namespace attnkit::plugin {
namespace {

DType element_of(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return DType::kFloat32;
    case GGML_TYPE_F16:
      return DType::kFloat16;
    case GGML_TYPE_BF16:
      return DType::kBFloat16;
    case GGML_TYPE_I32:
      return DType::kInt32;
    case GGML_TYPE_Q8_0:
    case GGML_TYPE_Q4_0:
      return DType::kUInt8;
    default:  // by name, since not every ggml has it
      return ggml_type_name(type) == std::string_view("f8_e4m3") ? DType::kFloat8E4M3 : DType::kNone;
  }
}

}  // namespace

bool has_at_most(const ggml_tensor& node, int operands, int parameters) {
  const auto is_set = [](auto entry) { return entry != decltype(entry){}; };
  return std::ranges::none_of(std::span(node.src).subspan(operands), is_set) &&
         std::ranges::none_of(std::span(node.op_params).subspan(parameters), is_set);
}

bool has_plain_rows(const ggml_tensor& tensor) {
  const size_t size = std::max(size_of(element_of(tensor.type)), 1);
  return tensor.data && !ggml_is_empty(&tensor) && tensor.nb[0] == ggml_type_size(tensor.type) &&
         (tensor.nb[1] | tensor.nb[2] | tensor.nb[3]) % size == 0;
}

bool is_read_in_place(ggml_type type) { return type != GGML_TYPE_I32 && element_of(type) != DType::kNone; }

Tensor view(const ggml_tensor& tensor, Axes axes) {
  Tensor result;
  result.data = tensor.data;
  result.dtype = element_of(tensor.type);
  const int shift = std::countr_zero(static_cast<unsigned>(size_of(result.dtype)));
  for (const int axis : axes) {
    const bool bytes = axis == 0 && result.dtype == DType::kUInt8;
    result.shape[result.rank] =
        bytes ? static_cast<int64_t>(ggml_row_size(tensor.type, tensor.ne[0])) : tensor.ne[axis];
    result.strides[result.rank++] = bytes ? 1 : static_cast<int64_t>(tensor.nb[axis] >> shift);
  }
  return result;
}

Cache cache(const ggml_tensor& tensor, Axes axes) {
  Cache result = view(tensor, axes);
  if (tensor.type == GGML_TYPE_Q8_0) result.format = Format::kQ8_0;
  if (tensor.type == GGML_TYPE_Q4_0) result.format = Format::kQ4_0;
  return result;
}

Tensor slice(Tensor tensor, int axis, int64_t first, int64_t count) {
  if (!tensor) return tensor;
  tensor.data = static_cast<char*>(tensor.data) + first * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  return tensor;
}

}  // namespace attnkit::plugin
