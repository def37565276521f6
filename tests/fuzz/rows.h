// References for steps that several operators share.
#pragma once

#include <attnkit/rope.h>

#include "real.h"

namespace attnkit::fuzz {

Row rotated(Row x, const Row& cos, const Row& sin, const RopeOptions& options = {});
Row hadamard_of(const Row& x);
// The bias may be empty.
Row normalised(Row x, const Row& gain, const Row& bias, double epsilon);

}  // namespace attnkit::fuzz
