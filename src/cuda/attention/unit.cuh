// From a unit's number to its query rows and its keys. One warp does this and leaves the answer in shared memory.
#pragma once

#include "cuda/attention/launch.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return ptx::thread_index() % 32; }

// For numbers that are not negative, which spares the handling of signs.
__device__ __forceinline__ int quotient(int x, int divisor) {
  return static_cast<int>(static_cast<unsigned>(x) / static_cast<unsigned>(divisor));
}

// Each lookup would wait for device memory in turn, so the blocks first call them all to the L2 cache at once.
__device__ __forceinline__ void prefetch_lookups(const Launch& launch) {
  const Bytes& array = launch.lookups[blockIdx.x % Launch::kMostLookups];
  const int64_t at = (int64_t{blockIdx.x / Launch::kMostLookups} * blockDim.x + threadIdx.x) * 64;
  if (at < array.size) ptx::prefetch_l2(array.start + at);
}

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
  __device__ __forceinline__ QueryRow row(const Schedule& schedule, int r) const {
    const int index = first_head + min_of(r, rows - 1);
    const int token = index / schedule.by_group;
    return {request, queries.first + first_query + token, (kv_head - token) * schedule.group + index};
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
    const Schedule& schedule = launch.schedule;
    if (index < 0 || index >= items(launch.problem) || entry.splits < 1) return {};
    const int64_t first_partial = entry.first_partial + int64_t{index} * entry.splits;
    if (entry.splits > 1 && (first_partial < 0 || first_partial + entry.splits > schedule.max_partials)) return {};

    const int round = index / schedule.by_section;
    const int section = round < blocks ? 0 : quotient(round, blocks);
    const int block = (section + 1) * blocks - 1 - round;
    Item found{request, (section - round) * schedule.section + index, queries};
    int rows_left = 0;
    if (schedule.token_blocks == 0) {
      const int first_row = block * schedule.block_rows;
      found.first_query = first_row / schedule.by_group;
      found.first_head = first_row - found.first_query * schedule.group;
      rows_left = queries.used * schedule.group - first_row;
    } else {
      found.first_query = block / schedule.by_token_blocks;
      found.first_head = (block - found.first_query * schedule.token_blocks) * schedule.block_rows;
      rows_left = found.first_query < queries.used ? schedule.group - found.first_head : 0;
    }
    found.rows = clamp_to(rows_left, 0, schedule.block_rows);
    found.splits = entry.splits;
    found.first_partial = static_cast<int>(first_partial);
    return found;
  }
};

// The request that holds unit, or split item, number `index`.
__device__ __forceinline__ RequestWork find_work(const Launch& launch, int32_t PlanEntry::*sum, int index) {
  const AttentionProblem& p = launch.problem;
  const Schedule& schedule = launch.schedule;
  RequestWork work;
  if (schedule.plan) {
    work.request = find_request(schedule.plan, p.queries.requests, sum, index);
    work.entry = schedule.plan[work.request];
  } else {
    work.request = index / (sum == &PlanEntry::first_unit ? schedule.by_request_units : schedule.by_request_items);
    const int first_item = work.request * schedule.blocks * p.kv_heads;
    work.entry = {first_item * schedule.splits, first_item, first_item * schedule.splits, schedule.splits};
  }
  work.queries = p.queries.span(work.request);
  work.blocks = schedule.plan ? schedule.blocks_for(work.queries.used) : schedule.blocks;
  return work;
}

// A foreign plan must not keep the card busy for ever.
__device__ __forceinline__ int count_units(const Launch& launch) {
  const Schedule& schedule = launch.schedule;
  if (!schedule.plan) return schedule.units;
  return min_of(schedule.plan[launch.problem.queries.requests].first_unit, schedule.units);
}

// A block's unit in each round. Rounds go back and forth, so that units of falling length add up evenly.
__device__ __forceinline__ int unit_in_round(int round) {
  return static_cast<int>(round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x));
}

// Which of 32 consecutive keys have a slot, and which of those every row of the unit selects.
struct alignas(8) KeyBits {
  uint32_t present;
  uint32_t common;
};

// The key that an entry of a list stands for, from the index of its block.
__device__ __forceinline__ int64_t listed_key(const Launch& launch, int stream, int entry, int64_t block) {
  const Stream& listing = launch.problem.streams[stream];
  return listing.block_start(block) + (entry - entry / launch.by_block_size[stream] * listing.block_size);
}

