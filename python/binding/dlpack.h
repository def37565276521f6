#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "attnkit/tensor.h"

namespace attnkit::python {

// A view of the array in a DLPack capsule, valid while the capsule lives. Throws std::invalid_argument with the rest
// of a sentence about the array if attnkit cannot address it.
Tensor view_capsule(nanobind::handle capsule);

// The same without a capsule or a call into Python, valid while the array lives. Empty unless the array is a torch
// tensor that offers DLPack's table of C functions.
std::optional<Tensor> view_directly(nanobind::handle array);

}  // namespace attnkit::python
