// What the portable product kernels share.
#pragma once

#include "cuda/mla_layer/product.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

struct Share {
  int head = 0;
  int first_token = 0, tokens = 0;
  int row_begin = 0, row_end = 0;
  int column_begin = 0, column_end = 0;
  int split = 0;
};

// Blocks that share weights are neighbours, so that all but one of them find those in L2.
__device__ __forceinline__ Share find_share(const Product& product, unsigned block, int rows) {
  const unsigned token_tiles = product.token_tiles;
  const unsigned row_blocks = product.row_blocks;
  Share share;
  share.first_token = block % token_tiles * product.block_tokens;
  share.tokens = min_of(product.input.rows - share.first_token, product.block_tokens);
  block /= token_tiles;
  share.row_begin = block % row_blocks * product.block_rows;
  share.row_end = min_of(share.row_begin + product.block_rows, rows);
  block /= row_blocks;
  share.split = block % product.splits;
  share.head = block / product.splits;
  share.column_begin = share.split * product.split_columns;
  share.column_end = min_of(share.column_begin + product.split_columns, product.input.columns);
  return share;
}

// Where a row's result goes for token 0.
__device__ __forceinline__ char* row_result(const Product& product, const Share& share, int row) {
  const int head = row / product.out_head_rows;
  return product.out.at(0, share.head + head, row - head * product.out_head_rows, share.split);
}

// The int8 codes of a run of absorbed queries, which are already rounded to pairs of kType.
template <DType kType>
__device__ __forceinline__ uint64_t query_codes(const uint32_t (&pairs)[kResultRun / 2], float scale) {
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kResultRun; ++i) {
    const float x = widen(kType, static_cast<uint16_t>(pairs[i / 2] >> 16 * (i % 2)));
    codes |= uint64_t{static_cast<uint8_t>(to_int8_via_float16(x * scale))} << 8 * i;
  }
  return codes;
}

// The rotation of a query's pairs 8 run to 8 run + 7.
template <DType kType>
class RotaryRun {
 public:
  __device__ __forceinline__ RotaryRun(const Absorption& absorption, int token, int run)
      : absorption_(absorption), token_(token), run_(run) {
    const float2* first = absorption.angles + int64_t{token} * absorption.rotation.width + run * kResultRun;
#pragma unroll
    for (int i = 0; i < kResultRun; ++i) {
      angles_[i / 4][i % 4] = reinterpret_cast<const float4*>(first + i / 4 * half())[i % 4];
    }
  }

  // Which pieces of the rotary channels hold the pairs.
  __device__ __forceinline__ int piece(int which) const {
    return absorption_.rotation.interleaved ? 2 * run_ + which : run_ + which * half() / kResultRun;
  }

  __device__ __forceinline__ void store(int head, uint4 low, uint4 high) const {
    const bool interleaved = absorption_.rotation.interleaved;
    const uint32_t given[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t turned[2][kResultRun / 2];
#pragma unroll
    for (int k = 0; k < kResultRun / 2; ++k) {
      const uint32_t a = interleaved ? __byte_perm(given[2 * k], given[2 * k + 1], 0x5410) : given[k];
      const uint32_t b = interleaved ? __byte_perm(given[2 * k], given[2 * k + 1], 0x7632) : given[k + 4];
      turned[0][k] = turn(a, b, angles_[0][k], -1);
      turned[1][k] = turn(b, a, angles_[1][k], 1);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      *absorption_.out_rope.at<uint4>(token_, head, i * half() + run_ * kResultRun) =
          make_uint4(turned[i][0], turned[i][1], turned[i][2], turned[i][3]);
    }
  }

 private:
  __device__ __forceinline__ int half() const { return absorption_.rotation.width / 2; }

  // own * cosine + sign * other * sine, for two channels.
  static __device__ __forceinline__ uint32_t turn(uint32_t own, uint32_t other, float4 angles, float sign) {
    return ptx::make_pair<kType>(widen(kType, own & 0xFFFF) * angles.x + sign * widen(kType, other & 0xFFFF) * angles.y,
                                 widen(kType, own >> 16) * angles.z + sign * widen(kType, other >> 16) * angles.w);
  }

  const Absorption& absorption_;
  const int token_;
  const int run_;
  float4 angles_[2][kResultRun / 2];  // cosine and sine of two channels
};

template <DType kType>
__device__ __forceinline__ void rotate_queries(const Absorption& absorption, int head, int first_token, int tokens) {
  const Rotation& rotation = absorption.rotation;
  const Matrix& q = absorption.product.input;
  const int half = rotation.width / 2;
  const auto threads = static_cast<int>(blockDim.x);
  const int units = absorption.turns_in_runs ? half / kResultRun : half;
  // From the last thread down, as the first warps have the most to multiply.
#pragma unroll 1
  for (int unit = threads - 1 - ptx::thread_index(); unit < tokens * units; unit += threads) {
    const int token = first_token + unit / units;
    const int i = unit % units;
    const char* from = q.data + head * q.head_stride + token * q.row.inner + 2 * q.columns;
    if (absorption.turns_in_runs) {
      const RotaryRun<kType> run(absorption, token, i);
      const auto* pieces = reinterpret_cast<const uint4*>(from);
      run.store(head, pieces[run.piece(0)], pieces[run.piece(1)]);
      continue;
    }
    const float a = widen(kType, reinterpret_cast<const uint16_t*>(from)[rotation.first(i)]);
    const float b = widen(kType, reinterpret_cast<const uint16_t*>(from)[rotation.second(i)]);
    const float2* angles = absorption.angles + int64_t{token} * rotation.width + i;
    const uint32_t pair = ptx::make_pair<kType>(rotation.cos ? a * angles[0].x - b * angles[0].y : a,
                                                rotation.cos ? b * angles[half].x + a * angles[half].y : b);
    *absorption.out_rope.at<uint16_t>(token, head, i) = pair & 0xFFFF;
    *absorption.out_rope.at<uint16_t>(token, head, half + i) = pair >> 16;
  }
}

// KernelOf<type of the results, type of the weights>::kEntry, for this work.
template <template <DType, DType> class KernelOf>
auto pick_kernel(const ProductWork& work) {
  const auto with = [&]<DType kType>() {
    if (work.weight_type() == DType::kInt8) return KernelOf<kType, DType::kInt8>::kEntry;
    if (work.weight_type() == DType::kFloat8E4M3) return KernelOf<kType, DType::kFloat8E4M3>::kEntry;
    return KernelOf<kType, kType>::kEntry;
  };
  return work.type == DType::kBFloat16 ? with.template operator()<DType::kBFloat16>()
                                       : with.template operator()<DType::kFloat16>();
}

}  // namespace attnkit::cuda
