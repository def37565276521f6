#include <algorithm>
#include <cmath>

#include "cpu/mla_layer/kernel.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace cpu {
namespace {

constexpr int kPassTokens = 4 * kBlockTokens;

// Whether a product that sums over this matrix's columns can fetch it in vectors.
bool loads_in_vectors(const Matrix& matrix) {
  const int size = size_of(matrix.dtype);
  return !matrix || matrix.tiled || runs_of_sixteen(matrix.column, size) ||
         (matrix.dtype != DType::kInt8 && runs_of_sixteen(matrix.row, size));
}

template <KernelName kFast, KernelName kSlow>
CallInfo describe(KernelSet set, bool fast, const WorkspaceLayout& layout) {
  if (fast) return {kernel_name<kFast>(set), layout.bytes()};
  return {kernel_name<kSlow>(set), layout.bytes(), 0,
          "a matrix has no 16 adjacent elements to load as a vector: pack it"};
}

// The workers of one call, and their scratch memory.
class Team {
 public:
  Team(const CpuCall& call, WorkspaceLayout& layout, int tokens, int widest_row, int query_width, int operand_width)
      : call_(call),
        threads_(thread_count(call)),
        pitch_(TokenRows::pitch_for(operand_width)),
        product_(layout.add<ProductScratch>(1, threads_)),
        row_(layout.add<float>(round_up(widest_row, 64), threads_)),
        spare_row_(layout.add<float>(round_up(widest_row, 64), threads_)),
        queries_(layout.add<float>(static_cast<size_t>(min_of(tokens, kBlockTokens)) * query_width, threads_)),
        operands_(layout.add<char>(TokenRows::bytes_for(min_of(tokens, kBlockTokens), pitch_), threads_)) {}

  // Calls body(token, worker).
  template <class Body>
  void for_tokens(const Workspace& memory, int tokens, const Body& body) const {
    parallel_for(call_, threads_, tokens,
                 [&](int64_t token, int index) { body(static_cast<int>(token), worker(memory, index)); });
  }

  // Calls body(block, part, worker) for each of `parts` and each block of the tokens, which are of nearly equal size.
  template <class Body>
  void for_blocks(const Workspace& memory, int tokens, int parts, const Body& body) const {
    const int64_t blocks = count_blocks(tokens, parts);
    parallel_for(call_, threads_, blocks * parts, [&](int64_t item, int index) {
      const auto edge = [&](int64_t block) { return static_cast<int>(block * tokens / blocks); };
      const int first = edge(item % blocks);
      body(TokenBlock{first, edge(item % blocks + 1) - first}, static_cast<int>(item / blocks), worker(memory, index));
    });
  }

  // With many threads, a few tokens' panels are made narrower until there are some for each.
  int panel_rows(int tokens, int rows) const {
    constexpr int kStreamedTokens = 3;  // a product with more takes as long for a tile as for a panel
    constexpr int kManyThreads = 8;
    int panel = kPanelRows;
    while (tokens <= kStreamedTokens && threads_ >= kManyThreads && panel > kTileRows && rows < 4 * threads_ * panel)
      panel /= 2;
    return panel;
  }

 private:
  // More blocks than the scratch memory needs read the weights again, so they must shorten the busiest thread's work.
  int64_t count_blocks(int tokens, int parts) const {
    constexpr int kLeastTokens = 8;
    constexpr int kTokensWorthOfReading = 6;
    const auto longest = [&](int64_t blocks) {
      return ceil_div<int64_t>(blocks * parts, threads_) * (ceil_div<int64_t>(tokens, blocks) + kTokensWorthOfReading);
    };
    const int least = ceil_div(tokens, kBlockTokens);
    int best = least;
    for (int blocks = least + 1; blocks <= min_of(tokens / kLeastTokens, least + threads_); ++blocks) {
      if (longest(blocks) < longest(best)) best = blocks;
    }
    return best;
  }

  Worker worker(const Workspace& memory, int index) const {
    return {memory.get(product_, index), memory.get(row_, index), memory.get(spare_row_, index),
            reinterpret_cast<char*>(memory.get(queries_, index)), TokenRows{memory.get(operands_, index), pitch_}};
  }

  const CpuCall& call_;
  int threads_;
  int64_t pitch_;
  Region<ProductScratch> product_;
  Region<float> row_, spare_row_, queries_;
  Region<char> operands_;
};

// Calls body(first token, count) for passes of nearly equal size.
template <class Body>
void for_passes(int tokens, const Body& body) {
  const int64_t passes = ceil_div(tokens, kPassTokens);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const auto first = static_cast<int>(pass * tokens / passes);
    body(first, static_cast<int>((pass + 1) * tokens / passes) - first);
  }
}

void pack_row(const PackProblem& problem, int head, int r) {
  float scale = 1;
  if (problem.out_scale) {
    float largest = 0;
    for (int c = 0; c < problem.out.columns; ++c) largest = max_of(largest, std::abs(problem.source.real(head, r, c)));
    scale = *problem.out_scale.at<float>(r) = largest / 127;
  }
  for (int c = 0; c < problem.out.columns; ++c) problem.pack(head, r, c, scale);
}

}  // namespace
}  // namespace cpu

