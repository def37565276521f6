#include "cpu/attention/schedule.h"

#include <algorithm>
#include <cmath>

#include "cpu/attention/convoy.h"
#include "cpu/attention/listed_keys.h"

namespace attnkit::cpu {
namespace {

constexpr int kSharedPartialsPerThread = 8;
constexpr int kPaddingTokensPerTask = 64;
constexpr int kRowsWorthOfBand = 4;  // converting keys that a neighbour has fetched

// In multiply-adds: about what it costs to wake a thread.
constexpr double kLeastTask = 1 << 19;

// A request's rows, for one KV head. Tokens that cannot share keys get blocks of their own.
class RowCut {
 public:
  RowCut(const AttentionProblem& problem, int64_t tokens, bool apart = false) : rows_(problem.group()), groups_(1) {
    (tokens_may_share(problem) && !apart ? rows_ : groups_) *= tokens;
  }

  int64_t blocks() const { return groups_ * ceil_div(rows_, kBlockRows); }
  int widest() const { return static_cast<int>(min_of<int64_t>(rows_, kBlockRows)); }

  void locate(int64_t index, int band, int bands, Block& block) const {
    const int64_t per_group = ceil_div(rows_, kBlockRows);
    const int64_t first = index % per_group * kBlockRows;
    block.first_row = index / per_group * rows_ + first;
    block.rows = static_cast<int>(min_of<int64_t>(rows_ - first, kBlockRows));
    block.row_blocks = blocks();
    const int band_rows = block.rows > kBlockRows / 2 ? kBlockRows / bands : kBlockRows;
    block.band = intersect({band * band_rows, (band + 1) * band_rows}, {0, block.rows});
  }

 private:
  int64_t rows_;
  int64_t groups_;
};

// A slot's KV heads usually lie side by side, so a block with few rows takes several and reads memory in long spans.
int most_heads_per_block(const AttentionProblem& problem, int rows) {
  // A tile must fit well within the second-level cache.
  const int most_channels = kBlockChannels / (problem.streams[0].keys.main.codes.dtype == DType::kFloat32 ? 2 : 1);
  for (int i = 0; i < problem.stream_count; ++i) {
    const Stream& stream = problem.streams[i];
    if (stream.selects_by_head() || (stream.indices && stream.mask.planes > 1)) return 1;
  }
  const int room = min_of(kBlockRows / padded_rows(max_of(rows, 1)),
                          max_of(most_channels / (problem.key_width + problem.value_width), 1));
  const int sharing = heads_share_slices(problem, rows) ? padded_rows(1) : 1;
  return ceil_div(problem.kv_heads, ceil_div(problem.kv_heads, room * sharing));
}

// The tasks that a KV head's rows make, before any cut of their keys.
int64_t row_tasks(const RowCut& cut, const Schedule::Share& share) {
  return ceil_div<int64_t>(cut.blocks(), max_of(share.convoy_tokens, 1));
}

int64_t computing_tasks(const AttentionProblem& problem, const RowCut& cut, const Schedule::Share& share) {
  return row_tasks(cut, share) * ceil_div(problem.kv_heads, share.heads_per_block) * share.bands * share.parts;
}

// The multiply-adds of one KV head of one block, with an allowance for reading keys and for starting.
double head_cost(const AttentionProblem& problem, const RowCut& cut, int keys) {
  return (cut.widest() + double{kRowsWorthOfReading}) * (keys + 32.0) * (problem.key_width + problem.value_width);
}

// How large a request's tasks may be.
struct Grain {
  double most;
  double most_if_ragged;  // if the last round of tasks would leave many threads idle
  double share;           // of all the work, for each thread

