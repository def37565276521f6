#include "block.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "barrier.h"
#include "fiber.h"
#include "shared_memory.h"

uint3 threadIdx, blockIdx;  // NOLINT(readability-identifier-naming)
dim3 blockDim, gridDim;     // NOLINT(readability-identifier-naming)

namespace emulator {
namespace {

constexpr int kBarriers = 16;
// Blocks run in turn, so a thread that spins for longer is waiting for one that cannot start.
constexpr int kMostYields = 1 << 22;

[[noreturn]] void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  uint3 index{};
  uint32_t mask = 0;
  WarpOperation operation = nullptr;
  const Site* site = nullptr;  // where it waits
};

// The masks have a bit for each lane.
struct Warp {
  uint32_t alive = 0;
  uint32_t converging = 0;
  bool at_barrier = false;
  Votes votes;
  std::array<void*, warpSize> operands{};

  uint32_t ready() const { return at_barrier ? 0 : alive & ~converging; }
};

struct Barrier {
  int threads = 0;
  int arrived_warps = 0;
  uint32_t waiting_warps = 0;
  Votes votes;
};

Fiber launcher;
std::vector<std::unique_ptr<Thread>> threads;  // kept between launches
std::array<Warp, kMaxThreads / warpSize> warps;
std::array<Barrier, kBarriers> barriers;
const std::function<void()>* kernel = nullptr;
std::string failure;
int running = -1;
int warp_count = 0;
int live_warps = 0;
int warp_step = 1;
int yields = 0;

Thread& thread_at(int warp, int lane) { return *threads[warp * warpSize + lane]; }

std::string text_of(uint3 index) {
  return "(" + std::to_string(index.x) + ", " + std::to_string(index.y) + ", " + std::to_string(index.z) + ")";
}

void resume(Fiber& from, int rank) {
  running = rank;
  threadIdx = threads[rank]->index;
  if (&from != &threads[rank]->fiber) from.switch_to(threads[rank]->fiber);
}

// Runs the next thread that can, starting in the given warp, or returns to the launcher if none can.
void reschedule(int warp) {
  Fiber& self = threads[running]->fiber;
  const int next_lane = (running + 1) % warpSize;
  for (int tried = 0; tried < warp_count; ++tried, warp = (warp + warp_step) % warp_count) {
    if (const uint32_t ready = warps[warp].ready()) {
      return resume(self, warp * warpSize + (next_lane + std::countr_zero(std::rotr(ready, next_lane))) % warpSize);
    }
  }
  self.switch_to(launcher);
}

// Applies the operation that `lane` waits in, if all its lanes have come.
void try_operation(int warp_index, int lane) {
  Warp& warp = warps[warp_index];
  const Thread& leader = thread_at(warp_index, lane);
  const uint32_t lanes = leader.mask & warp.alive;
  if (lanes & ~warp.converging) return;
  bool together = true;
  for_each_lane(lanes, [&](int other_lane) {
    const Thread& other = thread_at(warp_index, other_lane);
    together &=
        other.mask == leader.mask && other.operation == leader.operation && other.site->line == leader.site->line;
  });
  if (!together) return;  // which ends as a deadlock, unless the others are in an operation of fewer lanes
  warp.converging &= ~lanes;
  leader.operation(warp.operands.data(), lanes);
}

void try_release(Barrier& barrier) {
  if (barrier.arrived_warps < (barrier.threads ? barrier.threads / warpSize : live_warps)) return;
  for_each_lane(barrier.waiting_warps, [&](int warp) {
    warps[warp].at_barrier = false;
    warps[warp].votes = barrier.votes;
  });
  barrier = {};
}

void arrive_as_warp(void* const* operands, uint32_t lanes) {
  const int warp = running / warpSize;
  const Site& site = *thread_at(warp, std::countr_zero(lanes)).site;
  const Arrival& first = *static_cast<const Arrival*>(operands[std::countr_zero(lanes)]);
  Barrier& barrier = barriers[first.barrier];
  if (barrier.arrived_warps++ == 0) barrier.threads = first.threads;
  for_each_lane(lanes, [&](int lane) {
    const Arrival& arrival = *static_cast<const Arrival*>(operands[lane]);
    if (arrival.barrier != first.barrier || arrival.threads != barrier.threads) {
      fault(site, "threads disagree on a barrier's id or its number of threads");
    }
    ++(arrival.vote ? barrier.votes.yes : barrier.votes.no);
  });
  if (first.waits) {
    warps[warp].at_barrier = true;
    barrier.waiting_warps |= 1U << warp;
  }
  try_release(barrier);
}

void exit_thread() {
  const int warp_index = running / warpSize;
  Warp& warp = warps[warp_index];
  warp.alive &= ~(1U << running % warpSize);
  for_each_lane(warp.converging, [&](int lane) {
    if (warp.converging >> lane & 1) try_operation(warp_index, lane);
  });
  if (warp.alive == 0) {
    --live_warps;
    for (Barrier& barrier : barriers) {
      if (barrier.arrived_warps > 0) try_release(barrier);
    }
  }
  reschedule(warp_index);
}

void thread_main() {
  Fiber::started();
  for (;;) {
    forget_copies();
    (*kernel)();
    exit_thread();
  }
}

std::string describe_deadlock() {
  std::map<std::string, std::vector<int>> waiting;
  for (int warp = 0; warp < warp_count; ++warp) {
    for_each_lane(warps[warp].alive,
                  [&](int lane) { waiting[thread_at(warp, lane).site->text()].push_back(warp * warpSize + lane); });
  }
  std::string text = "deadlock in block " + text_of(blockIdx);
  for (const auto& [site, ranks] : waiting) {
    text += "; " + std::to_string(ranks.size()) + " threads from " + std::to_string(ranks[0]) + " wait at " + site;
  }
  return text;
}

void run_block(int thread_count, bool reversed) {
  live_warps = warp_count = (thread_count + warpSize - 1) / warpSize;
  warp_step = reversed ? warp_count - 1 : 1;
  yields = 0;
  barriers = {};
  for (int warp = 0; warp < warp_count; ++warp) {
    warps[warp] = {.alive = kAllLanes >> std::max((warp + 1) * warpSize - thread_count, 0)};
  }
  resume(launcher, reversed ? thread_count - 1 : 0);
  running = -1;
  if (failure.empty() && live_warps > 0) failure = describe_deadlock();
  const std::string undone = SharedBarrier::close_all();
  if (failure.empty() && !undone.empty()) failure = undone + ", when block " + text_of(blockIdx) + " ends";
}

}  // namespace

