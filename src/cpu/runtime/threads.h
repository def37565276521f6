// Runs work on the caller's Executor, or on OpenMP. Nothing here allocates, and tasks must not throw.
#pragma once

#include <atomic>

#include "core/backend.h"
#include "core/float_mode.h"
#include "core/numeric.h"

namespace attnkit::cpu {

// The most workers that this call may use. Size scratch memory by it.
int thread_count(const CpuCall& call);

// Calls task(state, 0) ... task(state, workers - 1), in any order and perhaps on fewer threads, so a task must never
// wait for another. `workers` is at most thread_count(call).
void run_workers(const CpuCall& call, int workers, void (*task)(const void* state, int worker), const void* state);

template <class Task>
void run_workers(const CpuCall& call, int workers, const Task& task) {
  const auto run_task = [](const void* state, int worker) {
    const FloatMode mode;
    (*static_cast<const Task*>(state))(worker);
  };
  run_workers(call, workers, run_task, &task);
}

// Calls body(item, worker) for each item from 0 to items - 1. Workers take the next item as they become free, so an
// item should be worth some microseconds. A single item runs on the calling thread.
template <class Body>
void parallel_for(const CpuCall& call, int workers, int64_t items, const Body& body) {
  std::atomic<int64_t> next = 0;
  run_workers(call, static_cast<int>(min_of<int64_t>(workers, items)), [&](int worker) {
    for (int64_t item = 0; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) body(item, worker);
  });
}

// Calls body(begin, end, worker) for equal ranges that make up 0 to count, as many for each worker. They have about
// `least` or more, which should be worth waking a thread for.
template <class Body>
void parallel_ranges(const CpuCall& call, int workers, int64_t count, int64_t least, const Body& body) {
  constexpr int64_t kMostPerWorker = 32;
  int64_t ranges = min_of(ceil_div(count, least), kMostPerWorker * workers);
  if (ranges > workers) ranges -= ranges % workers;
  parallel_for(call, workers, ranges, [&](int64_t range, int worker) {
    const auto edge = [&](int64_t i) { return i * (count / ranges) + min_of(i, count % ranges); };
    body(edge(range), edge(range + 1), worker);
  });
}

}  // namespace attnkit::cpu
