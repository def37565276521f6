// Cuts an attention problem into tasks, and deals them out.
//
// A request's query rows are cut into blocks, and a block's keys into a power of two of segments whose results merge
// as a binary tree. Both cuts follow from the request's own shape, mask and lists, and they fix the arithmetic. The
// thread count and the rest of the batch decide only how many KV heads a task takes, whether it takes the whole tree or
// a subtree, and whether all the block's rows or a band of them.
#pragma once

#include <atomic>

#include "cpu/attention/plan.h"
#include "cpu/runtime/workspace.h"

namespace attnkit::cpu {

constexpr int kBlockRows = 64;
constexpr int kBandRows = 16;  // only a block that is over half full is cut into bands
constexpr int kTreeLevels = 11;
constexpr int kMaxSegments = 1 << (kTreeLevels - 1);

// A request with this many blocks of rows needs no cut of its keys to keep threads busy.
constexpr int kManyRowBlocks = 64;

// Rows are processed this many channels at a time.
constexpr int kRunWidth = 64;

// What some rows of one KV head take of a block's kBlockRows, on any kernel set.
ATTNKIT_INLINE constexpr int padded_rows(int rows) { return round_up(rows, rows <= 8 ? 4 : 16); }

// A partial result: two numbers for each of a block's rows, and the weighted values of those that are there.
ATTNKIT_INLINE constexpr int64_t partial_floats(int rows, int value_width) {
  return 2 * kBlockRows + rows * round_up(value_width, kRunWidth);
}

// In a block's cost, reading a key counts as multiplying it by this many rows.
constexpr int kRowsWorthOfReading = 8;

// A block takes KV heads until they have this many channels of keys and values together.
constexpr int kBlockChannels = 4096;

// Whether KV heads of one row each go unpadded. A block then holds enough of them to read whole slots: memory delivers
// a third less when every other 4 KiB is skipped.
bool heads_share_slices(const AttentionProblem& problem, int rows);

// Whether a block can hold several tokens.
bool tokens_may_share(const AttentionProblem& problem);

// The segments of a block that selects `keys` keys, in a request with `row_blocks` blocks for each KV head.
int segment_count(int64_t keys, int64_t row_blocks);

// The same query rows of some adjacent KV heads. A KV head's row r is head r % group of token r / group.
struct Block {
  int request = 0;
  TokenSpan tokens;
  Range kv_heads;
  int64_t first_row = 0;
  int rows = 0;
  int64_t row_blocks = 0;
  Range band;  // the rows to compute. They walk the whole block's keys, and so get the same bits
};

struct Task {
  Block block;
  Range padding;  // if not empty, the task only clears these tokens of the block's request

  // The block's tree is dealt out as this many subtrees, or as its segments if they are fewer. Then subtree i leaves
  // its result in Schedule::shared_partial(first_partial + i).
  int parts = 1;
  int part = 0;
  int first_partial = 0;

  Range convoy;  // if not empty, the task takes these tokens as a Convoy, and the block is the first one's
};

class Schedule {
 public:
  // How one request is cut.
  struct Share {
    int64_t first_task = 0;
    int request = 0;
    int heads_per_block = 1;
    int parts = 1;
    int bands = 1;
    int first_partial = 0;
    bool tokens_apart = false;
    int convoy_tokens = 0;
  };

  // The memory of a call, from shapes alone.
  struct Regions {
    Region<PlanEntry> entries;
    Region<Share> shares;
    Region<std::atomic<int>> arrivals;
    Region<float> shared_partials;
    Region<float> own_partials;
    Region<float> convoys;
    int shared_count = 0;
  };
  static Regions lay_out(const AttentionProblem& problem, int threads, WorkspaceLayout& layout);

  // `entries` may be null, for a call that brought no plan.
  Schedule(const AttentionProblem& problem, const Summaries& summaries, const PlanEntry* entries, int threads,
           const Regions& regions, const Workspace& workspace);

  int workers() const { return workers_; }
  const MaskSummary& summary(int stream) const { return summaries_.streams[stream]; }

  // False once all tasks are taken.
  bool take(Task& task);

  // Says that one of two sibling subtrees is done, of which the right one starts at this shared partial. True for the
  // second to arrive, which then sees both results.
  bool arrives_second(int partial);

  // Room for the result of a block over some of its keys.
  float* shared_partial(int index) const;
  float* own_partial(int worker, int level) const;
  float* convoy_memory(int worker) const;

 private:
  const AttentionProblem& problem_;
  const Summaries& summaries_;
  const Regions& regions_;
  const Workspace& workspace_;
  int threads_;
  int64_t tasks_ = 0;
  int workers_ = 1;
  alignas(kCacheLine) std::atomic<int64_t> next_ = 0;
};

}  // namespace attnkit::cpu
