#include "cpu/attention.h"

#include "cpu/threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attnkit {
namespace {

// Softmax weights often underflow, and x86 processors take a hundred cycles over each subnormal result. Setting the
// whole mode also keeps a result from depending on which thread computed it.
#if defined(__x86_64__)
class FlushToZero {
 public:
  FlushToZero() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
};
#else
struct FlushToZero {};
#endif

}  // namespace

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
    [[maybe_unused]] const FlushToZero mode;
    kernel(problem, schedule, worker, workspace.get(scratch, worker));
  });
  return info;
}

}  // namespace attnkit
