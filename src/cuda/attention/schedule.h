// How attention is cut into units of work.
//
// The query rows of a request that share a KV head are cut into blocks. One block for one KV head is an *item*. When
// items are too few or too uneven to fill the card, a request's keys are cut too: each *unit* is one split of one item,
// and leaves a *partial* result for the merge. Units that read the same keys have neighbouring numbers, so that they
// run at the same time and share the L2 cache.
#pragma once

#include <bit>

#include "core/attention_problem.h"

namespace attnkit::cuda {

// A plan has one of these per request and then one of totals. The first three fields are running sums.
struct PlanEntry {
  int32_t first_unit;
  int32_t first_split_item;
  int32_t first_partial;
  int32_t splits;
};

// Divides numbers below 2^31 in three instructions, where the operator takes twenty and a hundred cycles.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor)
      : shift_(std::bit_width(static_cast<unsigned>(divisor - 1))),
        multiplier_(static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

  ATTNKIT_INLINE friend int operator/(int x, Divisor divisor) {
    const auto n = static_cast<uint32_t>(x);
    return static_cast<int>((static_cast<uint32_t>(uint64_t{n} * divisor.multiplier_ >> 32) + n) >> divisor.shift_);
  }

 private:
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 0;
};

struct Schedule {
  const PlanEntry* plan = nullptr;  // if null, every request has `blocks` blocks and `splits` splits
  int blocks = 0;
  int splits = 1;
  int block_rows = 0;
  int workers = 0;       // units that the card runs at once
  int max_partials = 0;  // that the workspace holds
  int units = 0;         // with a plan, the most that it may have

  int group = 0;
  int token_blocks = 0;  // 0 if tokens share keys, and so blocks
  int section = 0;       // KV heads whose items alternate
  Divisor by_block_rows, by_group, by_token_blocks, by_section, by_request_items, by_request_units;

  ATTNKIT_INLINE int blocks_for(int tokens) const {
    return token_blocks > 0 ? tokens * token_blocks : (tokens * group + block_rows - 1) / by_block_rows;
  }
};

// The choice of splits. Costs are in steps: the time that one unit takes for kStepKeys keys.
constexpr int kStepKeys = 64;
constexpr int kMaxSplitWaves = 3;
constexpr int kChunkCandidates = 32;

struct RequestLoad {
  int items = 0;
  int longest = 0;  // steps of its longest item
  float mean = 0;   // and of its average one

  ATTNKIT_INLINE int splits(int chunk) const { return max_of(ceil_div(longest, chunk), 1); }
};

// The most steps that a unit may take: no limit, or a little more than would fill a whole number of waves.
ATTNKIT_INLINE int candidate_chunk(int candidate, float total_steps, int workers) {
  if (candidate == 0) return kMaxLength;
  const auto waves = static_cast<float>(1 + (candidate - 1) % kMaxSplitWaves);
  const int slack = (candidate - 1) / kMaxSplitWaves;
  const float chunk =
      total_steps / (waves * static_cast<float>(workers)) * (1 + static_cast<float>(slack * slack) / 80);
  return static_cast<int>(clamp_to(ceilf(chunk), 1.F, static_cast<float>(1 << 24)));
}

// What a batch comes to under one chunk size.
struct Estimate {
  float units = 0;
  float partials = 0;
  float work = 0;
  float largest = 0;

  ATTNKIT_INLINE void add(const RequestLoad& load, int chunk) {
    constexpr float kUnitOverhead = 2;   // finding the unit, its first tile's latency, and its output
    constexpr float kSplitOverhead = 1;  // writing and merging a partial result
    if (load.items == 0) return;
    const int splits = load.splits(chunk);
    const float overhead = kUnitOverhead + (splits > 1 ? kSplitOverhead : 0);
    const float count = static_cast<float>(load.items) * static_cast<float>(splits);
    add({count, splits > 1 ? count : 0, static_cast<float>(load.items) * load.mean + count * overhead,
         static_cast<float>(ceil_div(load.longest, splits)) + overhead});
  }

  ATTNKIT_INLINE void add(const Estimate& other) {
    units += other.units;
    partials += other.partials;
    work += other.work;
    largest = max_of(largest, other.largest);
  }

  // Whole waves of average units, of which one is the largest.
  ATTNKIT_INLINE float steps(const Schedule& schedule) const {
    if (partials > static_cast<float>(schedule.max_partials)) return kInfinity;
    return units == 0 ? 0 : (ceilf(units / static_cast<float>(schedule.workers)) - 1) * work / units + largest;
  }
};

}  // namespace attnkit::cuda
