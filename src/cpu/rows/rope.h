#pragma once

#include "core/rope_problem.h"
#include "core/selection.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// Scratch rows are rounded up to whole vectors of any set, so that kernels need no code for their ends.
ATTNKIT_INLINE constexpr int padded_width(int width) { return round_up(width, 16) + 16; }

constexpr int kRopeScratchRows = 4;

// `scratch` holds kRopeScratchRows padded rows.
template <KernelSet>
void rope_rows(const RopeProblem& problem, Range rows, float* scratch);
template <KernelSet>
void hadamard_rows(const HadamardProblem& problem, Range rows, float* scratch);

}  // namespace attnkit::cpu
