#pragma once

#include "attnkit/mla_layer.h"
#include "core/projection.h"
#include "ops/call.h"

namespace attnkit {

// The most channels of any activation, and the most heads.
constexpr int kMaxLayerWidth = 1 << 14;
constexpr int kMaxLayerHeads = 1 << 12;

// The extents that a matrix must have. kAny leaves one to the tensor.
struct MatrixShape {
  bool per_head = false;
  int64_t heads = kAny;
  int64_t rows = kAny;
  int64_t columns = kAny;
  const char* meaning = "";  // as in "[q_rank, hidden]"
};

// Checks a projection's weight, and turns its layout into strides.
Matrix lower_matrix(const Call& call, const Projection& projection, const MatrixShape& shape);

// The same, with its scale and bias.
Linear lower_linear(const Call& call, const Projection& projection, const MatrixShape& shape);

}  // namespace attnkit
