// The operators that map rows to rows: rope, hadamard and merge_attention.
#include "rows.h"

#include <attnkit/merge.h>

#include <bit>

#include "caches.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

Index draw_token_axes(Draw& draw) {
  const int tokens = draw.size(0, draw.one_in(8) ? 70 : 6);
  return draw.flag() ? Index{draw.size(0, 3), tokens} : Index{tokens};
}

// Axes of size 1 take any index.
Row broadcast_row(const Tensor& tensor, const Index& index) {
  Row row;
  for (int64_t c = 0; c < tensor.size(-1); ++c) row.emplace_back(broadcast_at(tensor, index + c).real());
  return row;
}

void expect_merged(const std::vector<Tensor>& outs, const std::vector<Tensor>& lses, const Index& row,
                   const Tensor& out, const Tensor& lse) {
  std::vector<std::pair<double, Row>> parts;
  double largest = -INFINITY;
  for (size_t i = 0; i < outs.size(); ++i) {
    const double part = at(lses.at(i), row).real();
    if (std::isinf(part)) continue;
    parts.emplace_back(part, read_row(outs[i], row));
    largest = std::max(largest, part);
  }
  Row weights, merged(out.size(-1));
  for (const auto& part : parts) weights.push_back(exp(Real(part.first) - largest));
  const Real total = dot(weights, Row(weights.size(), 1));
  for (size_t c = 0; !parts.empty() && c < merged.size(); ++c) {
    Sum sum;
    for (size_t i = 0; i < parts.size(); ++i) sum.add(weights[i] * parts[i].second.at(c));
    merged[c] = sum.total() / total;
  }
  expect_row(out, row, merged);
  if (lse) at(lse, row).expect(parts.empty() ? largest : log(total) + largest);
}

}  // namespace

Row rotated(Row x, const Row& cos, const Row& sin, const RopeOptions& options) {
  const size_t pairs = cos.size(), first = options.leading ? 0 : x.size() - 2 * pairs;
  require(2 * pairs <= x.size() && sin.size() == pairs, "accepted angles that do not fit the rows");
  const bool adjacent = options.pairing == Pairing::kAdjacent;
  for (size_t m = 0; m < pairs; ++m) {
    Real &a = x[first + (adjacent ? 2 * m : m)], &b = x[first + (adjacent ? 2 * m + 1 : m + pairs)];
    const Real sine = options.inverse ? -sin[m] : sin[m];
    std::tie(a, b) = std::pair(a * cos[m] - b * sine, b * cos[m] + a * sine);
  }
  return x;
}

Row hadamard_of(const Row& x) {
  require(std::has_single_bit(x.size()), "accepted a width that is no power of two");
  Row result;
  for (size_t i = 0; i < x.size(); ++i) {
    Sum sum;
    for (size_t j = 0; j < x.size(); ++j) sum.add(__builtin_parityl(i & j) ? -x[j] : x[j]);
    result.push_back(sum.total() / sqrt(Real(static_cast<double>(x.size()))));
  }
  return result;
}

Row normalised(Row x, const Row& gain, const Row& bias, double epsilon) {
  require(gain.size() == x.size() && (bias.empty() || bias.size() == x.size()), "accepted a norm of the wrong width");
  const Real root = sqrt(dot(x, x) / static_cast<double>(x.size()) + epsilon);
  for (size_t c = 0; c < x.size(); ++c) x[c] = x[c] / root * gain[c] + (bias.empty() ? 0 : bias[c]);
  return x;
}

void fuzz_rope(Trial& trial) {
  Index tokens = draw_token_axes(trial);
  const int width = draw_width(trial, 600), pairs = trial.flag() ? trial.size(0, width / 2) : width / 2;
  const Index shape = (trial.flag() ? tokens + trial.size(0, 5) : tokens) + width;
  const bool in_place = trial.one_in(3);
  const Tensor x = in_place ? trial.output(trial.float_type(), shape) : trial.floats(shape);
  RopeOptions options{
      .pairing = trial.pick({Pairing::kAdjacent, Pairing::kHalves}), .leading = trial.flag(), .inverse = trial.flag()};
  if (trial.one_in(4)) tokens[trial.below(tokens.rank())] = 1;
  Index table = tokens;
  if (trial.flag()) {
    const int rows = trial.size(1, 30);
    options.positions = trial.integers(tokens, [&] { return trial.noise(0, rows - 1); });
    table = {rows};
  }
  const Tensor cos = trial.floats(table + pairs), sin = trial.floats(table + pairs);
  const Tensor out = in_place ? x : trial.output(trial.float_type(), shape);

  const auto expect = [&](const Index& row) {
    const Tensor& positions = options.positions;
    const Index token = row.slice(0, positions ? positions.rank : cos.rank - 1);
    const auto angles = [&](const Tensor& of) {
      return positions ? read_row(of, {broadcast_at(positions, token).integer()}) : broadcast_row(of, token);
    };
    expect_row(out, row, rotated(read_row(x, row), angles(cos), angles(sin), options));
  };
  trial.check([&](const Context& context) { return rope(x, cos, sin, out, options, context); },
              [&] { for_each_index(shape_of(x).slice(0, -1), expect); });
}

void fuzz_hadamard(Trial& trial) {
  const int width = 1 << trial.below(11);
  Index shape;
  for (int axes = trial.below(width > 128 ? 2 : 4); axes > 0; --axes) shape = shape + trial.size(0, 3);
  const bool in_place = trial.flag();
  const Tensor x = in_place ? trial.output(trial.float_type(), shape + width) : trial.floats(shape + width);
  const Tensor out = in_place ? x : trial.output(trial.float_type(), shape + width);
  const auto expect = [&](const Index& row) { expect_row(out, row, hadamard_of(read_row(x, row))); };
  trial.check([&](const Context& context) { return hadamard(x, out, context); },
              [&] { for_each_index(shape_of(x).slice(0, -1), expect); });
}

void fuzz_merge_attention(Trial& trial) {
  const int parts = trial.one_in(16) ? trial.size(1, kMaxMergeParts) : trial.size(1, 4);
  const Index tokens = draw_token_axes(trial), rows = tokens + trial.size(1, 3);
  const int width = draw_width(trial, parts > 4 ? 20 : 200);
  const auto draw_lse = [&] {
    const int choice = trial.noise(-40, 40);
    return choice % 5 == 0 ? std::copysign(INFINITY, choice) : choice / 3.;
  };
  std::vector<Tensor> outs, lses;
  for (int part = 0; part < parts; ++part) {
    outs.push_back(part == 0 ? trial.output(trial.float_type(), rows + width) : trial.floats(rows + width));
    lses.push_back(trial.filled(DType::kFloat32, rows, draw_lse, part == 0));
  }
  const Tensor out = trial.flag() ? outs[0] : trial.output(trial.float_type(), rows + width);
  const Tensor lse = trial.one_in(3) ? Tensor() : trial.flag() ? lses[0] : trial.output(DType::kFloat32, rows);
  if (trial.spoils()) (trial.flag() ? outs : lses).pop_back();
  const auto expect = [&](const Index& row) { expect_merged(outs, lses, row, out, lse); };
  trial.check([&](const Context& context) { return merge_attention(outs, lses, out, lse, context); },
              [&] { for_each_index(shape_of(outs.at(0)).slice(0, -1), expect); });
}

}  // namespace attnkit::fuzz