struct TilePlace {
  int stream;
  int first_entry;
};

template <int kRows, int kKeys>
struct Unit {
  struct StreamShare {
    const char* indices;  // the token's list
    const char* table;    // the request's and head's row
    int base;             // as in KeySpan
    Range visible;        // positions, for a block of one token
    Range entries;        // that any row selects
    Range common;         // that all do
  };
  struct Row {
    int token, head, position;
    Range entries[2];
  };

  int request, kv_head;
  int rows;
  int partial;  // or -1 if the unit is a whole item
  int tiles;
  int second_stream_tile;  // the unit's first tile of the second stream; may lie outside the unit
  int first_entries[2];    // where the unit's tile 0 would begin in each stream
  StreamShare streams[2];
  Row row[kRows];

  __device__ __forceinline__ QueryRow query_row(int r) const { return {request, row[r].token, row[r].head}; }

  __device__ __forceinline__ int stream_of(int tile) const { return tile >= second_stream_tile ? 1 : 0; }

  __device__ __forceinline__ TilePlace place(int tile) const {
    const int stream = stream_of(tile);
    return {stream, first_entries[stream] + tile * kKeys};
  }

  // The position of an entry of the first stream that has a slot.
  __device__ __forceinline__ int key_of(const Launch& launch, int entry) const {
    const View& indices = launch.problem.streams[0].indices;
    if (!indices) return entry;
    // Its low word is the whole of an index that names a key.
    const char* block = streams[0].indices + entry / launch.by_block_size[0] * indices.stride[2];
    return static_cast<int>(listed_key(launch, 0, entry, *reinterpret_cast<const int32_t*>(block)));
  }

  // A key that none sees must not be loaded, since a weight of 0 would not cancel a NaN in it.
  __device__ __forceinline__ bool any_row_sees(const AttentionProblem& p, int stream, int entry, int64_t key) const {
    const Mask& mask = p.streams[stream].mask;
    if (mask && !Range{0, mask.width}.contains(key)) return false;
#pragma unroll 1
    for (int r = 0; r < rows; ++r) {
      if (!row[r].entries[stream].contains(entry)) continue;
      const char* terms = mask.row(request, row[r].token, row[r].position, row[r].head);
      if (!mask || mask.term(terms, static_cast<int>(key)) != -kInfinity) return true;
    }
    return false;
  }

  // For one whole warp.
  __device__ __forceinline__ void find(const Launch& launch, int index) {
    const AttentionProblem& p = launch.problem;
    const RequestWork work = find_work(launch, &PlanEntry::first_unit, index);
    const int items = max_of(work.items(p), 1);
    const auto local = static_cast<int>(static_cast<unsigned>(index) - work.entry.first_unit);
    const int split = quotient(local, items);
    const Item item = work.item(launch, local >= 0 && split < work.entry.splits ? local - split * items : -1);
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
    int first_stream_tiles = 0;
#pragma unroll 1
    for (int s = 0; s < p.stream_count; ++s) {
      const Stream& stream = p.streams[s];
      const KeySpan span = stream.span(item.request, item.kv_head);
      Range any{kMaxLength, 0};
      Range all{0, kMaxLength};
      Range visible;
#pragma unroll 1
      for (int r = lane_index(); r < kRows; r += 32) {
        const QueryRow query = item.row(launch.schedule, r);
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
      all_tiles += quotient(max_of(any.size(), 0) + kKeys - 1, kKeys);
      if (s == 0) first_stream_tiles = all_tiles;
      if (writes) {
        const char* list = stream.indices.at(item.request, item.queries.first + item.first_query, 0, item.kv_head);
        streams[s] = {list, stream.table.at(item.request, item.kv_head), span.base, visible, any, all};
      }
    }
    if (writes) {
      const int each = quotient(all_tiles, item.splits);
      const int longer = all_tiles - each * item.splits;
      const int first_tile = split * each + min_of(split, longer);
      tiles = each + (split < longer ? 1 : 0);
      second_stream_tile = p.stream_count > 1 ? first_stream_tiles - first_tile : kMaxLength;
      first_entries[0] = streams[0].entries.begin + min_of(first_tile, first_stream_tiles) * kKeys;
      if (p.stream_count > 1) first_entries[1] = streams[1].entries.begin - second_stream_tile * kKeys;
    }
  }
};

}  // namespace attnkit::cuda
