// From a unit's tiles to cache slots, and from slots to asynchronous copies.
#pragma once

#include "cuda/attention/unit.cuh"

namespace attnkit::cuda {

// Slots are found a batch ahead of the copies, so that the latency of tables and index lists is paid seldom.
template <int kKeys>
struct SlotRing {
  static constexpr int kBatch = 256;
  static constexpr int kBatchTiles = kBatch / kKeys;

  Slot slots[2 * kBatch];
  uint32_t present[2 * kBatch / 32];  // a bit for each key that has a slot

  __device__ __forceinline__ static int start(unsigned tile) {
    return static_cast<int>(tile % (2 * kBatchTiles) * kKeys);
  }

  template <int kThreads, class Unit>
  __device__ __forceinline__ void find_batch(const AttentionProblem& p, const Unit& unit, int first_tile, int thread) {
    static_assert(kBatch % kThreads == 0);
    constexpr int kTogether = kBatch > kThreads ? 2 : 1;
#pragma unroll 1
    for (int first = thread; first < kBatch; first += kTogether * kThreads) {
      Slot found[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int key = first + i * kThreads;
        found[i] = unit.slot(p, first_tile + key / kKeys, key % kKeys);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int at = start(first_tile) + first + i * kThreads;
        const uint32_t bits = __ballot_sync(kWholeWarp, static_cast<bool>(found[i]));
        slots[at] = found[i];
        if (thread % 32 == 0) present[at / 32] = bits;
      }
    }
  }
};

// One of the eight lanes that copy a row: it takes chunk `lane` of every 128 bytes of the part, for kRowsEach rows
// whose slots are kRowStep apart. In the tile those rows are kRowStepBytes apart, and a row's chunks kChunkStepBytes. A
// key without a slot becomes zeros. Contiguous parts of kUsualBytes get unrolled code.
template <int kRowsEach, int kRowStep, int kRowStepBytes, int kChunkStepBytes, int kUsualBytes>
__device__ __forceinline__ void copy_rows(const RowPart& part, int kv_head, const Slot* slots, int lane, uint32_t to) {
  const int chunk_channels = part.element_size == 2 ? 8 : 16;
  const char* first = part.codes.at(0, 0, kv_head) + part.channel_offset(lane * chunk_channels);
  const auto source = [&](Slot slot) {
    return first + static_cast<uint32_t>(max_of(slot.page, 0)) * part.codes.stride[0] +
           static_cast<uint32_t>(slot.offset) * part.codes.stride[1];
  };
  const int bytes = part.width * part.element_size;
  if (kUsualBytes > 0 && bytes == kUsualBytes && part.contiguous()) {
#pragma unroll(kRowsEach > 4 ? 4 : kRowsEach)
    for (int i = 0; i < kRowsEach; ++i) {
      const Slot slot = slots[i * kRowStep];
#pragma unroll
      for (int j = 0; j < kUsualBytes / 128; ++j) {
        ptx::copy_async(to + i * kRowStepBytes + j * kChunkStepBytes, source(slot) + 128 * j, bool{slot});
      }
    }
    return;
  }
  constexpr int kTogether = kRowsEach > 1 ? 2 : 1;
  const int64_t step = part.channel_offset(8 * chunk_channels);
#pragma unroll 1
  for (int row = 0; row < kRowsEach; row += kTogether) {
    Slot slot[kTogether];
    const char* from[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) from[i] = source(slot[i] = slots[(row + i) * kRowStep]);
#pragma unroll 1
    for (int j = 0; 128 * j + 16 * lane < bytes; ++j) {
#pragma unroll
      for (int i = 0; i < kTogether; from[i++] += step) {
        ptx::copy_async(to + (row + i) * kRowStepBytes + j * kChunkStepBytes, from[i], bool{slot[i]});
      }
    }
  }
}

}  // namespace attnkit::cuda
