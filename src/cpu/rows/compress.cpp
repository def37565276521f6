#include "cpu/rows/compress.h"

#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace {

constexpr int kTokensPerItem = 32;

// The index-th piece of a range that is cut into pieces of `size`.
Range piece_of(Range range, int index, int size) {
  const int begin = static_cast<int>(min_of<int64_t>(range.begin + int64_t{index} * size, range.end));
  return {begin, min_of(begin + size, range.end)};
}

void blank_latents(const CompressProblem& problem, const CompressSpan& span, Range tokens) {
  const int64_t stride = problem.latents.stride[3];
  const int size = size_of(problem.latents.dtype);
  const int run = stride == size ? problem.width : 1;
  for (int i = tokens.begin; i < tokens.end; ++i) {
    char* latent = problem.blank_latent(span, i);
    for (int c = 0; latent && c < problem.width; c += run) memset(latent + c * stride, 0, int64_t{run} * size);
  }
}

}  // namespace

CallInfo run(const CpuCall& call, const CompressProblem& problem) {
  const cpu::KernelSet set = cpu::kernel_set(call);
  const int threads = cpu::thread_count(call);
  cpu::WorkspaceLayout layout;
  const auto scratch = layout.add<float>(size_t{cpu::kCompressScratchRows} * cpu::padded_width(problem.width), threads);
  const CallInfo info{cpu::kernel_name<"compress">(set), layout.bytes()};
  if (call.context.stage != Stage::kRun) return info;

  const cpu::Workspace workspace(call, layout);
  const auto compress_row = ATTNKIT_KERNEL(set, cpu::compress_row);
  const int rows_per_item = ceil_div(kTokensPerItem, problem.stream.ratio);
  const TokenChunks pooled{problem.tokens, rows_per_item * problem.stream.ratio};
  cpu::parallel_for(call, threads, pooled.count(), [&](int64_t item, int worker) {
    const TokenChunk chunk = pooled[static_cast<int>(item)];
    const CompressSpan span = problem.span(chunk.request);
    const Range rows = piece_of(problem.completed_rows(span), chunk.index, rows_per_item);
    for (int row = rows.begin; row < rows.end; ++row) compress_row(problem, span, row, workspace.get(scratch, worker));
  });

  const auto save_token = ATTNKIT_KERNEL(set, cpu::save_token);
  const TokenChunks saved{problem.tokens, kTokensPerItem};
  cpu::parallel_for(call, threads, saved.count(), [&](int64_t item, int worker) {
    const TokenChunk chunk = saved[static_cast<int>(item)];
    const CompressSpan span = problem.span(chunk.request);
    const Range positions = piece_of(problem.saved_positions(span), chunk.index, kTokensPerItem);
    for (int at = positions.begin; at < positions.end; ++at) {
      save_token(problem, span, at, workspace.get(scratch, worker));
    }
    if (problem.latents) blank_latents(problem, span, piece_of({0, span.own.owned}, chunk.index, kTokensPerItem));
  });
  return info;
}

}  // namespace attnkit
