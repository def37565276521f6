// From a warp's accumulators, laid out as in softmax.cuh, to `out` or to a partial result.
#pragma once

#include "cuda/attention/unit.cuh"
#include "cuda/ptx.cuh"

namespace attnkit::cuda {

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

// Stores factor * o for row `r`, the lane's first or second `half`, from `first_channel` on.
template <DType kType, int kGroups, class Unit>
__device__ __forceinline__ void store_row(const Launch& launch, const Unit& unit, int r, int half, int first_channel,
                                          const float (&o)[kGroups][4], float factor) {
  const AttentionProblem& p = launch.problem;
  const int t = lane_index() % 4;
  const int channels = r < unit.rows ? p.value_width - first_channel : 0;
  if (unit.partial >= 0) {
    const int64_t row = unit.partial * launch.schedule.block_rows + r;
    auto* to = reinterpret_cast<float2*>(launch.partial_values + row * launch.partial_width + first_channel) + t;
#pragma unroll
    for (int j = 0; j < kGroups; ++j) {
      if (8 * j < channels) to[4 * j] = make_float2(o[j][2 * half], o[j][2 * half + 1]);
    }
    return;
  }

  char* to = p.out.at(unit.request, unit.row[r].token, unit.row[r].head, first_channel);
  if (kGroups % 4 == 0 && launch.vector_out) {
#pragma unroll
    for (int j = 0; j + 4 <= kGroups; j += 4) {
      uint32_t x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x[i] = ptx::make_pair<kType>(o[j + i][2 * half] * factor, o[j + i][2 * half + 1] * factor);
      transpose_in_quad(x);
      if (8 * (j + t) < channels) reinterpret_cast<uint4*>(to)[j + t] = make_uint4(x[0], x[1], x[2], x[3]);
    }
    return;
  }

  const int64_t stride = p.out.stride[3];
  const bool single = p.out.dtype == DType::kFloat32;
  to += 2 * t * stride;
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const float x = o[i / 2][2 * half + i % 2] * factor;
    const bool inside = i / 2 * 8 + i % 2 < channels - 2 * t;
    if (inside && single) *reinterpret_cast<float*>(to) = x;
    if (inside && !single) *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(ptx::make_pair<kType>(x, 0));
    to += i % 2 == 0 ? stride : 7 * stride;
  }
}

}  // namespace attnkit::cuda
