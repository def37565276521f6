// The CPU's plan: the requests in the order in which to start them, each with the number of keys that a typical query
// of it selects. It follows from lengths, head counts and windows alone, and never affects a result.
#pragma once

#include "core/attention_problem.h"

namespace attnkit::cpu {

struct PlanEntry {
  int32_t request;
  int32_t keys;
};

// In int32 elements.
int64_t plan_size(const AttentionProblem& problem);

// Fills one entry per request, longest piece of work first.
void order_requests(const AttentionProblem& problem, PlanEntry* entries);

// Both refuse a problem.plan that is too small. read_plan also refuses one that write_plan did not make for this call.
void write_plan(const CpuCall& call, const AttentionProblem& problem);
const PlanEntry* read_plan(const CpuCall& call, const AttentionProblem& problem);

}  // namespace attnkit::cpu
