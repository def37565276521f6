#pragma once

#include "core/padding_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// With `streams`, stores bypass the caches, which saves reading each line of a large result before it is written.
template <KernelSet>
void move_rows(const PaddingProblem& problem, const int64_t* starts, int64_t begin, int64_t end, bool streams);

template <KernelSet>
void transpose_tokens(const LaPreprocessProblem::Part& part, int64_t entry, int begin, int end, bool streams);

}  // namespace attnkit::cpu
