#include "attnkit/padding.h"

#include <limits>

#include "core/padding_problem.h"
#include "ops/call.h"

namespace attnkit {
namespace {

using Kind = PaddingProblem::Kind;

constexpr int kMaxCount = std::numeric_limits<int>::max();

// The extents after the first `leading` axes.
Shape row_shape(const Tensor& tensor, int leading) {
  Shape shape;
  for (int axis = leading; axis < tensor.rank; ++axis) shape = shape + Shape{tensor.shape.at(axis)};
  return shape;
}

RowRuns find_runs(const Tensor& from, const Tensor& to, int axes) {
  const int64_t size = size_of(from.dtype);
  RowRuns runs{.bytes = size};
  for (int back = 1; back <= axes; ++back) {
    const int64_t extent = from.size(-back);
    if (extent == 0) return {.count = 0};
    if (extent == 1) continue;
    const RowRuns::Offsets stride{from.strides.at(from.rank - back) * size, to.strides.at(to.rank - back) * size};
    if (runs.axes == 0 && stride.from == runs.bytes && stride.to == runs.bytes) {
      runs.bytes *= extent;
    } else {
      runs.count *= extent;
      runs.extents[runs.axes] = extent;
      runs.strides[runs.axes++] = stride;
    }
  }
  return runs;
}

void check_lengths(Call& call, const PaddingProblem& problem, const Argument& given, const Argument& packed) {
  const View lens = call.on_host(problem.lens);
  int64_t total = 0;
  for (int sequence = 0; sequence < problem.sequences; ++sequence) {
    const int64_t length = lens.integer(sequence);
    if (length < 0 || length > problem.max_length) {
      given.fail("has ", length, " at index ", sequence, ", expected 0 to ", problem.max_length);
    }
    total += length;
  }
  if (total > problem.packed_rows) {
    given.fail("adds up to ", total, ", but ", packed, " has ", problem.packed_rows, " rows");
  }
}

PaddingProblem lower_padding(Call& call, Kind kind, const Tensor& source, const Tensor& lens, const Tensor& out) {
  const bool packing = kind == Kind::kUnpad;
  const Argument from = call[source];
  const Argument lengths = call[lens];
  const Argument to = call[out];
  const int leading = packing ? 2 : 1;
  from.rank(leading, Tensor::kMaxRank - (kind == Kind::kRepad ? 1 : 0),
            packing ? "[sequences, places, ...]" : "[tokens, ...]");
  lengths.integers().shape({packing ? source.size(0) : kAny}, "[sequences]");
  to.type({source.dtype});

  PaddingProblem problem{.kind = kind, .sequences = lengths.count(0, 0, kMaxCount, "sequences")};
  const Shape row = row_shape(source, leading);
  if (packing) {
    to.shape(Shape{kAny} + row, "[tokens, ...]");
    problem.max_length = from.count(1, 0, kMaxCount, "places");
  } else if (kind == Kind::kRepad) {
    to.shape(Shape{problem.sequences, kAny} + row, "[sequences, places, ...]");
    problem.max_length = to.count(1, 0, kMaxCount, "places");
  } else {
    to.shape(Shape{problem.sequences} + row, "[sequences, ...]");
    problem.max_length = kMaxCount;
  }
  problem.packed_rows = (packing ? to : from).count(0, 0, kMaxCount, "tokens");
  problem.lens = lengths.view();
  problem.source = from.view();
  problem.out = to.view();
  problem.runs = find_runs(source, out, row.rank());
  if (call.checks_values()) check_lengths(call, problem, lengths, packing ? to : from);
  return problem;
}

LaPreprocessProblem::Part lower_part(const Argument& from, const Argument& to) {
  constexpr int kMaxWidth = 1 << 15;
  from.type({DType::kFloat16, DType::kBFloat16}).rank(4, 4, "[batch, tokens, heads, channels]");
  LaPreprocessProblem::Part part{.source = from.view(),
                                 .batch = from.count(0, 0, kMaxCount, "batch entries"),
                                 .tokens = from.count(1, 0, 1 << 30, "tokens"),
                                 .heads = from.count(2, 0, kMaxWidth, "heads"),
                                 .width = from.count(3, 0, kMaxWidth, "channels")};
  to.type({DType::kFloat16});
  to.shape({part.batch, part.heads, kAny, part.width}, "[batch, heads, padded tokens, channels]");
  part.padded_tokens = to.count(2, part.tokens, 1 << 30, "padded tokens");
  part.out = to.view({0, 2, 1, 3});
  if (to.tensor().elements() == 0) part.batch = 0;
  return part;
}

}  // namespace

CallInfo unpad(const Tensor& padded, const Tensor& lens, const Tensor& out, const UnpadOptions& options,
               const Context& context) {
  Call call(signatures::kUnpad, padded, lens, out, options, context);
  PaddingProblem problem = lower_padding(call, Kind::kUnpad, padded, lens, out);
  const Argument starts = call[options.cu_seqlens];
  problem.cu_seqlens = starts.type({DType::kInt32}).shape({problem.sequences + int64_t{1}}, "[sequences + 1]").view();
  const Argument offsets = call[options.padding_offsets];
  problem.padding_offsets = offsets.type({DType::kInt32}).shape({problem.packed_rows}, "[tokens]").view();
  if (offsets && int64_t{problem.sequences} * problem.max_length > kMaxCount) {
    offsets.fail("is int32, which cannot count the places of a batch of shape ", Shape(padded));
  }
  return call.run(problem);
}

CallInfo repad(const Tensor& packed, const Tensor& lens, const Tensor& out, const Context& context) {
  Call call(signatures::kRepad, packed, lens, out, context);
  return call.run(lower_padding(call, Kind::kRepad, packed, lens, out));
}

CallInfo last_tokens(const Tensor& packed, const Tensor& lens, const Tensor& out, const Context& context) {
  Call call(signatures::kLastTokens, packed, lens, out, context);
  return call.run(lower_padding(call, Kind::kLastTokens, packed, lens, out));
}

CallInfo la_preprocess(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out_q, const Tensor& out_k,
                       const Tensor& out_v, const Context& context) {
  const Call call(signatures::kLaPreprocess, q, k, v, out_q, out_k, out_v, context);
  const LaPreprocessProblem problem{
      {lower_part(call[q], call[out_q]), lower_part(call[k], call[out_k]), lower_part(call[v], call[out_v])}};
  call[k].type({q.dtype});
  call[v].type({q.dtype});
  return call.run(problem);
}

}  // namespace attnkit
