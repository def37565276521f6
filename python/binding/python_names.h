#pragma once

#include <nanobind/nanobind.h>

namespace attnkit::python {

namespace nb = nanobind;

// For static variables. These are never released, so that nothing is freed after the interpreter.
inline nb::handle imported(const char* module, const char* name) {
  return nb::object(nb::module_::import_(module).attr(name)).release();
}
inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

}  // namespace attnkit::python
