#include "core/merge_problem.h"

namespace attnkit {
namespace {

void merge_row(const MergeProblem& problem, int request, int token, int head) {
  float lses[kMaxMergeParts];
  float weights[kMaxMergeParts];
  float largest = -kInfinity;
  for (int part = 0; part < problem.parts; ++part) {
    lses[part] = problem.part_lse(part, request, token, head);
    largest = max_of(largest, lses[part]);
  }
  float sum = 0;
  for (int part = 0; part < problem.parts; ++part) {
    sum += weights[part] = lses[part] == -kInfinity ? 0 : expf(lses[part] - largest);
  }
  for (int c = 0; c < problem.width; ++c) {
    float x = 0;
    for (int part = 0; part < problem.parts; ++part) {
      if (lses[part] != -kInfinity) x += weights[part] / sum * problem.outs[part].real(request, token, head, c);
    }
    store_float(problem.out.at(request, token, head, c), problem.out.dtype, x);
  }
  if (problem.lse) *problem.lse.at<float>(request, token, head) = largest + logf(sum);
}

}  // namespace

CallInfo run(const CpuCall& call, const MergeProblem& problem) {
  for (int request = 0; call.context.stage == Stage::kRun && request < problem.requests; ++request) {
    for (int token = 0; token < problem.tokens; ++token) {
      for (int head = 0; head < problem.heads; ++head) merge_row(problem, request, token, head);
    }
  }
  return {"portable/merge"};
}

}  // namespace attnkit
