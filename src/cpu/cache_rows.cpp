#include "cpu/cache_rows.h"

#include "core/cache_problem.h"

namespace attnkit {
namespace cpu {

void store_part(const RowPart& part, Slot slot, int head, const float* row) {
  if (!part.writer_picks_scales()) {
    for (int c = 0; c < part.width; ++c) part.store(slot, head, c, row[c], part.scale(slot, head, c));
    return;
  }
  for (int begin = 0; begin < part.width; begin += 1 << part.group_shift) {
    const int end = min_of(begin + (1 << part.group_shift), part.width);
    float largest = 0;
    for (int c = begin; c < end; ++c) largest = max_of(largest, fabsf(row[c]));
    const float scale = part.pick_scale(largest);
    part.store_scale(slot, head, begin, scale);
    for (int c = begin; c < end; ++c) part.store(slot, head, c, row[c], scale);
  }
}

void store_row(const CacheRows& cache, Slot slot, int head, const float* row) {
  store_part(cache.main, slot, head, row);
  store_part(cache.rope, slot, head, row + cache.main.width);
}

namespace {

void write_part(const RowPart& part, Slot slot, int head, const PlainRows& rows, int token, int first) {
  float row[kMaxRowWidth];
  for (int c = 0; c < part.width; ++c) row[c] = rows.load(token, head, first + c);
  store_part(part, slot, head, row);
  for (int c = 0; c < part.width; ++c) {
    if (rows.dtype(first + c) != part.codes.dtype) continue;
    memcpy(part.row(slot, head) + part.channel_offset(c), rows.at(token, head, first + c), part.element_size);
  }
}

}  // namespace
}  // namespace cpu

CallInfo run(const CpuCall& call, const CacheWriteProblem& problem) {
  for (int token = 0; call.context.stage == Stage::kRun && token < problem.tokens; ++token) {
    for (int head = 0; head < problem.heads; ++head) {
      const Slot slot = problem.targets[0].cache.slot(problem.slots.integer(token, head));
      for (int i = 0; slot && i < problem.target_count; ++i) {
        const auto& [rows, cache] = problem.targets[i];
        cpu::write_part(cache.main, slot, head, rows, token, 0);
        cpu::write_part(cache.rope, slot, head, rows, token, cache.main.width);
      }
    }
  }
  return {"portable/write_cache"};
}

CallInfo run(const CpuCall& call, const CacheReadProblem& problem) {
  for (int token = 0; call.context.stage == Stage::kRun && token < problem.tokens; ++token) {
    for (int head = 0; head < problem.heads; ++head) {
      const Slot slot = problem.cache.slot(problem.slots.integer(token, head));
      for (int c = 0; c < problem.cache.width(); ++c) {
        store_float(problem.out.at(token, head, c), problem.out.dtype, slot ? problem.cache.load(slot, head, c) : 0.F);
      }
    }
  }
  return {"portable/read_cache"};
}

}  // namespace attnkit
