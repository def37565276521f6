// The consumer's side of DLPack. Each function throws std::invalid_argument, with the rest of a sentence about the
// array, if attnkit cannot address it.
#pragma once

#include <memory>
#include <optional>

#include "attnkit/tensor.h"
#include "python_names.h"

namespace attnkit::python {

// A producer's memory, which goes back to it when this ends. That needs the GIL.
struct Loan {
  Tensor tensor;
  std::unique_ptr<void, void (*)(void*)> owner;
};

// Takes over what a capsule holds, with or without a version.
Loan consume(nb::handle capsule);

// The table of C functions that a type of array offers, or null.
struct ExchangeApi;
const ExchangeApi* exchange_api(nb::handle type);

// A view that is valid while the array lives, at a fraction of a capsule's cost. It has no flags, and waits for no
// stream. Empty if the producer refuses.
std::optional<Tensor> view_directly(const ExchangeApi& api, nb::handle array);

// For NumPy, whose buffers cost a fraction of its capsules. Nothing for an array that only DLPack can describe or
// refuse.
std::optional<Tensor> view_buffer(nb::handle array);

}  // namespace attnkit::python
