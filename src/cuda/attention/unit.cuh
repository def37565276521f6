// From a unit's number to its query rows and its keys. One warp does this and leaves the answer in shared memory.
#pragma once

#include "cuda/attention/launch.h"
#include "cuda/ptx.cuh"

namespace attnkit::cuda {

constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return ptx::thread_index() % 32; }

// The last request whose running sum is at most `index`. A warp looks at 32 entries at a time.
__device__ __forceinline__ int find_request(const PlanEntry* plan, int requests, int32_t PlanEntry::*sum, int index) {
  int first = 0;
  for (int count = requests; count > 1;) {
    const int step = ceil_div(count, 32);
    const int probe = lane_index() * step;
    const int skipped =
        (31 - __clz(__ballot_sync(kWholeWarp, probe == 0 || (probe < count && plan[first + probe].*sum <= index)))) *
        step;
    first += skipped;
    count = min_of(step, count - skipped);
  }
  return first;
}

// A block of query rows for one KV head.
struct Item {
  int request = 0;
  int kv_head = 0;
  TokenSpan queries;
  int first_query = 0;  // among the request's
  int first_head = 0;   // in its group
  int rows = 0;         // 0: there is nothing to do
  int splits = 1;
  int first_partial = 0;

  // A row past the last repeats it, so that kernels need no case for a block that is not full.
  __device__ __forceinline__ QueryRow row(const AttentionProblem& p, int r) const {
    const int index = first_head + min_of(r, rows - 1);
    return {request, queries.first + first_query + index / p.group(), kv_head * p.group() + index % p.group()};
  }
};

// A request's share of the schedule.
struct RequestWork {
  int request;
  TokenSpan queries;
  int blocks;
  PlanEntry entry;

  __device__ __forceinline__ int items(const AttentionProblem& p) const { return blocks * p.kv_heads; }

  // Items go from the last block to the first, which under a causal mask is longest first, and through the KV heads
  // eight at a time, so that the keys in use at one moment fit the L2 cache.
  __device__ __forceinline__ Item item(const Launch& launch, int index) const {
    const AttentionProblem& p = launch.problem;
    const int block_rows = launch.schedule.block_rows;
    if (index < 0 || index >= items(p) || entry.splits < 1) return {};
    const int64_t first_partial = entry.first_partial + int64_t{index} * entry.splits;
    if (entry.splits > 1 && (first_partial < 0 || first_partial + entry.splits > launch.schedule.max_partials))
      return {};

    const int section = p.kv_heads % 8 == 0 ? 8 : p.kv_heads;
    const int block = blocks - 1 - index / section % blocks;
    Item found{request, index / (section * blocks) * section + index % section, queries};
    int64_t rows_left = 0;
    if (p.tokens_share_keys()) {
      const int64_t first_row = int64_t{block} * block_rows;
      found.first_query = static_cast<int>(first_row / p.group());
      found.first_head = static_cast<int>(first_row - int64_t{found.first_query} * p.group());
      rows_left = int64_t{queries.used} * p.group() - first_row;
    } else {
      const int blocks_per_token = ceil_div(p.group(), block_rows);
      found.first_query = block / blocks_per_token;
      found.first_head = block % blocks_per_token * block_rows;
      rows_left = found.first_query < queries.used ? p.group() - found.first_head : 0;
    }
    found.rows = static_cast<int>(clamp_to<int64_t>(rows_left, 0, block_rows));
    found.splits = entry.splits;
    found.first_partial = static_cast<int>(first_partial);
    return found;
  }
};

// The request that holds unit, or split item, number `index`.
__device__ __forceinline__ RequestWork find_work(const Launch& launch, int32_t PlanEntry::*sum, int index) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  if (schedule.plan) {
    const int request = find_request(schedule.plan, p.queries.requests, sum, index);
    const TokenSpan queries = p.queries.span(request);
    return {request, queries, static_cast<int>(schedule.blocks_for(p, queries.used)), schedule.plan[request]};
  }
  const int items = schedule.blocks * p.kv_heads;
  const int units = items * schedule.splits;
  const int request = index / (sum == &PlanEntry::first_unit ? units : items);
  return {request,
          p.queries.span(request),
          schedule.blocks,
          {request * units, request * items, request * units, schedule.splits}};
}

