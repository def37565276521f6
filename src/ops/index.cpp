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
  if (q.tensor().device.type == DeviceType::kCpu || problem.has_mxfp4_keys()) return;
  if (part.group_shift != kWholeRow) cache.fail("has several scales for a row, which only the CPU takes");
  if (part.codes.dtype != problem.q.dtype && part.codes.dtype != DType::kFloat8E4M3) {
    cache.fail("has type ", part.codes.dtype, ", but on CUDA it must be float8_e4m3fn or that of ", q, ", which is ",
               problem.q.dtype);
  }
}

IndexOutput lower_output(const Argument& indices, const Argument& scores, const TokenAxes& axes,
                         const IndexProblem& problem) {
  const bool summed = static_cast<bool>(problem.weights);
  const char* meaning = summed ? "[tokens, top_k]" : "[tokens, heads, top_k], as there are no weights";
  indices.integers().shape(axes.shape() + (summed ? Shape{kAny} : Shape{problem.heads, kAny}), meaning);
  scores.type({DType::kFloat32}).shape(Shape(indices.tensor()), meaning);
  return {axes.view(indices, summed), axes.view(scores, summed), indices.count(-1, 0, kMaxLength, "entries per list")};
}

void lower_blocks(const Call& call, const KeyStream& keys, const IndexOptions& options, IndexProblem& problem) {
  const int64_t& size = options.block_size;
  const int64_t& newest = options.newest_blocks;
  IndexOutput& out = problem.outputs[0];
  if (size < 1) call.fail(size, "is ", size, ", expected at least 1");
  if (newest < -1 || newest > out.topk) call.fail(newest, "is ", newest, ", expected 0 to a list's ", out.topk);
  if (keys.indices && (size > 1 || newest > 0)) {
    call.fail(size > 1 ? size : newest, "cannot be given with ", call[keys.indices], ": that search ranks only rows");
  }
  out.block_size = static_cast<int>(min_of<int64_t>(size, kMaxLength));
  out.newest = newest < 0 ? size > 1 : static_cast<int>(newest);
}

void lower_slots(const Call& call, const Tensor& out, const IndexOptions& options, const TokenAxes& axes,
                 IndexProblem& problem) {
  const KeyStream& given = options.slots_in;
  if (options.block_size > 1 && !options.rows) {
    call.fail(given.cache, "needs ", call[options.rows], ", since ", call[out], " lists blocks, which have no slots");
  }
  problem.slots_in = lower_single_head(call, given, axes);
  const int64_t slots = problem.slots_in.keys.slots();
  const Tensor* const tensors[] = {&out, &options.rows};
  for (int i = 0; i < IndexProblem::kOutputs; ++i) {
    IndexOutput& to = problem.outputs[i];
    to.physical = to.block_size == 1;
    if (to.physical && to.indices.dtype == DType::kInt32 && slots - 1 > std::numeric_limits<int32_t>::max()) {
      call.fail(*tensors[i], "has type int32, which cannot name all ", slots, " slots of ", call.name(given.cache));
    }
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
  if (const int64_t lists = problem.queries.total() * problem.lists_per_token(); lists > kMaxLength) {
    queries.fail("asks for ", lists, " lists, but the limit is ", kMaxLength);
  }

  if (keys.index_mode == IndexMode::kPhysical) call.fail(keys.index_mode, "must be logical: the result is positions");
  problem.keys = lower_single_head(call, keys, axes);
  check_index_keys(call[keys.cache.data], queries, problem);

  const Tensor none;
  problem.outputs[0] = lower_output(call[out], call[options.scores], axes, problem);
  problem.outputs[1] = lower_output(call[options.rows], call[none], axes, problem);
  lower_blocks(call, keys, options, problem);
  const bool physical = options.slots_in.cache.data || options.slots_in.page_table;
  if (physical) lower_slots(call, out, options, axes, problem);

  if (call.checks_values()) {
    const Tokens tokens = check_token_values(call, axes);
    check_stream_values(call, keys, call[keys.mask], problem.keys, tokens, 1);
    if (physical) check_stream_values(call, options.slots_in, call[options.slots_in.mask], problem.slots_in, tokens, 1);
  }
  return call.run(problem);
}

}  // namespace attnkit
