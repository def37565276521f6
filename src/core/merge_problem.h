#pragma once

#include "attnkit/merge.h"
#include "core/backend.h"
#include "core/view.h"

namespace attnkit {

// `out` and `lse` may be those of part 0, so a kernel reads all of a row's LSEs before it writes one.
struct MergeProblem {
  View outs[kMaxMergeParts];  // [request, token, head, channel]
  View lses[kMaxMergeParts];  // [request, token, head]
  View out;
  View lse;  // optional
  int parts = 0;
  int requests = 0;
  int tokens = 0;
  int heads = 0;
  int width = 0;

  // -inf for an empty row, whose values must not be read. FlashAttention 2 and FlashMLA mark one with +inf.
  ATTNKIT_INLINE float part_lse(int part, int request, int token, int head) const {
    const float given = *lses[part].at<float>(request, token, head);
    return given == kInfinity ? -kInfinity : given;
  }
};

CallInfo run(const CpuCall& call, const MergeProblem& problem);
CallInfo run(const CudaCall& call, const MergeProblem& problem);

}  // namespace attnkit
