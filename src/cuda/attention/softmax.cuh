// Masks and the online softmax, on tensor-core accumulators. A warp holds 16 query rows as kGroups groups of 8 keys; in
// each group a lane has keys 2t and 2t + 1 of rows g and g + 8, where g = lane / 4 and t = lane % 4. mma and wgmma
// agree on this, so all kernels share this file.
#pragma once

#include "cuda/attention/unit.cuh"
#include "cuda/ptx.cuh"

namespace attnkit::cuda {

// The bits from `begin` to `end`, where either may lie outside the word.
__device__ __forceinline__ uint32_t bit_range(int begin, int end) {
  const auto below = [](int n) { return n >= 32 ? ~0U : (1U << max_of(n, 0)) - 1; };
  return below(end) & ~below(begin);
}

// Turns dot products into scores. `slots` are the tile's.
template <int kGroups, class Unit>
__device__ __forceinline__ void modify_scores(const AttentionProblem& p, const Unit& unit, int tile, const Slot* slots,
                                              int first_row, float (&s)[kGroups][4]) {
  const int first_key = unit.place(tile).first_entry;
  // Registers cannot be indexed, and unrolling this loop would dwarf the kernel, so they rotate past a fixed body.
#pragma unroll 1
  for (int step = 0; step < 4 * kGroups; step += 2) {
    const int r = first_row + lane_index() / 4 + step % 4 * 4;
    const int key = step / 4 * 8 + lane_index() % 4 * 2;
    float done[2] = {s[0][0], s[0][1]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Slot slot = slots[key + i];
      if (slot) done[i] = p.score(done[i], unit.query_row(r), unit.row[r].position, first_key + key + i, slot);
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups - 2; ++i) s[i / 4][i % 4] = s[(i + 2) / 4][(i + 2) % 4];
    s[kGroups - 1][2] = done[0];
    s[kGroups - 1][3] = done[1];
  }
}

// Hides what a row does not select. `present` has a bit for each of the tile's keys that has a slot.
template <int kGroups, class Unit>
__device__ __forceinline__ void mask_scores(const Unit& unit, int tile, const uint32_t* present, int first_row,
                                            float (&s)[kGroups][4]) {
  constexpr int kKeys = 8 * kGroups;
  const auto [stream, first] = unit.place(tile);
  const Range common = unit.streams[stream].common;
  uint32_t all_present = ~0U;
#pragma unroll
  for (int word = 0; word < kKeys / 32; ++word) all_present &= present[word];
  if (all_present == ~0U && common.begin <= first && first + kKeys <= common.end) return;

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Range entries = unit.row[first_row + lane_index() / 4 + 8 * half].entries[stream];
#pragma unroll
    for (int word = 0; word < kKeys / 32; ++word) {
      const int start = first + 32 * word;
      const uint32_t seen =
          (present[word] & bit_range(entries.begin - start, entries.end - start)) >> (lane_index() % 4 * 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!(seen >> (i / 2 * 8 + i % 2) & 1)) s[4 * word + i / 2][2 * half + i % 2] = -kInfinity;
      }
    }
  }
}

// The running softmax of a lane's two rows.
struct Softmax {
  float max[2] = {-kInfinity, -kInfinity};  // in the units of the scores as they come
  float sum[2] = {0, 0};                    // over this lane's keys only

  // Replaces scores with weights, and gives the factors that bring earlier sums to the new maxima.
  template <bool kMayBeModified, int kGroups>
  __device__ __forceinline__ void update(const Launch& launch, float (&s)[kGroups][4], float (&rescale)[2]) {
    const bool modified = kMayBeModified && launch.modified;
    const float to_log2 = modified ? kLog2E : launch.problem.scale * kLog2E;
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float chains[2] = {max[half], s[0][2 * half + 1]};
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i)
        chains[i % 2] = i == 1 ? chains[1] : fmaxf(chains[i % 2], s[i / 2][2 * half + i % 2]);
      float m = fmaxf(chains[0], chains[1]);
      m = fmaxf(m, __shfl_xor_sync(kWholeWarp, m, 1));
      m = fmaxf(m, __shfl_xor_sync(kWholeWarp, m, 2));
      base[half] = m == -kInfinity ? 0 : m;
      rescale[half] = m == max[half] ? 1 : ptx::exp2((max[half] - m) * to_log2);
      max[half] = m;
    }
    // A mask can put a whole row near -FLT_MAX, where only subtracting first is exact.
    if (modified) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) s[i / 4][i % 4] -= base[i % 4 / 2];
      base[0] = base[1] = 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shift = -base[half] * to_log2;
      float added[2] = {0, 0};
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        float& x = s[i / 2][2 * half + i % 2];
        x = ptx::exp2(fmaf(x, to_log2, shift));
        added[i % 2] += x;
      }
      sum[half] = fmaf(sum[half], rescale[half], added[0] + added[1]);
    }
  }

  // Ends a unit for row `r`, one of this lane's, and returns the factor for its sum of values. Statistics are stored
  // if `stores` is set, which it must be for just one of the warps that hold the row.
  template <class Unit>
  __device__ __forceinline__ float finish(const Launch& launch, const Unit& unit, int r, int half, bool stores) const {
    float total = sum[half] + __shfl_xor_sync(kWholeWarp, sum[half], 1);
    total += __shfl_xor_sync(kWholeWarp, total, 2);
    const float top = launch.modified ? max[half] : max[half] * launch.problem.scale;
    stores = stores && lane_index() % 4 == 0 && r < unit.rows;
    if (unit.partial < 0) return launch.problem.finish(unit.query_row(r), {top, total}, top, stores);
    if (stores) launch.partial_totals[unit.partial * launch.schedule.block_rows + r] = {top, total};
    return 1;
  }
};

// 16 keys' weights as the left operand of the product with the values.
template <DType kType>
__device__ __forceinline__ void pack_weights(uint32_t (&a)[4], const float (&first)[4], const float (&second)[4]) {
  a[0] = ptx::make_pair<kType>(first[0], first[1]);
  a[1] = ptx::make_pair<kType>(first[2], first[3]);
  a[2] = ptx::make_pair<kType>(second[0], second[1]);
  a[3] = ptx::make_pair<kType>(second[2], second[3]);
}

template <int kGroups>
__device__ __forceinline__ void rescale_sums(float (&o)[kGroups][4], const float (&rescale)[2]) {
  if (!__any_sync(kWholeWarp, rescale[0] != 1 || rescale[1] != 1)) return;
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) o[i / 4][i % 4] *= rescale[i % 4 / 2];
}

}  // namespace attnkit::cuda
