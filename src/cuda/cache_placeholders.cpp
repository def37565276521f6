#include "core/cache_problem.h"
#include "core/merge_problem.h"

namespace attnkit {

CallInfo run(const CudaCall& call, const CacheWriteProblem& /*problem*/) {
  call.fail("slots", "has no CUDA kernel yet");
}
CallInfo run(const CudaCall& call, const CacheReadProblem& /*problem*/) {
  call.fail("slots", "has no CUDA kernel yet");
}
CallInfo run(const CudaCall& call, const MergeProblem& /*problem*/) { call.fail("outs", "has no CUDA kernel yet"); }

}  // namespace attnkit
