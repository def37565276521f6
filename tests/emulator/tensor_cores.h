// The warp-wide matrix instructions. src/cuda/runtime/ptx.cuh describes their register layouts.
#pragma once

#include "attnkit/tensor.h"
#include "block.h"

namespace emulator {

// ldmatrix, for 1, 2 or 4 matrices.
void load_matrices(uint32_t* registers, int count, bool transposed, uint32_t row, const Site& site);

// mma on bfloat16 or float16 with four float sums, or on int8 with four int32 sums.
void multiply(attnkit::DType type, void* sums, const uint32_t* a, uint32_t b0, uint32_t b1, const Site& site);

}  // namespace emulator
