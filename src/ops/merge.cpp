#include "attnkit/merge.h"

#include <cstdio>

#include "core/merge_problem.h"
#include "core/selection.h"
#include "ops/call.h"

namespace attnkit {
namespace {

// "outs[3]". A Call keeps the names that it is given, so they are made once and never freed.
struct PartNames {
  std::array<std::array<char, 12>, kMaxMergeParts> text{};

  explicit PartNames(const char* list) {
    for (int i = 0; i < kMaxMergeParts; ++i) (void)std::snprintf(text[i].data(), text[i].size(), "%.4s[%d]", list, i);
  }
  Name operator[](int part) const { return text.at(part).data(); }
};

}  // namespace

CallInfo merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses, const Tensor& out,
                         const Tensor& lse, const Context& context) {
  static const PartNames kOutNames("outs");
  static const PartNames kLseNames("lses");
  Call call("merge_attention", context);
  if (outs.empty() || outs.size() > kMaxMergeParts) {
    call.fail("outs", "has ", outs.size(), " parts, expected 1 to ", kMaxMergeParts);
  }
  if (lses.size() != outs.size()) call.fail("lses", "has ", lses.size(), " parts, but outs has ", outs.size());

  const Argument first(call, kOutNames[0], outs[0]);
  first.required().rank(3, 4, "[tokens, heads, channels] or [requests, tokens, heads, channels]");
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
    return given.required().floats().shape(rows + Shape{problem.width}, "[tokens, heads, channels]").view(axes);
  };
  const auto statistics = [&](const Argument& given) {
    return given.type({DType::kFloat32}).shape(rows, "[tokens, heads]").view(axes);
  };
  for (int part = 0; part < problem.parts; ++part) {
    problem.outs[part] = values(call.input(kOutNames[part], outs[part]));
    problem.lses[part] = statistics(call.input(kLseNames[part], lses[part]).required());
    if (part > 0) continue;
    // Admitted here, the outputs may be part 0, and every later part is checked against them.
    problem.out = values(call.output("out", out, outs[0]));
    problem.lse = statistics(call.output("lse", lse, lses[0]));
  }
  return call.run(problem);
}

}  // namespace attnkit
