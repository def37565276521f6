#include "core/attention_problem.h"

namespace attnkit {

DeviceInfo cpu::describe_device() { return {{}, "CPU", {}}; }

CallInfo run(const CpuCall& call, const AttentionProblem& /*problem*/) { call.fail("q", "has no CPU kernel yet"); }

}  // namespace attnkit
