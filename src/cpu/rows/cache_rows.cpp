#include "cpu/rows/cache_rows.h"

#include "cpu/runtime/threads.h"

namespace attnkit {
namespace {

// Enough work to be worth waking a thread for, so that a small decode step stays on the caller's.
constexpr int64_t kLeastChannels = 1 << 15;

template <class Problem>
void for_all_tokens(const CpuCall& call, const Problem& problem, int width, void (*kernel)(const Problem&, int, int)) {
  const int threads = cpu::thread_count(call);
  if (call.context.stage != Stage::kRun) return;
  const int64_t least = ceil_div(kLeastChannels, int64_t{problem.heads} * width);
  cpu::parallel_ranges(call, threads, problem.tokens, least, [&](int64_t begin, int64_t end, int /*worker*/) {
    kernel(problem, static_cast<int>(begin), static_cast<int>(end));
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
