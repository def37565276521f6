#pragma once

#include <nanobind/nanobind.h>

#include "attnkit/tensor.h"

namespace attnkit::python {

// A view of the array in a DLPack capsule, valid while the capsule lives. Throws std::invalid_argument with the rest
// of a sentence about the array if attnkit cannot address it.
Tensor view_capsule(nanobind::handle capsule);

}  // namespace attnkit::python
