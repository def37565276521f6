#include "torch_state.h"

#include <nanobind/stl/string.h>

#include <stdexcept>

namespace attnkit::python {
namespace {

bool torch_is_imported() {
  static const nb::handle name = interned("torch");
  static bool found = false;
  if (found) return true;
  const nb::handle torch = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  return found = torch && nb::hasattr(torch, "compiler") && nb::hasattr(torch, "autograd");
}

}  // namespace

bool torch_is_watching() {
  if (!torch_is_imported()) return false;
  static const nb::handle dispatch_modes = imported("torch._C", "_len_torch_dispatch_stack");
  static const nb::handle transforms = imported("torch._C", "_are_functorch_transforms_active");
  static const nb::handle is_tracing = imported("torch._C", "_is_tracing");
  static const nb::handle forward_ad = imported("torch.autograd", "forward_ad"), level = interned("_current_level");
  static const nb::handle function_modes = imported("torch._C", "_is_torch_function_mode_enabled");
  static const nb::handle only_default_device = imported("attnkit._arrays", "only_default_device");
  return nb::cast<int>(dispatch_modes()) > 0 || transforms().is(Py_True) || is_tracing().is(Py_True) ||
         nb::cast<int>(forward_ad.attr(level)) >= 0 ||
         (function_modes().is(Py_True) && !only_default_device().is(Py_True));
}

int torch_threads() {
  if (!torch_is_imported()) return 0;
  static const nb::handle get_num_threads = imported("torch", "get_num_threads");
  return nb::cast<int>(get_num_threads());
}

bool records_gradients() {
  static const nb::handle is_grad_enabled = imported("torch", "is_grad_enabled");
  return is_grad_enabled().is(Py_True);
}

// A result carries no graph, so a backward pass would leave the operator out without a word.
void check_torch_state(nb::handle tensor, bool records_gradients) {
  static const nb::handle requires_grad = interned("requires_grad");
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle no_gradients = imported("attnkit._arrays", "NO_GRADIENTS");
  if (records_gradients && tensor.attr(requires_grad).is(Py_True)) {
    throw std::invalid_argument(nb::cast<std::string>(no_gradients));
  }
  if (tensor.attr(is_neg)().is(Py_True)) {
    throw std::invalid_argument("is a view that torch has not negated yet: pass its resolve_neg()");
  }
}

void report_writes(const nb::list& tensors) {
  static const nb::handle increment_version = imported("torch._C", "_increment_version");
  increment_version(tensors);
}

}  // namespace attnkit::python
