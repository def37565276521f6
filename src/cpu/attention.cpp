#include "core/attention_problem.h"

namespace attnkit {

CallInfo run(const CpuCall& call, const AttentionProblem& /*problem*/) { call.fail("q", "has no CPU kernel yet"); }

}  // namespace attnkit
