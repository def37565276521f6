// Masks and the online softmax, on tensor-core accumulators. A warp holds 16 query rows as kGroups groups of 8 keys; in
// each group a lane has keys 2t and 2t + 1 of rows g and g + 8, where g = lane / 4 and t = lane % 4. mma and wgmma
// agree on this, so all kernels share this file.
#pragma once

#include "cuda/attention/output.cuh"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

// The bits from `begin` to `end`, where either may lie outside the word.
__device__ __forceinline__ uint32_t bit_range(int begin, int end) {
  const auto below = [](int n) { return n >= 32 ? ~0U : (1U << max_of(n, 0)) - 1; };
  return below(end) & ~below(begin);
}

// Turns dot products into scores. `slots` are the tile's.
template <int kGroups, class Unit>
__device__ __forceinline__ void modify_scores(const Launch& launch, const Unit& unit, int tile, const Slot* slots,
                                              int first_row, float (&s)[kGroups][4]) {
  const int first_entry = unit.place(tile).first_entry;
  // Registers cannot be indexed, and unrolling this loop would dwarf the kernel, so they rotate past a fixed body.
#pragma unroll 1
  for (int step = 0; step < 4 * kGroups; step += 2) {
    const int r = first_row + lane_index() / 4 + step % 4 * 4;
    const int key = step / 4 * 8 + lane_index() % 4 * 2;
    float done[2] = {s[0][0], s[0][1]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Slot slot = slots[key + i];
      if (!slot) continue;
      const int position = launch.scores_by_position ? unit.key_of(launch, first_entry + key + i) : 0;
      done[i] = launch.problem.score(done[i], unit.query_row(r), unit.row[r].position, position, slot);
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups - 2; ++i) s[i / 4][i % 4] = s[(i + 2) / 4][(i + 2) % 4];
    s[kGroups - 1][2] = done[0];
    s[kGroups - 1][3] = done[1];
  }
}

// Whether every row selects every key of a tile, as in most tiles.
template <int kWords>
__device__ __forceinline__ bool needs_no_mask(const KeyBits (&bits)[kWords]) {
  uint32_t common = ~0U;
#pragma unroll
  for (const KeyBits& word : bits) common &= word.common;
  return common == ~0U;
}

// Hides what a row does not select.
template <int kGroups, class Unit>
__device__ __forceinline__ void mask_scores(const Unit& unit, int tile, const KeyBits* bits, int first_row,
                                            float (&s)[kGroups][4]) {
  constexpr int kKeys = 8 * kGroups;
  const auto [stream, first] = unit.place(tile);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Range entries = unit.row[first_row + lane_index() / 4 + 8 * half].entries[stream];
#pragma unroll
    for (int word = 0; word < kKeys / 32; ++word) {
      const int start = first + 32 * word;
      const uint32_t seen =
          (bits[word].present & bit_range(entries.begin - start, entries.end - start)) >> (lane_index() % 4 * 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!(seen >> (i / 2 * 8 + i % 2) & 1)) s[4 * word + i / 2][2 * half + i % 2] = -kInfinity;
      }
    }
  }
}

// The running softmax of a lane's two rows. A row's reference follows its largest score only when it has fallen
// launch.slack behind, so most tiles need no exchange between lanes and no rescaling.
struct Softmax {
  float reference[2] = {-kInfinity, -kInfinity};  // in the units of the scores as they come
  float sum[2] = {0, 0};                          // over this lane's keys only

  // Whether any of the warp's references moved. Only then is `rescale` set, to what earlier sums must be multiplied by.
  template <int kGroups>
  __device__ __forceinline__ bool raise(const Launch& launch, const float (&s)[kGroups][4], float (&rescale)[2]) {
    constexpr int kChains = kGroups > 4 ? 2 : 1;  // for each of a group's four scores
    float tops[kChains][4];
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      float& top = tops[i / 4 % kChains][i % 4];
      top = i < 4 * kChains ? s[i / 4][i % 4] : fmaxf(top, s[i / 4][i % 4]);
    }
    float top[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = fmaxf(tops[0][2 * half], tops[0][2 * half + 1]);
      if (kChains > 1)
        top[half] = fmaxf(top[half], fmaxf(tops[kChains - 1][2 * half], tops[kChains - 1][2 * half + 1]));
    }
    const float limit[2] = {reference[0] + launch.slack, reference[1] + launch.slack};
    if (!__any_sync(kWholeWarp, top[0] > limit[0] || top[1] > limit[1])) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = fmaxf(top[half], __shfl_xor_sync(kWholeWarp, top[half], 1));
      top[half] = fmaxf(top[half], __shfl_xor_sync(kWholeWarp, top[half], 2));
      // Each row decides for itself, so that its result does not depend on its neighbours.
      const bool moves = top[half] > limit[half];
      rescale[half] = moves ? ptx::exp2((reference[half] - top[half]) * launch.to_log2) : 1;
      if (moves) reference[half] = top[half];
      sum[half] *= rescale[half];
    }
    return true;
  }

  // Replaces scores with weights.
  template <bool kMayBeModified, int kGroups>
  __device__ __forceinline__ void weigh(const Launch& launch, float (&s)[kGroups][4]) {
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) base[half] = reference[half] == -kInfinity ? 0 : reference[half];
    // A mask can put a whole row near -FLT_MAX, where only subtracting first is exact.
    if (kMayBeModified && launch.modified) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) s[i / 4][i % 4] -= base[i % 4 / 2];
      base[0] = base[1] = 0;
    }
    float added[2];
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const int half = i % 4 / 2;
      float& x = s[i / 4][i % 4];
      x = ptx::exp2(fmaf(x, launch.to_log2, -base[half] * launch.to_log2));
      added[half] = i == 2 * half ? x : added[half] + x;
    }
    sum[0] += added[0];
    sum[1] += added[1];
  }

  // Ends a unit for the warp's rows from `first_row` on, and gives the factors for their sums of values. Statistics
  // are stored if `stores` is set, which it must be for just one of the warps that hold these rows.
  template <class Unit>
  __device__ __forceinline__ void finish(const Launch& launch, const Unit& unit, int first_row, bool stores,
                                         float (&factors)[2]) const {
    // Even lanes finish the first row and odd ones the second.
    const int lane = lane_index();
    const bool odd = lane % 2 == 1;
    const int r = first_row + lane / 4 + (odd ? 8 : 0);
    float total = (odd ? sum[1] : sum[0]) + __shfl_xor_sync(kWholeWarp, odd ? sum[0] : sum[1], 1);
    total += __shfl_xor_sync(kWholeWarp, total, 2);
    const PartialTotal all{(odd ? reference[1] : reference[0]) * (launch.modified ? 1 : launch.problem.scale), total};
    stores = stores && lane % 4 < 2 && r < unit.rows;
    float factor = 1;
    if (unit.partial < 0) {
      const QueryRow row = unit.query_row(r);
      factor = finish_row(launch.problem, row, all, sink_of(launch.problem, row), stores);
    } else if (stores) {
      launch.partial_totals[unit.partial * launch.schedule.block_rows + r] = all;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) factors[half] = __shfl_sync(kWholeWarp, factor, half, 4);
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
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) o[i / 4][i % 4] *= rescale[i % 4 / 2];
}

}  // namespace attnkit::cuda
