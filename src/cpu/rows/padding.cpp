#include "cpu/rows/padding.h"

#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace {

constexpr int64_t kLeastBytes = 256 << 10;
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
  const int64_t least = ceil_div(kLeastBytes, max_of<int64_t>(row_bytes, cpu::kCacheLine));
  const bool streams = rows * row_bytes >= kStreamingBytes;
  const auto kernel = ATTNKIT_KERNEL(set, cpu::move_rows);
  cpu::parallel_ranges(call, cpu::thread_count(call), rows, least, [&](int64_t begin, int64_t end, int /*worker*/) {
    kernel(problem, starts, begin, end, streams);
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
    const int64_t tokens = part.padded_tokens;
    const bool streams = token_bytes * tokens * part.batch >= kStreamingBytes / 3;
    const auto transpose = [&](int64_t begin, int64_t end, int /*worker*/) {
      for (int64_t entry = begin / tokens; entry * tokens < end; ++entry) {
        const auto within = [&](int64_t edge) {
          return static_cast<int>(clamp_to<int64_t>(edge - entry * tokens, 0, tokens));
        };
        kernel(part, entry, within(begin), within(end), streams);
      }
    };
    cpu::parallel_ranges(call, cpu::thread_count(call), part.batch * tokens, ceil_div(kLeastBytes, token_bytes),
                         transpose);
  }
  return info;
}

}  // namespace attnkit
