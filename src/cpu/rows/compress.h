#pragma once

#include "core/compress_problem.h"
#include "cpu/rows/rope.h"

namespace attnkit::cpu {

constexpr int kCompressScratchRows = 6;

// `scratch` holds kCompressScratchRows padded rows.
template <KernelSet>
void compress_row(const CompressProblem& problem, const CompressSpan& span, int row, float* scratch);
template <KernelSet>
void save_token(const CompressProblem& problem, const CompressSpan& span, int position, float* scratch);

}  // namespace attnkit::cpu
