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
  const CallInfo info{cpu::kernel_name<"attention">(set), layout.bytes(), cpu::plan_size(problem),
                      declined(problem, cpu::lanes_of(set))};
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
