// The host twin of src/cuda/runtime/sm90_ptx.cuh, which documents these functions.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "barrier.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda::ptx {

class Barrier {
 public:
  void init(int arrivals, EMULATOR_SITE) { state.init(arrivals, site); }

  void arrive(EMULATOR_SITE) { state.arrive(0, site); }

  void arrive_warp(EMULATOR_SITE) {
    __syncwarp();
    if (emulator::lane_id() == 0) arrive(site);
  }

  void arrive_after_copies(EMULATOR_SITE) {
    commit_copies();
    wait_copies<0>();
    arrive(site);
  }

  void wait(int round, EMULATOR_SITE) const {
    if (emulator::lane_id() == 0) state.wait(round, site);
    __syncwarp();
  }

  emulator::SharedBarrier state;
};

inline void fence_shared_for_wgmma() {}

inline void prefetch_l2(const void* address, int bytes, EMULATOR_SITE) {
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16 != 0) emulator::fault(site, "misaligned bulk prefetch");
}

inline void store_matrices(uint32_t row, const uint32_t (&r)[4], EMULATOR_SITE) {
  const int lane = emulator::lane_id();
  for (int m = 0; m < 4; ++m) {
    const uint32_t at = __shfl_sync(emulator::kAllLanes, row, 8 * m + lane / 4) + lane % 4 * 4;
    memcpy(emulator::shared_pointer(at, 4, site), &r[m], 4);
  }
}

template <int kRegisters>
void give_up_registers() {}
template <int kRegisters>
void claim_registers() {}

inline uint64_t describe_matrix(uint32_t address, int block_bytes) { return address >> 4 | (block_bytes >> 4) << 16; }

template <class Registers>
void pin(Registers& /*registers*/) {}

// A product reads its operands and writes its sums only when its thread waits for it, so that touching either any
// earlier shows.
struct ProductQueue {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;

  static ProductQueue& own() {
    static std::vector<ProductQueue> queues(emulator::kMaxThreads);
    return queues[emulator::thread_rank()];
  }
};

inline void begin_products() {}
inline void commit_products() {
  ProductQueue& queue = ProductQueue::own();
  queue.committed.push_back(std::move(queue.open));
  queue.open.clear();
}

template <int kPending>
void wait_products() {
  for (auto& committed = ProductQueue::own().committed; committed.size() > kPending;) {
    const auto products = std::move(committed.front());
    committed.pop_front();
    for (const auto& product : products) product();
  }
}

// The address of eight elements of a described matrix.
inline uint32_t matrix_chunk(uint64_t matrix, int row, int column) {
  const auto at =
      static_cast<uint32_t>(16 * ((matrix & 0xFFFF) + column / 64 * (matrix >> 16)) + 128 * row + column % 64 * 2);
  return at ^ (at >> 3 & 0x70);
}

template <DType kType, bool kAdd, bool kRowsAreK, int kGroups>
void multiply_now(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
  const int lane = emulator::lane_id();
  if (!kAdd) memset(d, 0, sizeof d);
  for (int j = 0; j < kGroups; j += 2) {
    uint32_t r[4];
    if (kRowsAreK) {
      load_matrices_transposed(r, matrix_chunk(b, lane % 16, 8 * j + lane / 16 * 8));
    } else {
      load_matrices(r, matrix_chunk(b, 8 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8));
    }
    mma<kType>(d[j], a, r[0], r[1]);
    mma<kType>(d[j + 1], a, r[2], r[3]);
  }
}

template <DType kType, bool kAdd, bool kRowsAreK, int kGroups>
void wgmma(float (&d)[kGroups][4], uint64_t a, uint64_t b) {
  ProductQueue::own().open.emplace_back([&d, a, b] {
    const int thread = emulator::thread_rank() % 128;
    uint32_t own[4];
    load_matrices(own, matrix_chunk(a, thread / 32 * 16 + thread % 16, thread % 32 / 16 * 8));
    multiply_now<kType, kAdd, kRowsAreK>(d, own, b);
  });
}

template <DType kType, bool kAdd, bool kRowsAreK, int kGroups>
void wgmma(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
  ProductQueue::own().open.emplace_back([&d, &a, b] { multiply_now<kType, kAdd, kRowsAreK>(d, a, b); });
}

}  // namespace attnkit::cuda::ptx