CallInfo run(const CpuCall& call, const MlaPreprocessProblem& problem) {
  using namespace cpu;
  const KernelSet set = kernel_set(call);
  const int latent_width = problem.kv_down.weight.rows + problem.q_rank();
  const int64_t hidden_pitch = TokenRows::pitch_for(problem.hidden_width());
  const int64_t q_pitch = TokenRows::pitch_for(problem.q_rank());
  const size_t pass_tokens = min_of(problem.tokens, kPassTokens);
  WorkspaceLayout layout;
  const Team team(call, layout, problem.tokens, std::max({problem.hidden_width(), latent_width, problem.head_width()}),
                  problem.head_width(), problem.k_up.rows);
  const auto hidden = layout.add<char>(TokenRows::bytes_for(pass_tokens, hidden_pitch));
  const auto latents = layout.add<float>(pass_tokens * latent_width);
  const auto q_input = layout.add<char>(TokenRows::bytes_for(pass_tokens, q_pitch));
  const auto angles = layout.add<float>(pass_tokens * 2 * problem.rotation.width);
  const bool fast = std::ranges::all_of(
      std::array{problem.kv_down.weight, problem.q_down.weight, problem.q_up.weight, problem.k_up.transposed()},
      loads_in_vectors);
  const CallInfo info = describe<"mla_preprocess", "mla_preprocess_unaligned">(set, fast, layout);
  if (call.context.stage != Stage::kRun) return info;

  const Workspace memory(call, layout);
  const int64_t size = size_of(problem.type());
  Pass pass{.input = {memory.get(hidden), hidden_pitch},
            .latents = {reinterpret_cast<char*>(memory.get(latents)), {latent_width * size, size}, problem.type()},
            .angles = memory.get(angles)};
  pass.q_input = problem.q_down ? TokenRows{memory.get(q_input), q_pitch} : pass.input;
  pass.panel_rows = team.panel_rows(problem.tokens, latent_width);
  const int panels =
      ceil_div(problem.kv_down.weight.rows, pass.panel_rows) + ceil_div(problem.q_rank(), pass.panel_rows);
  with_set(set, [&]<KernelSet kSet>() {
    using Kernels = MlaLayerKernels<kSet>;
    for_passes(problem.tokens, [&](int first, int tokens) {
      pass.first_token = first;
      team.for_tokens(memory, tokens,
                      [&](int token, const Worker& worker) { Kernels::stage_hidden(problem, pass, token, worker); });
      team.for_blocks(memory, tokens, panels, [&](TokenBlock block, int panel, const Worker& worker) {
        Kernels::project_down(problem, pass, block, panel, worker);
      });
      team.for_tokens(memory, tokens,
                      [&](int token, const Worker& worker) { Kernels::finish_latents(problem, pass, token, worker); });
      team.for_blocks(memory, tokens, problem.heads(), [&](TokenBlock block, int head, const Worker& worker) {
        Kernels::make_queries(problem, pass, block, head, worker);
      });
    });
  });
  return info;
}

CallInfo run(const CpuCall& call, const MlaValuesProblem& problem) {
  using namespace cpu;
  const KernelSet set = kernel_set(call);
  WorkspaceLayout layout;
  const Team team(call, layout, problem.tokens, problem.v_up.columns, 0, problem.v_up.columns);
  const CallInfo info =
      describe<"mla_project_values", "mla_project_values_unaligned">(set, loads_in_vectors(problem.v_up), layout);
  if (call.context.stage != Stage::kRun) return info;

  const Workspace memory(call, layout);
  const auto kernel = with_set(set, []<KernelSet kSet>() { return &MlaLayerKernels<kSet>::project_values; });
  team.for_blocks(memory, problem.tokens, problem.v_up.heads,
                  [&](TokenBlock block, int head, const Worker& worker) { kernel(problem, block, head, worker); });
  return info;
}

CallInfo run(const CpuCall& call, const MlaExpandProblem& problem) {
  using namespace cpu;
  const KernelSet set = kernel_set(call);
  const int64_t pitch = TokenRows::pitch_for(problem.kv_rank());
  const size_t pass_tokens = min_of(problem.tokens, kPassTokens);
  WorkspaceLayout layout;
  const Team team(call, layout, problem.tokens, problem.cache.width(), 0, 0);
  const auto latents = layout.add<char>(TokenRows::bytes_for(pass_tokens, pitch));
  const bool fast = loads_in_vectors(problem.k_up) && loads_in_vectors(problem.v_up);
  const CallInfo info = describe<"mla_expand", "mla_expand_unaligned">(set, fast, layout);
  if (call.context.stage != Stage::kRun) return info;

  const Workspace memory(call, layout);
  with_set(set, [&]<KernelSet kSet>() {
    using Kernels = MlaLayerKernels<kSet>;
    for_passes(problem.tokens, [&](int first, int tokens) {
      const Pass pass{first, {memory.get(latents), pitch}};
      team.for_tokens(memory, tokens,
                      [&](int token, const Worker& worker) { Kernels::gather_latent(problem, pass, token, worker); });
      team.for_blocks(memory, tokens, problem.k_up.heads, [&](TokenBlock block, int head, const Worker& worker) {
        Kernels::expand(problem, pass, block, head, worker);
      });
    });
  });
  return info;
}

// This runs once for each layer, when a model is loaded.
CallInfo run(const CpuCall& call, const PackProblem& problem) {
  using namespace cpu;
  const CallInfo info{kernel_name<"pack_projection">(kernel_set(call))};
  if (call.context.stage != Stage::kRun) return info;
  const int tiles = ceil_div(problem.out.rows, kTileRows);
  parallel_for(call, thread_count(call), int64_t{problem.out.heads} * tiles, [&](int64_t item, int /*worker*/) {
    const PackProblem own = problem;  // a copy that stores cannot alias, so that it stays in registers
    const int first = static_cast<int>(item % tiles) * kTileRows;
    for (int r = first; r < min_of(first + kTileRows, own.out.rows); ++r)
      pack_row(own, static_cast<int>(item / tiles), r);
  });
  return info;
}

}  // namespace attnkit
