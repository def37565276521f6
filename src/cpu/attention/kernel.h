#pragma once

#include "cpu/attention/schedule.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// What a worker needs beside its partial results, on any kernel set.
constexpr size_t kAttentionScratchBytes = 640 << 10;

// Runs tasks until the schedule has none left.
template <KernelSet>
void attend(const AttentionProblem& problem, Schedule& schedule, int worker, void* scratch);

}  // namespace attnkit::cpu
