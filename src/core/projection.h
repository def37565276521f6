// Weight matrices in every layout as data, and the arithmetic around a product that all back ends share.
#pragma once

#include "core/backend.h"
#include "core/cache_format.h"

namespace attnkit {

// An axis cut into groups of 1 << shift indices. Strides are in bytes.
struct Axis {
  int64_t inner = 0;
  int64_t outer = 0;
  int shift = kWholeRow;

  ATTNKIT_INLINE bool linear() const { return shift == kWholeRow; }
  ATTNKIT_INLINE int64_t offset(int i) const { return (i >> shift) * outer + (i & ((1 << shift) - 1)) * inner; }
};

// The tiled layout is [rows / 16][columns / g][16][g]. The g columns are those that a dot-product instruction takes
// from one 32-bit lane, so a vector load gives the next step of 16 sums.
constexpr int kTileRows = 16;
constexpr int tile_columns(DType dtype) { return dtype == DType::kInt8 ? 4 : dtype == DType::kBFloat16 ? 2 : 1; }

// A float8 weight's scale covers 1 << kScaleBlockShift columns.
constexpr int kScaleBlockShift = 7;

struct Matrix {
  char* data = nullptr;
  int64_t head_stride = 0;
  Axis row;
  Axis column;
  int heads = 0;
  int rows = 0;
  int columns = 0;
  DType dtype = DType::kNone;
  bool tiled = false;

  ATTNKIT_INLINE explicit operator bool() const { return dtype != DType::kNone; }
  ATTNKIT_INLINE char* at(int head, int r, int c) const {
    return data + head * head_stride + row.offset(r) + column.offset(c);
  }
  ATTNKIT_INLINE Matrix transposed() const { return {data, head_stride, column, row, heads, columns, rows, dtype}; }
};

// What turns a row's sum into its output.
struct RowFinish {
  float scale = 1;
  float bias = 0;
  int32_t integer_bias = 0;

  ATTNKIT_INLINE float operator()(float sum, float /*token_scale*/) const { return sum + bias; }
  ATTNKIT_INLINE float operator()(int32_t sum, float token_scale) const {
    const auto biased = static_cast<int32_t>(static_cast<uint32_t>(sum) + static_cast<uint32_t>(integer_bias));
    return static_cast<float>(biased) * scale * token_scale + bias;
  }
};

struct Linear {
  Matrix weight;
  View scale;  // float32 [row >> scale_row_shift, block of columns]
  View bias;   // [row]
  int scale_row_shift = 0;

  ATTNKIT_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
  ATTNKIT_INLINE bool integer() const { return weight.dtype == DType::kInt8; }
  ATTNKIT_INLINE const float* scale_at(int r, int c) const {
    return scale.at<float>(r >> scale_row_shift, c >> kScaleBlockShift);
  }

  ATTNKIT_INLINE float real(int head, int r, int c) const {
    const float code = load_float(weight.at(head, r, c), weight.dtype);
    return scale ? code * *scale_at(r, c) : code;
  }

  ATTNKIT_INLINE RowFinish finish(int r) const {
    RowFinish row;
    if (integer()) row.scale = *scale.at<float>(r);
    if (bias.dtype == DType::kInt32) {
      row.integer_bias = *bias.at<int32_t>(r);
    } else if (bias) {
      row.bias = bias.real(r);
    }
    return row;
  }
};

// For the two 16-bit float types.
ATTNKIT_INLINE float widen(DType dtype, uint16_t bits) {
  return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
}
ATTNKIT_INLINE uint16_t narrow(DType dtype, float x) {
  return dtype == DType::kBFloat16 ? to_bfloat16(x) : to_float16(x);
}

ATTNKIT_INLINE float round_to(DType dtype, float x) {
  return dtype == DType::kFloat32 ? x : widen(dtype, narrow(dtype, x));
}

// Ascend's vector unit reaches int8 only through float16, and that rounding is part of its results.
ATTNKIT_INLINE int8_t to_int8_via_float16(float x) { return to_int8(round_to(DType::kFloat16, x)); }

// code = i8(x * multiplier + offset), and the sums of such codes are multiplied by token_scale.
struct Quantization {
  float multiplier = 1;
  float offset = 0;
  float token_scale = 1;
};

// How an input of int8 weights is quantised: with a fixed scale and offset, or else token by token.
struct InputQuantizer {
  View scale;
  View offset;

  ATTNKIT_INLINE Quantization for_token(float largest) const {
    if (scale) return {1 / scale.real(0), offset ? offset.real(0) : 0.F, 1};
    const float step = largest / 127;
    return {step == 0 ? 0.F : 1 / step, 0, step};
  }
};

struct PackProblem {
  Linear source;
  Matrix out;
  View out_scale;  // [row], if this quantises

  ATTNKIT_INLINE void pack(int head, int r, int c, float row_scale) const {
    char* to = out.at(head, r, c);
    if (out.dtype != source.weight.dtype) {
      const float x = source.real(head, r, c);
      store_float(to, out.dtype, row_scale == 0 ? 0.F : x / row_scale);
      return;
    }
    const char* from = source.weight.at(head, r, c);
    if (out.dtype == DType::kFloat32) {
      memcpy(to, from, 4);
    } else if (out.dtype == DType::kInt8 || out.dtype == DType::kFloat8E4M3) {
      *to = *from;
    } else {
      memcpy(to, from, 2);
    }
  }
};

CallInfo run(const CpuCall& call, const PackProblem& problem);
CallInfo run(const CudaCall& call, const PackProblem& problem);

}  // namespace attnkit
