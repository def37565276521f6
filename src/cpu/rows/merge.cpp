#include "cpu/rows/merge.h"

#include "cpu/runtime/threads.h"

namespace attnkit {

CallInfo run(const CpuCall& call, const MergeProblem& problem) {
  constexpr int64_t kChannelsPerItem = 1 << 15;
  const cpu::KernelSet set = cpu::kernel_set(call);
  const int threads = cpu::thread_count(call);
  const CallInfo info{cpu::kernel_name<"merge">(set)};
  if (call.context.stage != Stage::kRun) return info;

  const auto kernel = ATTNKIT_KERNEL(set, cpu::merge_tokens);
  const int64_t tokens = int64_t{problem.requests} * problem.tokens;
  const int64_t step = ceil_div(kChannelsPerItem / problem.parts, int64_t{problem.heads} * problem.width);
  cpu::parallel_for(call, threads, ceil_div(tokens, step), [&](int64_t item, int /*worker*/) {
    const FloatMode mode(Subnormals::kFlushed);
    kernel(problem, item * step, min_of((item + 1) * step, tokens));
  });
  return info;
}

}  // namespace attnkit
