#pragma once

#include "core/merge_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// Merges the tokens from `begin` to `end`, counted over all requests.
template <KernelSet>
void merge_tokens(const MergeProblem& problem, int64_t begin, int64_t end);

}  // namespace attnkit::cpu
