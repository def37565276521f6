#include "core/float_mode.h"
#include "cpu/attention/kernel.h"
#include "cpu/runtime/threads.h"

namespace attnkit {
namespace {

std::string_view declined(const AttentionProblem& problem, int lanes) {
  for (const Stream& stream : problem.streams) {
    for (const RowPart* part : {&stream.keys.main, &stream.keys.rope, &stream.values}) {
      if (part->width % lanes != 0) return "a row's last channels are copied first, as they fill no vector";
      if (1 << part->strip_shift < lanes) return "a cache is copied first, as its channels are not adjacent";
    }
  }
  return {};
}

}  // namespace

CallInfo run(const CpuCall& call, const AttentionProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  const int threads = cpu::thread_count(call);
  cpu::WorkspaceLayout layout;
  const auto regions = cpu::Schedule::lay_out(problem, threads, layout);
  const auto scratch = layout.add<char>(cpu::kAttentionScratchBytes, threads);
  cpu::Summaries summaries(problem);
  const int64_t widest_row = max_of(summaries.streams[0].row_size(), summaries.streams[1].row_size());
  const auto summary_memory = layout.add<int32_t>(max_of(summaries.size(), widest_row));
  const CallInfo info{cpu::kernel_name<"attention">(set), layout.bytes(), cpu::plan_size(problem),
                      declined(problem, cpu::lanes_of(set))};
  if (call.context.stage == Stage::kPlan) cpu::write_plan(call, problem);
  if (call.context.stage != Stage::kRun) return info;

  const cpu::PlanEntry* plan = problem.plan_size >= 0 ? cpu::read_plan(call, problem) : nullptr;
  const cpu::Workspace workspace(call, layout);
  if (plan && problem.mask_in_plan) {
    cpu::read_summaries(call, problem, summaries, workspace.get(summary_memory));
  } else if (summaries.size() > 0) {
    summaries.place(workspace.get(summary_memory));
    for (const cpu::MaskSummary& summary : summaries.streams) summary.make(call);
  }
  cpu::Schedule schedule(problem, summaries, plan, threads, regions, workspace);
  const auto kernel = ATTNKIT_KERNEL(set, cpu::attend);
  cpu::run_workers(call, schedule.workers(), [&](int worker) {
    const FloatMode mode(Subnormals::kFlushed);
    kernel(problem, schedule, worker, workspace.get(scratch, worker));
  });
  return info;
}

}  // namespace attnkit
