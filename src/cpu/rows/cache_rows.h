// The cache kernels. Each call handles the tokens from `begin` to `end`.
#pragma once

#include "core/cache_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

template <KernelSet>
void write_tokens(const CacheWriteProblem& problem, int begin, int end);

template <KernelSet>
void read_tokens(const CacheReadProblem& problem, int begin, int end);

}  // namespace attnkit::cpu
