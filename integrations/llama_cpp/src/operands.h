// ggml's tensors as attnkit's. ggml numbers axes from the fastest, and attnkit from the slowest.
#pragma once

#include <bit>

#include "attnkit/cache.h"
#include "ggml.h"

namespace attnkit::plugin {

using Axes = std::initializer_list<int>;

// Whether a node has only so many operands and 32-bit parameters. More would come from a later ggml, and might change
// its meaning.
bool has_at_most(const ggml_tensor& node, int operands, int parameters);

inline float float_parameter(const ggml_tensor& node, int index) { return std::bit_cast<float>(node.op_params[index]); }

// Whether a tensor has memory and elements, rows without gaps, and strides of whole elements.
bool has_plain_rows(const ggml_tensor& tensor);
inline bool has_plain_rows(const ggml_tensor& tensor, ggml_type type) {
  return tensor.type == type && has_plain_rows(tensor);
}

// Whether attnkit reads a cache of this type where it lies.
bool is_read_in_place(ggml_type type);

// The given axes of a tensor of such a type, or of int32. Blocks of quantised channels appear as their bytes.
Tensor view(const ggml_tensor& tensor, Axes axes);
Cache cache(const ggml_tensor& tensor, Axes axes);

// `count` entries of an axis, from `first` on.
Tensor slice(Tensor tensor, int axis, int64_t first, int64_t count);

template <class T>
T* row(const ggml_tensor& tensor, int64_t i1, int64_t i2, int64_t i3) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data) + i1 * tensor.nb[1] + i2 * tensor.nb[2] +
                              i3 * tensor.nb[3]);
}

}  // namespace attnkit::plugin
