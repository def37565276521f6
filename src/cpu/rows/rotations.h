// Rotations of a row of floats in scratch memory. Each array is a padded row: what lies past its end is overwritten
// with anything, and never reaches a result.
#pragma once

#include "cpu/rows/codec.h"
#include "cpu/rows/rope.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Turns the 2 * pairs channels of `from` into `to`, which is another array.
void turn_pairs(Pairing pairing, int pairs, const float* cos, const float* sin, float sin_sign, const float* from,
                float* to);

void hadamard_in_place(float* row, int width);

}  // namespace attnkit::cpu::ATTNKIT_ISA
