// One call from Python: borrows its arrays' memory, makes its results, runs it without the GIL, and tells torch what
// was written.
#pragma once

#include <functional>

#include "arguments.h"
#include "dlpack.h"

namespace attnkit::python {

// Whether the call comes from a user, or from torch's dispatcher, which has then seen it.
enum class Caller : uint8_t { kUser, kTorch };

// `operation` calls the operator with the objects behind `fields`, of which `context` is one. A Result in `given` is
// replaced by its array. Empty, with nothing done, if torch must see the call: it is watching, or must dispatch on the
// type of an array.
std::optional<CallInfo> invoke(const char* operator_name, const Fields& fields, Context& context, const nb::dict& given,
                               Caller caller, const std::function<CallInfo()>& operation);

// The shape and the element type's name of any array that speaks DLPack.
nb::tuple layout_of(nb::handle array);

}  // namespace attnkit::python
