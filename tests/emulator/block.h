// Runs thread blocks, one at a time, with a fiber for each thread.
//
// The schedule is as unkind as CUDA allows, so that a missing barrier gives a wrong result: a lane runs until it needs
// the rest of its warp, a warp runs until it needs the rest of its block, and odd blocks take their warps in reverse.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <string>

#include "vector_types.h"

// NOLINTBEGIN(readability-identifier-naming)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
constexpr int warpSize = 32;
// NOLINTEND(readability-identifier-naming)

namespace emulator {

constexpr uint32_t kAllLanes = ~0U;
constexpr int kMaxThreads = 1024;

// As a default argument: the caller's line.
struct Site {
  explicit Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  std::string text() const;

  const char* file;
  int line;
};

// Calls `kernel` in every thread of the grid. Returns what went wrong, or nothing.
std::string run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// The rest is for the running thread.

// Abandons the launch, which then fails with this message.
[[noreturn]] void fault(const Site& site, const char* problem);

// The thread's place in its block.
int thread_rank();

// Computes the results of all `lanes` from their operands. It may not switch threads.
using WarpOperation = void (*)(void* const* operands, uint32_t lanes);

// Waits until every lane of `mask` that has not exited is here, and has one of them apply the operation.
void converge(uint32_t mask, WarpOperation operation, void* operands, const Site& site);

template <class Visitor>
void for_each_lane(uint32_t lanes, const Visitor& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

struct Arrival {
  int barrier = 0;
  int threads = 0;  // 0: all that have not exited
  bool waits = true;
  bool vote = false;
};

struct Votes {
  int yes = 0;
  int no = 0;
};

Votes arrive(const Arrival& arrival, const Site& site);

// Lets the block's other threads run, for a thread that spins on memory.
void yield(const Site& site);

}  // namespace emulator
