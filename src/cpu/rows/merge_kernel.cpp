#include "cpu/rows/codec.h"
#include "cpu/rows/merge.h"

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

// Also stores the row's LSE.
void share_out(const MergeProblem& problem, int request, int token, int head, Shares& shares) {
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
    shares.weights[i] = shares.weights[i] == largest ? 1 : expf(shares.weights[i] - largest);
    sum += shares.weights[i];
  }
  for (int i = 0; i < shares.count; ++i) shares.weights[i] /= sum;
  if (problem.lse) *problem.lse.at<float>(request, token, head) = shares.count == 0 ? -kInfinity : largest + logf(sum);
}

// The usual case, in registers: every part has out's type and adjacent channels. Returns how many channels it did.
template <DType kType>
int sum_alike(const MergeProblem& problem, const Shares& shares, int request, int token, int head) {
  const auto alike = [](const View& view) { return view.dtype == kType && view.stride[3] == kSizeOf<kType>; };
  if (!alike(problem.out)) return 0;
  const char* rows[kMaxMergeParts];
  for (int i = 0; i < shares.count; ++i) {
    const View& part = problem.outs[shares.parts[i]];
    if (!alike(part)) return 0;
    rows[i] = part.at(request, token, head);
  }
  char* out = problem.out.at(request, token, head);
  const int channels = problem.width / kLanes * kLanes;
  for (int64_t at = 0; at < int64_t{channels} * kSizeOf<kType>; at += int64_t{kLanes} * kSizeOf<kType>) {
    Floats sum{};
    for (int i = 0; i < shares.count; ++i) sum = multiply_add(load<kType>(rows[i] + at), splat(shares.weights[i]), sum);
    store<kType>(out + at, sum);
  }
  return channels;
}

void merge_row(const MergeProblem& problem, int request, int token, int head) {
  Shares shares;
  share_out(problem, request, token, head, shares);
  const int done = with_type(problem.out.dtype,
                             [&]<DType kType>() { return sum_alike<kType>(problem, shares, request, token, head); });
  for (int c = done; c < problem.width; c += kBatch) {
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
