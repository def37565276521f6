#include "cpu/rows/merge.h"

#include "cpu/runtime/threads.h"

namespace attnkit {

CallInfo run(const CpuCall& call, const MergeProblem& problem) {
  constexpr int64_t kLeastChannels = 1 << 15;
  const cpu::KernelSet set = cpu::kernel_set(call);
  const int threads = cpu::thread_count(call);
  const CallInfo info{cpu::kernel_name<"merge">(set)};
  if (call.context.stage != Stage::kRun) return info;

  const auto kernel = ATTNKIT_KERNEL(set, cpu::merge_tokens);
  const int64_t tokens = int64_t{problem.requests} * problem.tokens;
  const int64_t least = ceil_div(kLeastChannels / problem.parts, int64_t{problem.heads} * problem.width);
  cpu::parallel_ranges(call, threads, tokens, least, [&](int64_t begin, int64_t end, int /*worker*/) {
    const FloatMode mode(Subnormals::kFlushed);
    kernel(problem, begin, end);
  });
  return info;
}

}  // namespace attnkit
