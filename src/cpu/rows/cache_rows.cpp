#include "cpu/rows/cache_rows.h"

#include "cpu/runtime/threads.h"

namespace attnkit {
namespace {

// Enough work to be worth waking a thread for, so that a small decode step stays on the caller's.
constexpr int64_t kChannelsPerItem = 1 << 15;

template <class Problem>
void for_all_tokens(const CpuCall& call, const Problem& problem, int width, void (*kernel)(const Problem&, int, int)) {
  const int threads = cpu::thread_count(call);
  if (call.context.stage != Stage::kRun) return;
  const int64_t step = ceil_div(kChannelsPerItem, int64_t{problem.heads} * width);
  cpu::parallel_for(call, threads, ceil_div(problem.tokens, step), [&](int64_t item, int /*worker*/) {
    const int64_t begin = item * step;
    kernel(problem, static_cast<int>(begin), static_cast<int>(min_of<int64_t>(begin + step, problem.tokens)));
  });
}

}  // namespace

CallInfo run(const CpuCall& call, const CacheWriteProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  const int width = problem.targets[0].cache.width() + problem.targets[1].cache.width();
  for_all_tokens(call, problem, width, ATTNKIT_KERNEL(set, cpu::write_tokens));
  return {cpu::kernel_name<"write_cache">(set)};
}

CallInfo run(const CpuCall& call, const CacheReadProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  for_all_tokens(call, problem, problem.cache.width(), ATTNKIT_KERNEL(set, cpu::read_tokens));
  return {cpu::kernel_name<"read_cache">(set)};
}

}  // namespace attnkit
