#include "attnkit/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "attnkit/error.h"

namespace attnkit {

const char* name_of(DType dtype) {
  constexpr std::array kNames = {"none",    "bool",     "int8",    "uint8",  "int16",         "uint16",
                                 "int32",   "uint32",   "int64",   "uint64", "float8_e4m3fn", "float8_e5m2",
                                 "float16", "bfloat16", "float32", "float64"};
  return kNames.at(static_cast<size_t>(dtype));
}

Tensor::Tensor(void* memory, DType type, Extents extents, Device where)
    : data(memory), dtype(type), device(where), rank(static_cast<int>(extents.size())) {
  if (rank > kMaxRank) throw ArgumentError("Tensor", "extents", "has more than 6 axes");
  std::ranges::copy(extents, shape.begin());
  uint64_t stride = 1;  // unsigned, so that an absurd shape wraps here and is refused by the operator
  for (int axis = rank - 1; axis >= 0; stride *= shape[axis--]) strides[axis] = static_cast<int64_t>(stride);
}

Tensor::Tensor(const void* memory, DType type, Extents extents, Device where)
    : Tensor(const_cast<void*>(memory), type, extents, where) {
  read_only = true;
}

Tensor Tensor::strided(Extents element_strides) const {
  if (std::ssize(element_strides) != rank) throw ArgumentError("Tensor", "strides", "needs one entry per axis");
  Tensor view = *this;
  std::ranges::copy(element_strides, view.strides.begin());
  return view;
}

int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.begin() + rank, int64_t{1}, std::multiplies());
}

}  // namespace attnkit
