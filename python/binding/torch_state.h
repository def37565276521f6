// What the binding asks of torch and tells it. Nothing here imports torch: a caller who holds a tensor already has.
#pragma once

#include "python_names.h"

namespace attnkit::python {

// Whether a mode, a tracer or a transform expects to see this thread's operators.
bool torch_is_watching();

// torch's limit, or 0 without torch. It reaches OpenMP on a new thread only once torch is asked for it.
int torch_threads();

bool records_gradients();

// Refuses a tensor that means more than its memory holds.
void check_torch_state(nb::handle tensor, bool records_gradients);

// Autograd may have saved what a call has overwritten.
void report_writes(const nb::list& tensors);

}  // namespace attnkit::python
