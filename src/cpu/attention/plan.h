// The CPU's plan: the requests in the order in which to start them, each with the number of keys that a typical query
// of it selects. That follows from lengths, head counts and windows alone, and never affects a result. On request, the
// summaries of the masks follow it.
#pragma once

#include "cpu/attention/mask_summary.h"

namespace attnkit::cpu {

struct PlanEntry {
  int32_t request;
  int32_t keys;
  uint16_t tokens_apart;  // whether they see such different keys that each is better off with blocks of its own
  uint16_t heads_apart;   // whether its KV heads see different keys
};

struct Summaries {
  MaskSummary streams[2];

  explicit Summaries(const AttentionProblem& problem) : streams{{problem, 0}, {problem, 1}} {}
  int64_t size() const { return streams[0].size() + streams[1].size(); }
  void place(int32_t* memory) {
    streams[0].place(memory);
    streams[1].place(memory + streams[0].size());
  }
};

// In int32 elements.
int64_t plan_size(const AttentionProblem& problem);

// Fills one entry per request, longest piece of work first. With summaries, which only a call that runs has, it
// looks at masks and lists too.
void order_requests(const AttentionProblem& problem, const Summaries* summaries, PlanEntry* entries);

// Both refuse a problem.plan that is too small. read_plan also refuses one that write_plan did not make for this call.
void write_plan(const CpuCall& call, const AttentionProblem& problem);
const PlanEntry* read_plan(const CpuCall& call, const AttentionProblem& problem);
// For a plan that read_plan has taken. `spare` has room for a row of either summary.
void read_summaries(const CpuCall& call, const AttentionProblem& problem, Summaries& summaries, int32_t* spare);

}  // namespace attnkit::cpu
