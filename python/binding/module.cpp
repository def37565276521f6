#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "attnkit/error.h"
#include "bench/bench.h"

namespace attnkit::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const char* type, const auto&... arguments) {
    const nb::object exception = nb::module_::import_("attnkit._types").attr(type);
    PyErr_SetObject(exception.ptr(), exception(arguments...).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ArgumentError& error) {
    raise("ArgumentError", error.operator_name(), error.argument(), error.problem());
  } catch (const DeviceError& error) {
    raise("DeviceError", error.what());
  }
}

nb::list list_devices() {
  nb::list all;
  for (const DeviceInfo& info : devices()) {
    const std::string device =
        info.device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(info.device.index);
    all.append(nb::make_tuple(device, info.name, info.kernel_sets));
  }
  return all;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::register_exception_translator(translate);
  module.def("devices", list_devices);
  bind_bench(module.def_submodule("bench"));
  for (const Operator* entry = Operator::first; entry; entry = entry->next) {
    module.def(entry->name, [entry](const nb::kwargs& keywords) {
      CallState state{entry->name};
      Arguments arguments(state, keywords);
      entry->function(arguments);
    });
  }
}

}  // namespace attnkit::python
