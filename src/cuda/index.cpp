#include "cuda/index.h"

namespace attnkit {
namespace {

// Rows go through in batches whose workspace fits this, unless a single row's does not.
constexpr int64_t kWorkspaceLimit = int64_t{128} << 20;
constexpr int kLeastSegment = 8192;
constexpr int kMostSegments = 1 << 15;

// Points the batch's arrays into `memory`, if there is any, and returns their bytes.
int64_t lay_out(cuda::IndexBatch& batch, int topk, char* memory) {
  int64_t used = 0;
  const auto place = [&]<class T>(T*& array, int64_t per_row) {
    if (memory) array = reinterpret_cast<T*>(memory + used);
    used += round_up(per_row * static_cast<int64_t>(sizeof(T)), 16) * batch.rows;
  };
  place(batch.q, int64_t{batch.heads} * batch.width);
  place(batch.weights, batch.heads);
  place(batch.ranks, batch.pitch);
  place(batch.candidate_ranks, int64_t{batch.segments} * topk);
  place(batch.candidate_places, int64_t{batch.segments} * topk);
  place(batch.queries, 1);
  return used;
}

}  // namespace

CallInfo run(const CudaCall& call, const IndexProblem& problem) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  Gpu gpu(call);
  if (problem.q.dtype == DType::kFloat32) call.fail("q", "has type float32, which only the CPU's kernels take");
  const int capacity = problem.keys.capacity;
  IndexBatch batch{.rows = 1,
                   .heads = round_up(problem.heads, kIndexHeadBlock),
                   .width = round_up(problem.width, kNarrowIndexWidth),
                   .pitch = round_up(capacity, 32)};
  const int64_t segment = max_of<int64_t>(int64_t{8} * problem.topk, max_of(kLeastSegment, capacity / kMostSegments));
  if (capacity > 2 * segment) {
    batch.segment = static_cast<int>(segment);
    batch.segments = ceil_div(capacity, batch.segment);
  }
  const int64_t most_rows = max_of<int64_t>(kWorkspaceLimit / lay_out(batch, problem.topk, nullptr), 1);
  const int64_t batches = max_of<int64_t>(ceil_div(problem.rows(), most_rows), 1);
  batch.rows = static_cast<int>(ceil_div(problem.rows(), batches));
  const auto bytes = static_cast<size_t>(lay_out(batch, problem.topk, nullptr));
  const CallInfo info{gpu.kernel_name(has_aligned_keys(problem) ? "index" : "index_unaligned"),
                      Gpu::workspace_bytes(bytes)};
  if (call.context.stage != Stage::kRun || problem.topk == 0) return info;

  lay_out(batch, problem.topk, gpu.workspace(bytes));
  for (; batch.first_row < problem.rows(); batch.first_row += batch.rows) {
    batch.rows = min_of(batch.rows, problem.rows() - batch.first_row);
    rank_keys(gpu, problem, batch);
    select_keys(gpu, problem, batch);
  }
  return info;
}

}  // namespace attnkit
