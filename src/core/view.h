#pragma once

#include "attnkit/tensor.h"
#include "core/numeric.h"

namespace attnkit {

ATTNKIT_INLINE float load_float(const void* at, DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return *static_cast<const float*>(at);
    case DType::kBFloat16:
      return from_bfloat16(*static_cast<const uint16_t*>(at));
    case DType::kFloat16:
      return from_float16(*static_cast<const uint16_t*>(at));
    case DType::kFloat8E4M3:
      return from_float8(*static_cast<const uint8_t*>(at));
    case DType::kInt32:
      return static_cast<float>(*static_cast<const int32_t*>(at));
    default:
      return *static_cast<const int8_t*>(at);
  }
}

ATTNKIT_INLINE void store_float(void* at, DType dtype, float x) {
  switch (dtype) {
    case DType::kFloat32:
      *static_cast<float*>(at) = x;
      break;
    case DType::kBFloat16:
      *static_cast<uint16_t*>(at) = to_bfloat16(x);
      break;
    case DType::kFloat16:
      *static_cast<uint16_t*>(at) = to_float16(x);
      break;
    case DType::kFloat8E4M3:
      *static_cast<uint8_t*>(at) = to_float8(x);
      break;
    default:
      *static_cast<int8_t*>(at) = to_int8(x);
  }
}

// A checked tensor as kernels see it: up to four axes with strides in bytes, and no extents. An axis that the tensor
// lacks has stride 0, so broadcasting needs no code.
struct View {
  char* data = nullptr;
  int64_t stride[4] = {};
  DType dtype = DType::kNone;

  ATTNKIT_INLINE explicit operator bool() const { return dtype != DType::kNone; }

  template <class T = char>
  ATTNKIT_INLINE T* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return reinterpret_cast<T*>(data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
  }

  // An int32 or int64 element.
  ATTNKIT_INLINE int64_t integer(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return dtype == DType::kInt64 ? *at<int64_t>(i, j, k, l) : *at<int32_t>(i, j, k, l);
  }

  // The same, forced into a range: values in device memory are never trusted.
  ATTNKIT_INLINE int clamped(int low, int high, int64_t i, int64_t j = 0, int64_t k = 0) const {
    return static_cast<int>(clamp_to<int64_t>(integer(i, j, k), low, high));
  }

  ATTNKIT_INLINE float real(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return load_float(at(i, j, k, l), dtype);
  }
};

}  // namespace attnkit
