// The controls, as functions of attnkit._native that only an emulator build has.
#pragma once

#include <nanobind/nanobind.h>

#include "attnkit/error.h"
#include "controls.h"

namespace emulator {

inline void bind_controls(nanobind::module_& module) {
  module.def(
      "emulator_host_is_gpu", [](bool on) { host_is_gpu = on; }, nanobind::arg("on"));
  module.def("emulator_begin_capture", begin_capture);
  module.def("emulator_end_capture", end_capture);
  module.def("emulator_replay", [] {
    if (const std::string failure = replay(); !failure.empty()) throw attnkit::DeviceError(failure);
  });
}

}  // namespace emulator
