#include "cuda/index/batch.h"

namespace attnkit {
namespace {

// Rows go through in batches whose workspace fits this, unless a single row's does not.
constexpr int64_t kWorkspaceLimit = int64_t{128} << 20;
constexpr int kLeastSegment = 8192;
constexpr int kMostSegments = 1 << 15;

struct Arrays {
  cuda::IndexBatch batch;
  cuda::IndexRanks outputs[IndexProblem::kOutputs];

  explicit Arrays(const IndexProblem& problem) {
    using namespace cuda;  // NOLINT(google-build-using-namespace)
    const int heads = problem.heads_per_list();
    const bool few_heads = heads <= kFewIndexHeads && problem.width <= kUsualIndexWidth;
    batch = {.rows = 1,
             .heads = few_heads ? kFewIndexHeads : round_up(heads, kIndexHeadBlock),
             .width = round_up(problem.width, kUsualIndexWidth),
             .pitch = round_up(problem.most_keys(), 32)};
    for (int i = 0; i < IndexProblem::kOutputs; ++i) {
      const IndexOutput& to = problem.outputs[i];
      const int blocks = to.blocks_of({0, problem.most_keys()}).size();
      outputs[i].pitch = round_up(blocks, 32);
      const int64_t segment = max_of<int64_t>(int64_t{8} * to.topk, max_of(kLeastSegment, blocks / kMostSegments));
      if (blocks <= 2 * segment) continue;
      outputs[i].segment = static_cast<int>(segment);
      outputs[i].segments = ceil_div(blocks, outputs[i].segment);
    }
  }

  // Points them into `memory`, which may be null.
  cuda::WorkspaceLayout lay_out(const IndexProblem& problem, char* memory) {
    cuda::WorkspaceLayout layout;
    const auto place = [&]<class T>(T*& array, int64_t per_row) {
      array = layout.add<T>(per_row * batch.rows).in(memory);
    };
    place(batch.q, int64_t{batch.heads} * batch.width);
    place(batch.weights, batch.heads);
    place(batch.ranks, batch.pitch);
    place(batch.blocks, int64_t{2} * problem.keys.topk);
    for (int i = 0; i < IndexProblem::kOutputs; ++i) {
      const IndexOutput& to = problem.outputs[i];
      cuda::IndexRanks& from = outputs[i];
      from.ranks = batch.ranks;
      if (!to.lists_best_keys()) place(from.ranks, from.pitch);
      place(from.candidate_ranks, int64_t{from.segments} * to.topk);
      place(from.candidate_places, int64_t{from.segments} * to.topk);
    }
    place(batch.searched, 1);
    place(batch.queries, 1);
    return layout;
  }
};

}  // namespace

CallInfo run(const CudaCall& call, const IndexProblem& problem) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  Gpu gpu(call);
  if (problem.q.dtype == DType::kFloat32) call.fail("q", "has type float32, which only the CPU's kernels take");
  Arrays arrays(problem);
  IndexBatch& batch = arrays.batch;
  const auto row_bytes = static_cast<int64_t>(arrays.lay_out(problem, nullptr).bytes());
  const int64_t batches =
      max_of<int64_t>(ceil_div(problem.lists(), max_of<int64_t>(kWorkspaceLimit / row_bytes, 1)), 1);
  batch.rows = static_cast<int>(ceil_div(problem.lists(), batches));
  const WorkspaceLayout layout = arrays.lay_out(problem, nullptr);
  const bool aligned = has_aligned_keys(problem);
  const CallInfo info{gpu.kernel_name(aligned ? "index" : "index_unaligned"), layout.bytes(), 0,
                      aligned ? "" : "the keys are not aligned to 16 bytes"};
  if (call.context.stage != Stage::kRun || !problem.has_entries()) return info;

  arrays.lay_out(problem, gpu.workspace(layout));
  for (; batch.first_row < problem.lists(); batch.first_row += batch.rows) {
    batch.rows = min_of(batch.rows, problem.lists() - batch.first_row);
    pack_queries(gpu, problem, batch);
    rank_keys(gpu, problem, batch);
    for (int i = 0; i < IndexProblem::kOutputs; ++i) {
      if (problem.outputs[i].topk > 0) select_blocks(gpu, problem, batch, problem.outputs[i], arrays.outputs[i]);
    }
  }
  return info;
}

}  // namespace attnkit
