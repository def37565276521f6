#include "core/attention_problem.h"

namespace attnkit {

CallInfo run(const CudaCall& call, const AttentionProblem& /*problem*/) { call.fail("q", "has no CUDA kernel yet"); }

}  // namespace attnkit