__device__ __forceinline__ int count_units(const Launch& launch) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  if (!schedule.plan) return p.queries.requests * schedule.blocks * p.kv_heads * schedule.splits;
  // A foreign plan must not keep the card busy for ever.
  const int64_t most = (schedule.blocks_for(p, static_cast<int>(p.queries.total())) + p.queries.requests) * p.kv_heads;
  return static_cast<int>(
      clamp_to<int64_t>(schedule.plan[p.queries.requests].first_unit, 0, most + schedule.max_partials));
}

// A block's unit in each round. Rounds go back and forth, so that units of falling length add up evenly.
__device__ __forceinline__ int unit_in_round(int round) {
  return static_cast<int>(round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x));
}

struct TilePlace {
  int stream;
  int first_entry;
};

template <int kRows, int kKeys>
struct Unit {
  struct StreamShare {
    KeySpan span;
    Range visible;  // positions, for a block of one token
    Range entries;  // that any row selects
    Range common;   // that all do
  };
  struct Row {
    int token, head, position;
    Range entries[2];
  };

  int request, kv_head;
  int rows;
  int partial;  // or -1 if the unit is a whole item
  int first_tile, tiles;
  int first_stream_tiles;
  StreamShare streams[2];
  Row row[kRows];

  __device__ __forceinline__ QueryRow query_row(int r) const { return {request, row[r].token, row[r].head}; }

  __device__ __forceinline__ TilePlace place(int tile) const {
    const int index = first_tile + tile;
    if (index < first_stream_tiles) return {0, streams[0].entries.begin + index * kKeys};
    return {1, streams[1].entries.begin + (index - first_stream_tiles) * kKeys};
  }

  // The cache slot behind one key of one of the unit's tiles, if there is one.
  __device__ __forceinline__ Slot slot(const AttentionProblem& p, int tile, int key) const {
    if (tile >= tiles) return {};
    const auto [stream, first_entry] = place(tile);
    const StreamShare& share = streams[stream];
    if (first_entry + key >= share.entries.end) return {};
    return p.streams[stream].resolve(share.span, share.visible, row[0].token, first_entry + key);
  }

  // For one whole warp.
  __device__ __forceinline__ void find(const Launch& launch, int index) {
    const AttentionProblem& p = launch.problem;
    const RequestWork work = find_work(launch, &PlanEntry::first_unit, index);
    const int items = max_of(work.items(p), 1);
    const auto local = static_cast<int>(static_cast<unsigned>(index) - work.entry.first_unit);
    const int split = local / items;
    const Item item = work.item(launch, local >= 0 && split < work.entry.splits ? local % items : -1);
    const bool writes = lane_index() == 0;
    if (writes) {
      request = item.request;
      kv_head = item.kv_head;
      rows = item.rows;
      partial = item.splits > 1 ? item.first_partial + split : -1;
      tiles = 0;
    }
    if (item.rows == 0) return;

    int all_tiles = 0;
#pragma unroll 1
    for (int s = 0; s < p.stream_count; ++s) {
      const Stream& stream = p.streams[s];
      const KeySpan span = stream.span(item.request, item.kv_head);
      Range any{kMaxLength, 0};
      Range all{0, kMaxLength};
      Range visible;
#pragma unroll 1
      for (int r = lane_index(); r < kRows; r += 32) {
        const QueryRow query = item.row(p, r);
        const Selection selection = stream.select(span, item.queries, query.token - item.queries.first);
        const Range entries = selection.entries;
        if (s == 0) row[r] = {query.token, query.head, selection.position};
        row[r].entries[s] = entries;
        if (entries.size() > 0) any = {min_of(any.begin, entries.begin), max_of(any.end, entries.end)};
        all = {max_of(all.begin, entries.begin), min_of(all.end, entries.end)};
        visible = selection.visible;
      }
      any = {__reduce_min_sync(kWholeWarp, any.begin), __reduce_max_sync(kWholeWarp, any.end)};
      all = {__reduce_max_sync(kWholeWarp, all.begin), __reduce_min_sync(kWholeWarp, all.end)};
      all_tiles += ceil_div(max_of(any.size(), 0), kKeys);
      if (writes) streams[s] = {span, visible, any, all};
      if (writes && s == 0) first_stream_tiles = all_tiles;
    }
    if (writes) {
      const int each = all_tiles / item.splits;
      const int longer = all_tiles % item.splits;
      first_tile = split * each + min_of(split, longer);
      tiles = each + (split < longer ? 1 : 0);
    }
  }
};

}  // namespace attnkit::cuda
