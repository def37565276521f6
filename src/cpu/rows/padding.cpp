#include "cpu/rows/padding.h"

#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace {

constexpr int64_t kItemBytes = 1 << 20;
// A result of this size will have left the caches before anything reads it.
constexpr int64_t kStreamingBytes = 32 << 20;

}  // namespace

CallInfo run(const CpuCall& call, const PaddingProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  cpu::WorkspaceLayout layout;
  const auto region = layout.add<int64_t>(problem.sequences + size_t{1});
  const CallInfo info{cpu::kernel_name<"move_rows">(set), layout.bytes()};
  if (call.context.stage != Stage::kRun) return info;

  const cpu::Workspace workspace(call, layout);
  int64_t* starts = workspace.get(region);
  starts[0] = 0;
  for (int sequence = 0; sequence < problem.sequences; ++sequence) {
    starts[sequence + 1] = starts[sequence] + problem.length(sequence);
  }
  for (int64_t i = 0; problem.cu_seqlens && i <= problem.sequences; ++i) {
    *problem.cu_seqlens.at<int32_t>(i) = static_cast<int32_t>(starts[i]);
  }

  const int64_t rows = problem.moved_rows();
  const int64_t row_bytes = problem.runs.bytes * problem.runs.count;
  const int64_t item_rows = ceil_div(kItemBytes, max_of<int64_t>(row_bytes, cpu::kCacheLine));
  const bool streams = rows * row_bytes >= kStreamingBytes;
  const auto kernel = ATTNKIT_KERNEL(set, cpu::move_rows);
  cpu::parallel_for(call, cpu::thread_count(call), ceil_div(rows, item_rows), [&](int64_t item, int /*worker*/) {
    kernel(problem, starts, item * item_rows, min_of((item + 1) * item_rows, rows), streams);
  });
  return info;
}

CallInfo run(const CpuCall& call, const LaPreprocessProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  const CallInfo info{cpu::kernel_name<"la_preprocess">(set)};
  if (call.context.stage != Stage::kRun) return info;

  const auto kernel = ATTNKIT_KERNEL(set, cpu::transpose_tokens);
  for (const LaPreprocessProblem::Part& part : problem.parts) {
    if (part.batch == 0) continue;
    const int64_t token_bytes = int64_t{2} * part.heads * part.width;
    const int64_t item_tokens = ceil_div(kItemBytes, token_bytes);
    const int64_t per_entry = ceil_div(part.padded_tokens, item_tokens);
    const bool streams = token_bytes * part.padded_tokens * part.batch >= kStreamingBytes / 3;
    cpu::parallel_for(call, cpu::thread_count(call), part.batch * per_entry, [&](int64_t item, int /*worker*/) {
      const int64_t begin = item % per_entry * item_tokens;
      const int64_t end = min_of<int64_t>(begin + item_tokens, part.padded_tokens);
      kernel(part, item / per_entry, static_cast<int>(begin), static_cast<int>(end), streams);
    });
  }
  return info;
}

}  // namespace attnkit
