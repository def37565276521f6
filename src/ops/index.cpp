#include <limits>

#include "attnkit/sparse_inputs.h"
#include "core/index_problem.h"
#include "ops/lower_rows.h"

namespace attnkit {
namespace {

constexpr int kMaxIndexHeads = 1024;

void check_index_keys(const Argument& cache, const Argument& q, const IndexProblem& problem) {
  const CacheRows& keys = problem.keys.keys;
  const RowPart& part = keys.main;
  if (keys.width() != problem.width) cache.fail("has ", keys.width(), " channels, but ", q, " has ", problem.width);
  if (keys.rope.width != 0 || part.scaled_by_channel())
    cache.fail("must hold a row in one part, with no offsets and no scales for channels");
  if (q.tensor().device.type == DeviceType::kCpu) return;
  if (part.group_shift != kWholeRow) cache.fail("has several scales for a row, which only the CPU takes");
  if (part.codes.dtype != problem.q.dtype && part.codes.dtype != DType::kFloat8E4M3) {
    cache.fail("has type ", part.codes.dtype, ", but on CUDA it must be float8_e4m3fn or that of ", q, ", which is ",
               problem.q.dtype);
  }
}

}  // namespace

CallInfo index_topk(const Tensor& q, const Tensor& weights, const KeyStream& keys, const Tensor& out,
                    const IndexOptions& given_options, const Context& context) {
  // The stream's own index lists may well be `out`.
  IndexOptions options = given_options;
  options.slots_in = rows_of(options.slots_in);
  Call call(signatures::kIndexTopk, q, weights, keys, out, options, context);
  const Argument queries = call[q];
  const TokenAxes axes = lower_token_axes(queries, call[options.cu_seqlens_q], call[options.q_lens]);
  queries.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3});
  IndexProblem problem{.queries = axes.tokens(),
                       .q = axes.view(queries),
                       .heads = queries.count(-2, 1, kMaxIndexHeads, "heads"),
                       .width = queries.count(-1, 1, kMaxIndexWidth, "channels")};
  const Shape per_head = axes.shape() + Shape{problem.heads};
  problem.weights = axes.view(call[weights].floats().shape(per_head, "[tokens, heads]"));

  if (keys.indices) call.fail(keys.indices, "cannot be given: every visible key is scored");
  problem.keys = lower_single_head(call, keys, axes);
  check_index_keys(call[keys.cache.data], queries, problem);

  const Argument indices = call[out];
  problem.out = axes.view(indices.integers().shape(axes.shape() + Shape{kAny}, "[tokens, top_k]"));
  problem.topk = indices.count(-1, 0, kMaxLength, "entries per list");
  problem.scores = axes.view(call[options.scores].type({DType::kFloat32}).shape(Shape(out), "[tokens, top_k]"));

  problem.physical = options.slots_in.cache.data || options.slots_in.page_table;
  if (problem.physical) {
    problem.slots_in = lower_single_head(call, options.slots_in, axes);
    const int64_t slots = problem.slots_in.keys.slots();
    if (out.dtype == DType::kInt32 && slots - 1 > std::numeric_limits<int32_t>::max()) {
      indices.fail("has type int32, which cannot name all ", slots, " slots of ", call.name(options.slots_in.cache));
    }
  }

  if (call.checks_values()) {
    const Tokens tokens = check_token_values(call, axes);
    check_stream_values(call, keys, call[keys.mask], problem.keys, tokens, 1);
    if (problem.physical)
      check_stream_values(call, options.slots_in, call[options.slots_in.mask], problem.slots_in, tokens, 1);
  }
  return call.run(problem);
}

}  // namespace attnkit
