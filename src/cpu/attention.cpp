#include "cpu/attention.h"

#include "core/float_mode.h"
#include "cpu/threads.h"

namespace attnkit {

CallInfo run(const CpuCall& call, const AttentionProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  const int threads = cpu::thread_count(call);
  cpu::WorkspaceLayout layout;
  const auto regions = cpu::Schedule::lay_out(problem, threads, layout);
  const auto scratch = layout.add<char>(cpu::kAttentionScratchBytes, threads);
  const CallInfo info{cpu::kernel_name<"attention">(set), layout.bytes(), cpu::plan_size(problem)};
  if (call.context.stage == Stage::kPlan) cpu::write_plan(call, problem);
  if (call.context.stage != Stage::kRun) return info;

  const cpu::PlanEntry* plan = problem.plan_size >= 0 ? cpu::read_plan(call, problem) : nullptr;
  const cpu::Workspace workspace(call, layout);
  cpu::Schedule schedule(problem, plan, threads, regions, workspace);
  const auto kernel = ATTNKIT_KERNEL(set, cpu::attend);
  cpu::run_workers(call, schedule.workers(), [&](int worker) {
    // Softmax weights often underflow, and x86 processors take a hundred cycles over each subnormal result.
    const FloatMode mode(Subnormals::kFlushed);
    kernel(problem, schedule, worker, workspace.get(scratch, worker));
  });
  return info;
}

}  // namespace attnkit
