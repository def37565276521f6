// From a warp's accumulators, laid out as in softmax.cuh, to `out` or to a partial result.
#pragma once

#include "cuda/attention/unit.cuh"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

__device__ __forceinline__ float sink_of(const AttentionProblem& p, QueryRow row) {
  return p.sinks ? p.sinks.real(row.head) : -kInfinity;
}

// AttentionProblem::finish on the special function unit, since a kernel's next unit waits for it. The reference is
// the largest score whenever that is asked for.
__device__ __forceinline__ float finish_row(const AttentionProblem& p, QueryRow row, PartialTotal total, float sink,
                                            bool stores) {
  const bool empty = total.sum == 0;
  const float top = fmaxf(total.reference, sink);
  const auto weight = [&](float score) { return score == top ? 1 : ptx::exp2((score - top) * kLog2E); };
  const float own_weight = weight(total.reference);
  const float sum = fmaf(own_weight, total.sum, weight(sink));
  if (stores && (p.lse || p.max_scores)) {
    const float lse =
        p.lse_counts_sink ? fmaf(ptx::log2(sum), kLn2, top) : fmaf(ptx::log2(total.sum), kLn2, total.reference);
    p.store_statistics(row, lse, total.reference);
  }
  const float factor = empty ? 0 : __fdividef(own_weight, sum);
  return p.out_scale ? factor * p.out_scale.real(row.head) : factor;
}

// Among the four lanes of a row, lane t gives its x[u] to lane u, which gets it as x[t].
__device__ __forceinline__ void transpose_in_quad(uint32_t (&x)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? x[i] : x[i | bit], bit);
      x[i] = upper ? got : x[i];
      x[i | bit] = upper ? x[i | bit] : got;
    }
  }
}

// A lane's four sums of each 16 channels lie together, as channels 2t, 2t + 1, 2t + 8 and 2t + 9.
template <int kGroups>
__device__ __forceinline__ void store_partial(float* row, int channels, int half, const float (&o)[kGroups][4]) {
  auto* to = reinterpret_cast<float4*>(row) + lane_index() % 4;
#pragma unroll
  for (int j = 0; j < kGroups; j += 2) {
    if (8 * j < channels)
      to[2 * j] = make_float4(o[j][2 * half], o[j][2 * half + 1], o[j + 1][2 * half], o[j + 1][2 * half + 1]);
  }
}

template <DType kType, int kGroups>
__device__ __forceinline__ void store_vectors(char* row, int channels, int half, const float (&o)[kGroups][4],
                                              float factor) {
  const int t = lane_index() % 4;
#pragma unroll
  for (int j = 0; j + 4 <= kGroups; j += 4) {
    uint32_t x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      x[i] = ptx::make_pair<kType>(o[j + i][2 * half] * factor, o[j + i][2 * half + 1] * factor);
    transpose_in_quad(x);
    if (8 * (j + t) < channels) reinterpret_cast<uint4*>(row)[j + t] = make_uint4(x[0], x[1], x[2], x[3]);
  }
}

// Registers cannot be indexed, and unrolled code would dwarf the kernel, so they move past a fixed body.
template <DType kType, int kGroups>
__device__ __forceinline__ void store_elements(const View& out, char* const (&rows)[2], const int (&channels)[2],
                                               float (&o)[kGroups][4], const float (&factors)[2]) {
  constexpr int kTogether = kGroups % 4 == 0 ? 4 : 2;
#pragma unroll 1
  for (int first = lane_index() % 4 * 2; first < 8 * kGroups; first += 8 * kTogether) {
#pragma unroll
    for (int i = 0; i < 4 * kTogether; ++i) {
      const int half = i % 4 / 2;
      const int c = first + i / 4 * 8 + i % 2;
      const float x = o[i / 4][i % 4] * factors[half];
      char* to = rows[half] + c * out.stride[3];
      const bool single = out.dtype == DType::kFloat32;
      if (c < channels[half] && single) *reinterpret_cast<float*>(to) = x;
      if (c < channels[half] && !single)
        *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(ptx::make_pair<kType>(x, 0));
    }
#pragma unroll
    for (int i = 0; i < 4 * (kGroups - kTogether); ++i) o[i / 4][i % 4] = o[i / 4 + kTogether][i % 4];
  }
}

// Stores a warp's 16 rows from `first_channel` on, which uses up `o`.
template <DType kType, int kGroups, class Unit>
__device__ __forceinline__ void store_rows(const Launch& launch, const Unit& unit, int first_row, int first_channel,
                                           float (&o)[kGroups][4], const float (&factors)[2]) {
  const AttentionProblem& p = launch.problem;
  const int r[2] = {first_row + lane_index() / 4, first_row + lane_index() / 4 + 8};
  const int width = p.value_width - first_channel;
  const int channels[2] = {r[0] < unit.rows ? width : 0, r[1] < unit.rows ? width : 0};
  if (unit.partial >= 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = unit.partial * launch.schedule.block_rows + r[half];
      store_partial(launch.partial_values + row * launch.partial_width + first_channel, channels[half], half, o);
    }
    return;
  }
  const auto start = [&](int row) {
    return p.out.at(unit.request, unit.row[row].token, unit.row[row].head, first_channel);
  };
  if (kGroups % 4 == 0 && launch.vector_out) {
#pragma unroll
    for (int half = 0; half < 2; ++half) store_vectors<kType>(start(r[half]), channels[half], half, o, factors[half]);
  } else {
    store_elements<kType>(p.out, {start(r[0]), start(r[1])}, channels, o, factors);
  }
}

}  // namespace attnkit::cuda
