#include "cuda/index/batch.h"

namespace attnkit {
namespace {

// Rows go through in batches whose workspace fits this, unless a single row's does not.
constexpr int64_t kWorkspaceLimit = int64_t{128} << 20;
constexpr int kLeastSegment = 8192;
constexpr int kMostSegments = 1 << 15;

// Points the batch's arrays into `memory`, which may be null.
cuda::WorkspaceLayout lay_out(cuda::IndexBatch& batch, int topk, char* memory) {
  cuda::WorkspaceLayout layout;
  const auto place = [&]<class T>(T*& array, int64_t per_row) {
    array = layout.add<T>(per_row * batch.rows).in(memory);
  };
  place(batch.q, int64_t{batch.heads} * batch.width);
  place(batch.weights, batch.heads);
  place(batch.ranks, batch.pitch);
  place(batch.candidate_ranks, int64_t{batch.segments} * topk);
  place(batch.candidate_places, int64_t{batch.segments} * topk);
  place(batch.queries, 1);
  return layout;
}

}  // namespace

CallInfo run(const CudaCall& call, const IndexProblem& problem) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  Gpu gpu(call);
  if (problem.q.dtype == DType::kFloat32) call.fail("q", "has type float32, which only the CPU's kernels take");
  const int capacity = problem.keys.capacity;
  IndexBatch batch{.rows = 1,
                   .heads = round_up(problem.heads, kIndexHeadBlock),
                   .width = round_up(problem.width, kUsualIndexWidth),
                   .pitch = round_up(capacity, 32)};
  const int64_t segment = max_of<int64_t>(int64_t{8} * problem.topk, max_of(kLeastSegment, capacity / kMostSegments));
  if (capacity > 2 * segment) {
    batch.segment = static_cast<int>(segment);
    batch.segments = ceil_div(capacity, batch.segment);
  }
  const int64_t most_rows =
      max_of<int64_t>(kWorkspaceLimit / static_cast<int64_t>(lay_out(batch, problem.topk, nullptr).bytes()), 1);
  const int64_t batches = max_of<int64_t>(ceil_div(problem.rows(), most_rows), 1);
  batch.rows = static_cast<int>(ceil_div(problem.rows(), batches));
  const WorkspaceLayout layout = lay_out(batch, problem.topk, nullptr);
  const bool aligned = has_aligned_keys(problem);
  const CallInfo info{gpu.kernel_name(aligned ? "index" : "index_unaligned"), layout.bytes(), 0,
                      aligned ? "" : "the keys are not aligned to 16 bytes"};
  if (call.context.stage != Stage::kRun || problem.topk == 0) return info;

  lay_out(batch, problem.topk, gpu.workspace(layout));
  for (; batch.first_row < problem.rows(); batch.first_row += batch.rows) {
    batch.rows = min_of(batch.rows, problem.rows() - batch.first_row);
    rank_keys(gpu, problem, batch);
    select_keys(gpu, problem, batch);
  }
  return info;
}

}  // namespace attnkit
