#include "cpu/rows/rope.h"

#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace {

constexpr int kLeastChannels = 1 << 15;

template <cpu::KernelName kName, class Problem>
CallInfo map_rows(const CpuCall& call, cpu::KernelSet set, const Problem& problem,
                  void (*kernel)(const Problem&, Range, float*)) {
  const RowMap& rows = problem.rows;
  const int threads = cpu::thread_count(call);
  cpu::WorkspaceLayout layout;
  const auto scratch = layout.add<float>(size_t{cpu::kRopeScratchRows} * cpu::padded_width(rows.width), threads);
  const CallInfo info{cpu::kernel_name<kName>(set), layout.bytes()};
  if (call.context.stage != Stage::kRun) return info;

  const cpu::Workspace workspace(call, layout);
  cpu::parallel_ranges(
      call, threads, rows.count, kLeastChannels / rows.width, [&](int64_t begin, int64_t end, int worker) {
        kernel(problem, {static_cast<int>(begin), static_cast<int>(end)}, workspace.get(scratch, worker));
      });
  return info;
}

}  // namespace

CallInfo run(const CpuCall& call, const RopeProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  return map_rows<"rope">(call, set, problem, ATTNKIT_KERNEL(set, cpu::rope_rows));
}

CallInfo run(const CpuCall& call, const HadamardProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  return map_rows<"hadamard">(call, set, problem, ATTNKIT_KERNEL(set, cpu::hadamard_rows));
}

}  // namespace attnkit