std::string Site::text() const {
  const std::string_view path = file;
  return std::string(path.substr(path.rfind('/') + 1)) + ":" + std::to_string(line);
}

std::string run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel_call) {
  kernel = &kernel_call;
  gridDim = grid;
  blockDim = block;
  failure.clear();
  const unsigned thread_count = block.x * block.y * block.z;
  while (threads.size() < thread_count) threads.push_back(std::make_unique<Thread>());
  for (unsigned i = 0; i < thread_count; ++i) {
    threads[i]->index = {i % block.x, i / block.x % block.y, i / (block.x * block.y)};
  }

  poison_static_shared();
  // Last block first: nothing promises that they start in order.
  for (uint64_t i = uint64_t{grid.x} * grid.y * grid.z; i-- > 0 && failure.empty();) {
    blockIdx = make_uint3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    open_dynamic_shared(shared_bytes);
    run_block(static_cast<int>(thread_count), i % 2 == 1);
    if (failure.empty() && dynamic_shared_overran()) {
      failure = "block " + text_of(blockIdx) + " wrote past the end of its dynamic shared memory";
    }
  }
  if (!failure.empty()) threads.clear();  // they stopped in mid-kernel
  return failure;
}

void fault(const Site& site, const char* problem) {
  failure = site.text() + ": " + problem;
  if (running < 0) {
    fprintf(stderr, "%s\n", failure.c_str());
  } else {
    failure += ", in thread " + text_of(threadIdx) + " of block " + text_of(blockIdx);
    threads[running]->fiber.switch_to(launcher);
  }
  abort();
}

int thread_rank() { return running; }

void converge(uint32_t mask, WarpOperation operation, void* operands, const Site& site) {
  const int warp_index = running / warpSize;
  const int lane = running % warpSize;
  if (!(mask >> lane & 1)) fault(site, "a lane is missing from its own mask");
  Thread& self = *threads[running];
  self.mask = mask;
  self.operation = operation;
  self.site = &site;
  Warp& warp = warps[warp_index];
  warp.operands[lane] = operands;
  warp.converging |= 1U << lane;
  try_operation(warp_index, lane);
  if (!(warp.ready() >> lane & 1)) reschedule(warp_index);
}

Votes arrive(const Arrival& arrival, const Site& site) {
  if (arrival.barrier < 0 || arrival.barrier >= kBarriers) fault(site, "a block has barriers 0 to 15");
  if (arrival.threads % warpSize != 0) fault(site, "a barrier counts whole warps");
  Arrival operands = arrival;
  converge(kAllLanes, arrive_as_warp, &operands, site);
  return warps[running / warpSize].votes;
}

void yield(const Site& site) {
  if (++yields > kMostYields) fault(site, "a thread spins for something that never happens");
  // Moving on only after a warp's last lane gives every thread a turn.
  const int warp = running / warpSize;
  const bool later_lanes = warps[warp].ready() >> running % warpSize > 1;
  if (later_lanes) return reschedule(warp);
  for (int next = (warp + 1) % warp_count;; next = (next + 1) % warp_count) {
    if (const uint32_t ready = warps[next].ready()) {
      return resume(threads[running]->fiber, next * warpSize + std::countr_zero(ready));
    }
  }
}

}  // namespace emulator

// What -fsanitize=alignment calls. A GPU faults on an access that is not aligned to its size.
struct SanitizerLocation {
  const char* file;
  int line;
};
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* location, void* /*pointer*/) {
  const auto* at = static_cast<const SanitizerLocation*>(location);
  emulator::fault(emulator::Site(at->file, at->line), "misaligned address");
}
