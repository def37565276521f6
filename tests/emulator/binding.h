// The controls, as functions of attnkit._native that only an emulator build has.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/set.h>

#include <utility>

#include "attnkit/error.h"
#include "controls.h"
#include "counters.h"

namespace emulator {

inline void bind_controls(nanobind::module_& module) {
  module.def(
      "emulator_host_is_gpu", [](bool on) { host_is_gpu = on; }, nanobind::arg("on"));
  module.def("emulator_begin_capture", begin_capture);
  module.def("emulator_end_capture", end_capture);
  module.def("emulator_replay", [] {
    if (const std::string failure = replay(); !failure.empty()) throw attnkit::DeviceError(failure);
  });
  module.def("emulator_plant_hang", plant_hang);
  module.def("emulator_plant_fault", plant_fault);
  nanobind::class_<Counters>(module, "EmulatorCounters")
      .def_ro("barrier_rounds", &Counters::barrier_rounds)
      .def_ro("copy_groups", &Counters::copy_groups)
      .def_ro("rescales", &Counters::rescales)
      .def_ro("tile_rows", &Counters::tile_rows);
  module.def("emulator_take_counters", [] { return std::exchange(counters, {}); });
}

}  // namespace emulator
