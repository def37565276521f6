#include "attnkit/merge.h"

#include "core/merge_problem.h"
#include "core/selection.h"
#include "ops/call.h"

namespace attnkit {

CallInfo merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses, const Tensor& out,
                         const Tensor& lse, const Context& context) {
  const Call call(signatures::kMergeAttention, outs, lses, out, lse, context);
  if (lses.size() != outs.size())
    call.fail(lses, "has ", lses.size(), " parts, but ", call.name(outs), " has ", outs.size());

  const Argument first = call[outs[0]];
  first.rank(3, 4, "[tokens, heads, channels] or [requests, tokens, heads, channels]");
  const bool batched = outs[0].rank == 4;
  MergeProblem problem;
  problem.parts = static_cast<int>(outs.size());
  problem.requests = batched ? first.count(0, 0, kMaxLength, "requests") : 1;
  problem.tokens = first.count(-3, 0, kMaxLength, "tokens");
  problem.heads = first.count(-2, 1, kMaxLength, "heads");
  problem.width = first.count(-1, 1, kMaxLength, "channels");

  const Shape rows = (batched ? Shape{problem.requests} : Shape{}) + Shape{problem.tokens, problem.heads};
  const std::array axes = batched ? std::array{0, 1, 2, 3} : std::array{kNoAxis, 0, 1, 2};
  const auto values = [&](const Argument& given) {
    return given.floats().shape(rows + Shape{problem.width}, "[tokens, heads, channels]").view(axes);
  };
  const auto statistics = [&](const Argument& given) {
    return given.type({DType::kFloat32}).shape(rows, "[tokens, heads]").view(axes);
  };
  for (int part = 0; part < problem.parts; ++part) {
    problem.outs[part] = values(call[outs[part]]);
    problem.lses[part] = statistics(call[lses[part]]);
  }
  problem.out = values(call[out]);
  problem.lse = statistics(call[lse]);
  return call.run(problem);
}

}  // namespace attnkit
