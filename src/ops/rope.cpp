#include "attnkit/rope.h"

#include <bit>

#include "core/rope_problem.h"
#include "core/selection.h"
#include "ops/call.h"

namespace attnkit {
namespace {

constexpr int kMaxRopeWidth = 4096;

// `axes` are x's batch, token and head axes.
RowMap lower_rows(const Argument& x, const Argument& out, std::array<int, 3> axes, int most_channels) {
  const Tensor& tensor = x.tensor();
  const std::array view_axes{axes[0], axes[1], axes[2], tensor.rank - 1};
  const auto extent = [&](int axis) { return axis == kNoAxis ? 1 : x.count(axis, 0, kMaxLength, "rows"); };
  RowMap rows{.x = x.floats().view(view_axes), .tokens = extent(axes[1]), .heads = extent(axes[2])};
  rows.out = out.floats().shape(Shape(tensor), "x's shape").view(view_axes);
  rows.width = x.count(-1, 1, most_channels, "channels");
  const int64_t count = tensor.elements() / rows.width;
  if (count > kMaxLength) x.fail("has ", count, " rows, but the limit is ", kMaxLength);
  rows.count = static_cast<int>(count);
  return rows;
}

void check_positions(Call& call, const Argument& given, const Argument& cos, const RopeProblem& problem) {
  const View positions = call.on_host(problem.positions);
  for (int row = 0; row < problem.rows.count; row += problem.rows.heads) {
    const RowIndex at = problem.rows.index(row);
    if (const int64_t position = positions.integer(at.batch, at.token);
        !Range{0, problem.table_rows}.contains(position)) {
      given.fail("holds ", position, ", but ", cos, " has ", problem.table_rows, " rows");
    }
  }
}

}  // namespace

CallInfo rope(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out, const RopeOptions& options,
              const Context& context) {
  Call call(signatures::kRope, x, cos, sin, out, options, context);
  const Argument rows = call[x];
  const Argument cosines = call[cos];
  const Argument sines = call[sin];
  const Argument positions = call[options.positions];
  positions.integers().rank(1, 2, "[tokens] or [batch, tokens]");
  cosines.floats().rank(2, positions ? 2 : 3, positions ? "[rows, pairs]" : "[tokens, pairs]");
  sines.floats().shape(Shape(cos), "cos's shape");

  const int token_axes = positions ? options.positions.rank : cos.rank - 1;
  const bool batched = token_axes == 2;
  rows.rank(token_axes + 1, token_axes + 2,
            batched ? "[batch, tokens, heads, channels] or [batch, tokens, channels]"
                    : "[tokens, heads, channels] or [tokens, channels], as the angles have no batch axis");
  const Shape tokens = batched ? Shape{x.shape[0], x.shape[1]} : Shape{x.shape[0]};
  const int batch_axis = batched ? 0 : kNoAxis;
  const int token_axis = token_axes - 1;
  const int head_axis = x.rank == token_axes + 2 ? token_axes : kNoAxis;

  RopeProblem problem{.rows = lower_rows(rows, call[out], {batch_axis, token_axis, head_axis}, kMaxRopeWidth)};
  std::array table_axes{batch_axis, token_axis, kNoAxis, token_axes};
  if (positions) {
    problem.positions = positions.broadcasts_to(tokens, "[tokens]").view({batch_axis, token_axis, kNoAxis, kNoAxis});
    problem.table_rows = cosines.count(0, problem.rows.count > 0 ? 1 : 0, kMaxLength, "rows");
    table_axes = {kNoAxis, kNoAxis, 0, 1};
  } else {
    cosines.broadcasts_to(tokens + Shape{kAny}, "[tokens, pairs], as there are no positions,");
  }
  problem.cos = cosines.view(table_axes);
  problem.sin = sines.view(table_axes);
  problem.pairs = cosines.count(-1, 0, problem.rows.width / 2, "columns (one for each pair of channels)");
  problem.first = options.leading ? 0 : problem.rows.width - 2 * problem.pairs;
  problem.pairing = options.pairing;
  problem.sin_sign = options.inverse ? -1.F : 1.F;
  if (positions && call.checks_values()) check_positions(call, positions, cosines, problem);
  return call.run(problem);
}

CallInfo hadamard(const Tensor& x, const Tensor& out, const Context& context) {
  const Call call(signatures::kHadamard, x, out, context);
  const Argument rows = call[x];
  rows.rank(1, 4, "one to four axes");
  const auto from_end = [&](int distance) { return max_of(x.rank - distance, kNoAxis); };
  const HadamardProblem problem{
      lower_rows(rows, call[out], {from_end(4), from_end(3), from_end(2)}, kMaxHadamardWidth)};
  if (!std::has_single_bit(static_cast<unsigned>(problem.rows.width))) {
    rows.fail("has ", problem.rows.width, " channels, expected a power of two");
  }
  return call.run(problem);
}

}  // namespace attnkit
