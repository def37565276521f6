#include "core/compress_problem.h"
#include "core/index_problem.h"

namespace attnkit {

CallInfo run(const CudaCall& call, const RopeProblem& /*problem*/) { call.fail("x", "has no CUDA kernel yet"); }
CallInfo run(const CudaCall& call, const HadamardProblem& /*problem*/) { call.fail("x", "has no CUDA kernel yet"); }
CallInfo run(const CudaCall& call, const IndexProblem& /*problem*/) { call.fail("q", "has no CUDA kernel yet"); }
CallInfo run(const CudaCall& call, const CompressProblem& /*problem*/) {
  call.fail("values", "has no CUDA kernel yet");
}

}  // namespace attnkit
