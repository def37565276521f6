// Queries are small beside a cache, so odd ones are rewritten once and the attention kernels need just one way to load.
#include "cuda/attention/launch.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;

int clean_width(const AttentionProblem& p) { return round_up(p.key_width, 8); }

__global__ void clean_queries(const __grid_constant__ AttentionProblem p, uint16_t* to, int width) {
  const int64_t rows = p.queries.total() * p.heads;
  for (int64_t i = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32; i < rows;
       i += int64_t{gridDim.x} * kThreads / 32) {
    const auto token = static_cast<int>(i / p.heads);
    const QueryRow row{token / p.queries.extent, token % p.queries.extent, static_cast<int>(i % p.heads)};
    for (int c = static_cast<int>(threadIdx.x % 32); c < width; c += 32) {
      store_float(to + i * width + c, p.compute_type, c < p.key_width ? p.query(row, c) : 0.F);
    }
  }
}

}  // namespace

size_t clean_query_bytes(const AttentionProblem& problem) {
  return 2 * problem.queries.total() * problem.heads * clean_width(problem);
}

void launch_clean_queries(const Gpu& gpu, AttentionProblem& problem, char* to) {
  const int width = clean_width(problem);
  const int64_t blocks = ceil_div(problem.queries.total() * problem.heads, kThreads / 32);
  gpu.launch(clean_queries,
             {.blocks = dim3(min_of<int64_t>(blocks, int64_t{8} * gpu.multiprocessors())), .threads = kThreads},
             problem, reinterpret_cast<uint16_t*>(to), width);
  const int64_t token_stride = int64_t{2} * width * problem.heads;
  const int64_t request_stride = problem.queries.offsets ? 0 : token_stride * problem.queries.extent;
  problem.q = {to, {request_stride, token_stride, int64_t{2} * width, 2}, problem.compute_type};
  problem.q_width = width;
  problem.q_rope = problem.q_scale = {};
}

}  // namespace attnkit::cuda
