#pragma once

#include "attnkit/tensor.h"

namespace attnkit::cpu {

// The value of a scale for each pattern of its bits, times `unit`. That is 1 or, for one-byte types, 256. Null for a
// type of more than two bytes. Every NaN is kNanBits.
const float* scale_table(DType type, float unit);

}  // namespace attnkit::cpu