  // The rounds that it would take to do the call's work in tasks of this cost.
  double rounds(double cost) const { return std::ceil(share / cost - 0.01); }
  bool allows(double cost) const {
    return cost <= most && (cost <= most_if_ragged || rounds(cost) * cost <= 1.1 * share);
  }
};

// Cuts a request finer, in the cheapest ways first: fewer heads read memory in shorter spans, and each band converts
// the keys again. Every task of a cut tree needs one of the shared partials.
void refine(const AttentionProblem& problem, const RowCut& cut, int keys, const Grain& grain, int64_t partials,
            Schedule::Share& share) {
  const auto tasks = [&] { return computing_tasks(problem, cut, share); };
  const auto cost = [&] { return head_cost(problem, cut, keys) * share.heads_per_block / share.parts; };
  const auto too_large = [&] { return !grain.allows(cost()); };
  const auto may_double = [&] { return share.parts == 1 || 2 * tasks() <= partials; };
  while (too_large() && share.parts < segment_count(keys, cut.blocks()) && 2 * tasks() <= partials) share.parts *= 2;
  while (too_large() && share.heads_per_block > 1 && may_double())
    share.heads_per_block = ceil_div(share.heads_per_block, 2);
  // Bands add work, so they must save more time than that.
  const auto longest = [&](int bands) {
    return grain.rounds(cost() / bands) * (double{kBlockRows} / bands + kRowsWorthOfBand);
  };
  int best = 1;
  for (int bands = 2; bands <= kBlockRows / kBandRows && cut.widest() > kBlockRows / 2 && too_large(); bands *= 2) {
    if ((share.parts == 1 || bands * tasks() <= partials) && longest(bands) < longest(best)) best = bands;
  }
  share.bands = best;
}

}  // namespace

bool heads_share_slices(const AttentionProblem& problem, int rows) {
  const Stream& stream = problem.streams[0];
  // Every kernel set reads such rows in place, and in one sweep over the heads.
  const auto suits = [&](const RowPart& part) {
    const int64_t head_stride = part.codes.stride[2];
    const bool side_by_side = head_stride > 0 && head_stride <= part.bytes(problem.key_width + problem.value_width);
    return side_by_side && part.element_size == 2 && part.scaling == Scaling::kNone && part.contiguous() &&
           part.width % 16 == 0;
  };
  return rows == 1 && problem.stream_count == 1 && stream.keys.rope.width == 0 && stream.values.width != 0 &&
         suits(stream.keys.main) && suits(stream.values);
}

bool tokens_may_share(const AttentionProblem& problem) {
  return problem.tokens_share_keys() || ListedKeys::can_join(problem, kBlockRows);
}

int segment_count(int64_t keys, int64_t row_blocks) {
  constexpr int64_t kLongest = 4096;  // sums that run for longer lose accuracy
  constexpr int64_t kShortest = 256;  // below this, merging costs too much
  int segments = 1;
  for (; segments < kMaxSegments; segments *= 2) {
    // The last two doublings serve only the largest machines, so they must cost the others next to nothing.
    const int64_t shortest = row_blocks * segments < kMaxSegments / 4 ? kShortest : 4 * kShortest;
    const bool feeds_threads = row_blocks < kManyRowBlocks && row_blocks * segments < kMaxSegments;
    if (keys / segments <= kLongest && !(feeds_threads && keys / segments >= 2 * shortest)) break;
  }
  return segments;
}

Schedule::Regions Schedule::lay_out(const AttentionProblem& problem, int threads, WorkspaceLayout& layout) {
  const int head_rows = padded_rows(RowCut(problem, problem.queries.extent).widest());
  const size_t partial = partial_floats(min_of(head_rows * problem.kv_heads, kBlockRows), problem.value_width);
  const int shared = threads > 1 ? threads * kSharedPartialsPerThread : 0;
  return {.entries = layout.add<PlanEntry>(problem.queries.requests),
          .shares = layout.add<Share>(problem.queries.requests),
          .arrivals = layout.add<std::atomic<int>>(shared),
          .shared_partials = layout.add<float>(partial, shared),
          .own_partials = layout.add<float>(partial, static_cast<size_t>(threads) * kTreeLevels),
          .convoys = layout.add<float>(Convoy::floats(problem), threads),
          .shared_count = shared};
}

Schedule::Schedule(const AttentionProblem& problem, const Summaries& summaries, const PlanEntry* entries, int threads,
                   const Regions& regions, const Workspace& workspace)
    : problem_(problem), summaries_(summaries), regions_(regions), workspace_(workspace), threads_(threads) {
  if (!entries || problem.has_holes() || ListedKeys::can_join(problem, kBlockRows)) {
    order_requests(problem, &summaries, workspace.get(regions.entries));
    entries = workspace.get(regions.entries);
  }
  const auto request_cost = [&](const RowCut& cut, int keys) {
    return head_cost(problem, cut, keys) * static_cast<double>(cut.blocks()) * problem.kv_heads;
  };
  double total = 0;
  for (int i = 0; i < problem.queries.requests; ++i) {
    total += request_cost(RowCut(problem, problem.queries.span(entries[i].request).used, entries[i].tokens_apart),
                          entries[i].keys);
  }

  double remaining = total;
  int partials = 0;
  for (int i = 0; i < problem.queries.requests; ++i) {
    const int request = entries[i].request, keys = entries[i].keys;
    const TokenSpan tokens = problem.queries.span(request);
    const bool apart = entries[i].tokens_apart != 0;
    const RowCut cut(problem, tokens.used, apart);
    Share share{.first_task = tasks_,
                .request = request,
                .heads_per_block = entries[i].heads_apart ? 1 : most_heads_per_block(problem, cut.widest()),
                .first_partial = partials,
                .tokens_apart = apart};

    // Tasks shrink as the work runs out, so that the threads finish together.
    const double grain = max_of(max_of(remaining / 2, total / 16) / threads, kLeastTask);
    if (const int least = apart ? Convoy::least_tokens(problem, request) : 0; least > 0) {
      // Small convoys waste products, but less than idle threads would.
      const double for_each_thread = 1.0 * tokens.used * problem.kv_heads / threads * total / request_cost(cut, keys);
      const double fitting =
          std::clamp<double>(grain / 2 / head_cost(problem, cut, keys),
                             std::clamp<double>(for_each_thread + 1, 1, least), Convoy::most_tokens(problem));
      share.convoy_tokens = ceil_div(tokens.used, ceil_div(tokens.used, static_cast<int>(fitting)));
      share.heads_per_block = 1;
    }
    if (threads > 1 && share.convoy_tokens == 0) {
      const double later = remaining - request_cost(cut, keys);
      const Grain sizes{grain, max_of((later / 2 + total / 8) / threads, kLeastTask), total / threads};
      refine(problem, cut, keys, sizes, regions.shared_count - partials, share);
    }
    const int64_t computing = computing_tasks(problem, cut, share);
    if (share.parts > 1) partials += static_cast<int>(computing);
    tasks_ += computing + ceil_div(tokens.owned - tokens.used, kPaddingTokensPerTask);
    remaining -= request_cost(cut, keys);
    workspace.get(regions.shares)[i] = share;
  }
  std::uninitialized_value_construct_n(workspace.get(regions.arrivals), partials);
  const double clearing = static_cast<double>(problem.queries.total()) * problem.heads * problem.value_width;
  workers_ =
      static_cast<int>(std::min({1 + (total + clearing) / kLeastTask, 1.0 * threads, static_cast<double>(tasks_)}));
}

bool Schedule::take(Task& task) {
  int64_t index = next_.fetch_add(1, std::memory_order_relaxed);
  if (index >= tasks_) return false;
  const Share* shares = workspace_.get(regions_.shares);
  const Share& share =
      std::ranges::upper_bound(shares, shares + problem_.queries.requests, index, {}, &Share::first_task)[-1];
  index -= share.first_task;

  const TokenSpan tokens = problem_.queries.span(share.request);
  const RowCut cut(problem_, tokens.used, share.tokens_apart);
  task = {.block = {.request = share.request, .tokens = tokens}};
  const int64_t by_rows = row_tasks(cut, share);
  const int64_t computing = computing_tasks(problem_, cut, share);
  if (index >= computing) {
    const int first = tokens.used + static_cast<int>(index - computing) * kPaddingTokensPerTask;
    task.padding = {first, min_of(first + kPaddingTokensPerTask, tokens.owned)};
    return true;
  }
  task.parts = share.parts;
  task.part = static_cast<int>(index % share.parts);
  if (share.parts > 1) task.first_partial = share.first_partial + static_cast<int>(index) - task.part;
  index /= share.parts;
  const auto band = static_cast<int>(index % share.bands);
  index /= share.bands;
  // Under a causal mask the last rows take longest, so they go first. Neighbouring tasks read the same KV heads, unless
  // the last head's longest would then end long after the others.
  const int by_heads = ceil_div(problem_.kv_heads, share.heads_per_block);
  const bool head_by_head = by_rows >= int64_t{4} * threads_;
  const int first_head = static_cast<int>(head_by_head ? index / by_rows : index % by_heads) * share.heads_per_block;
  task.block.kv_heads = {first_head, min_of(first_head + share.heads_per_block, problem_.kv_heads)};
  index = by_rows - 1 - (head_by_head ? index % by_rows : index / by_heads);
  if (share.convoy_tokens > 0) {
    index *= share.convoy_tokens;
    task.convoy = intersect({static_cast<int>(index), static_cast<int>(index) + share.convoy_tokens}, {0, tokens.used});
  }
  cut.locate(index, band, share.bands, task.block);
  return true;
}

bool Schedule::arrives_second(int partial) {
  return workspace_.get(regions_.arrivals)[partial].fetch_add(1, std::memory_order_acq_rel) == 1;
}

float* Schedule::shared_partial(int index) const { return workspace_.get(regions_.shared_partials, index); }

float* Schedule::convoy_memory(int worker) const { return workspace_.get(regions_.convoys, worker); }

float* Schedule::own_partial(int worker, int level) const {
  return workspace_.get(regions_.own_partials, worker * kTreeLevels + level);
}

}  // namespace attnkit::cpu
