// The controls, as functions of attnkit._native that only an emulator build has.
#include "arguments.h"
#include "attnkit/error.h"
#include "controls.h"

namespace attnkit::python {
namespace {

const Operator kHostIsGpu("emulator_host_is_gpu", [](Arguments& given) { emulator::host_is_gpu = given.flag("on"); });
const Operator kBeginCapture("emulator_begin_capture", [](Arguments&) { emulator::begin_capture(); });
const Operator kEndCapture("emulator_end_capture", [](Arguments&) { emulator::end_capture(); });
const Operator kReplay("emulator_replay", [](Arguments&) {
  if (const std::string failure = emulator::replay(); !failure.empty()) throw DeviceError(failure);
});

}  // namespace
}  // namespace attnkit::python
