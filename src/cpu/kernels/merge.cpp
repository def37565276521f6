#include "cpu/merge.h"

#include "cpu/isa/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// The channels that are summed at once.
constexpr int kBatch = 512;

// The parts of a row that are not empty, and their shares of it.
struct Shares {
  int count = 0;
  int parts[kMaxMergeParts];
  float weights[kMaxMergeParts];
};

// Returns the row's LSE.
float share_out(const MergeProblem& problem, int request, int token, int head, Shares& shares) {
  float largest = -kInfinity;
  for (int part = 0; part < problem.parts; ++part) {
    const float lse = problem.part_lse(part, request, token, head);
    if (lse == -kInfinity) continue;
    largest = max_of(largest, lse);
    shares.parts[shares.count] = part;
    shares.weights[shares.count++] = lse;
  }
  float sum = 0;
  for (int i = 0; i < shares.count; ++i) {
    shares.weights[i] = expf(shares.weights[i] - largest);
    sum += shares.weights[i];
  }
  for (int i = 0; i < shares.count; ++i) shares.weights[i] /= sum;
  return shares.count == 0 ? -kInfinity : largest + logf(sum);
}

void merge_row(const MergeProblem& problem, int request, int token, int head) {
  Shares shares;
  const float lse = share_out(problem, request, token, head, shares);
  if (problem.lse) *problem.lse.at<float>(request, token, head) = lse;
  for (int c = 0; c < problem.width; c += kBatch) {
    const int batch = min_of(problem.width - c, kBatch);
    float sums[kBatch];
    float values[kBatch];
    for (int lane = 0; lane < batch; lane += kLanes) store(sums + lane, Floats{});
    store(values + (batch - 1) / kLanes * kLanes, Floats{});  // the lanes past the row's end
    for (int i = 0; i < shares.count; ++i) {
      const View& part = problem.outs[shares.parts[i]];
      load_floats(part.at(request, token, head, c), part.dtype, part.stride[3], batch, values);
      const Floats weight = splat(shares.weights[i]);
      for (int lane = 0; lane < batch; lane += kLanes) {
        store(sums + lane, multiply_add(load(values + lane), weight, load(sums + lane)));
      }
    }
    store_floats(problem.out.at(request, token, head, c), problem.out.dtype, problem.out.stride[3], batch, sums);
  }
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void merge_tokens<ATTNKIT_ISA::kThisSet>(const MergeProblem& problem, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const auto request = static_cast<int>(row / problem.tokens);
    const auto token = static_cast<int>(row % problem.tokens);
    for (int head = 0; head < problem.heads; ++head) ATTNKIT_ISA::merge_row(problem, request, token, head);
  }
}

}  // namespace attnkit::cpu
