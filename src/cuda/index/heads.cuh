// A query's heads in a warp's registers, and their products with a tile of keys in shared memory.
//
// Keys are the rows of the product, so the sum over heads stays within four lanes. A dot product does not care in which
// order it meets the channels, so a lane reads adjacent bytes of a key and pairs them with the same channels of q: no
// ldmatrix is needed, and codes are widened in registers.
#pragma once

#include "cuda/index/batch.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda::indexer {

constexpr int kWarps = 4;
constexpr int kTileKeys = 16;
constexpr int kStageKeys = kWarps * kTileKeys;

// As the type of keys.
constexpr DType kMxfp4Codes = DType::kUInt8;

template <DType kKeys, int kWidth, bool kFewHeads>
struct Tiling {
  static constexpr bool kFloat8 = kKeys == DType::kFloat8E4M3;
  static constexpr bool kMxfp4 = kKeys == kMxfp4Codes;
  static constexpr DType kProduct = kFloat8 ? DType::kFloat16 : kKeys;
  using Element = std::conditional_t<kFloat8 || kMxfp4, uint8_t, uint16_t>;
  static constexpr int kElementChannels = kMxfp4 ? 2 : 1;
  static constexpr int kChunkChannels = 16 / sizeof(Element) * kElementChannels;
  static constexpr int kChunks = kWidth / kChunkChannels;
  static constexpr int kRowBytes = 16 * kChunks;
  static constexpr int kSteps = kWidth / 16;
  static constexpr int kHeads = kFewHeads ? kFewIndexHeads : kMxfp4 ? kIndexHeadBlock : 8192 / kWidth;  // in registers
  static constexpr int kStages = kRowBytes == 64 ? 8 : kRowBytes == 128 ? 5 : kRowBytes == 256 ? 3 : 2;
  static constexpr int kStageBytes = kStageKeys * kRowBytes;

  // Eight lanes read four chunks from each of two neighbouring keys at once, so odd keys swap halves of each 128 bytes.
  // With MXFP4 a warp reads the same chunk of eight keys, which must then fall in eight different places of 128 bytes.
  static __device__ __forceinline__ int chunk(int key, int index) {
    return key * kRowBytes + (index ^ (kMxfp4 ? key / 2 % 4 : key % 2 * 4)) * 16;
  }
};

// Lanes 4g to 4g + 3 hold parts of the sums of keys g and g + 8. The even ones return the first, and the odd the
// second.
__device__ __forceinline__ float sum_over_lanes(const float (&sums)[2]) {
  const bool odd = threadIdx.x % 2;
  const float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(~0U, odd ? sums[0] : sums[1], 1);
  return sum + __shfl_xor_sync(~0U, sum, 2);
}

// Some of a token's heads, as the second operands of mma. Lane 4g + t holds head g of every 8, at the channels of
// chunks t, t + 4 ... of a key.
template <class T>
struct FloatHeads {
  static constexpr int kTiles = T::kHeads / 8;
  static constexpr int kTilesPerBlock = min_of(kIndexHeadBlock / 8, kTiles);

  uint32_t q[kTiles][2 * T::kSteps];
  float2 weights[kTiles];
  int count;
  int real;  // the others are padding

  __device__ __forceinline__ void load(const IndexBatch& batch, int row, int first, int all) {
    const int lane = ptx::thread_index() % 32;
    count = min_of(batch.heads - first, T::kHeads);
    real = all - first;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int64_t head = int64_t{row} * batch.heads + first + (8 * tile < count ? 8 * tile : 0);
      weights[tile] = reinterpret_cast<const float2*>(batch.weights + head)[lane % 4];
      const auto* from = reinterpret_cast<const uint4*>(batch.q + (head + lane / 4) * batch.width);
      constexpr int kLoadsPerChunk = T::kChunkChannels / 8;
#pragma unroll
      for (int i = 0; i < T::kSteps / 2; ++i) {
        const uint4 words = from[(i / kLoadsPerChunk * 4 + lane % 4) * kLoadsPerChunk + i % kLoadsPerChunk];
        memcpy(&q[tile][4 * i], &words, sizeof words);
      }
    }
  }

  // Scores a tile. Lanes 4g and 4g + 1 return the scores of its keys g and g + 8.
  __device__ __forceinline__ float score(const char* tile, const float* tile_scales, float floor) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    uint32_t keys[T::kSteps][4];
    float scales[2];
    float signs[2];  // a scale's sign cannot pass the rectifier
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 8 * half + lane / 4;
      scales[half] = tile_scales[key];
      signs[half] = T::kFloat8 && scales[half] < 0 ? -1.F : 1.F;
#pragma unroll
      for (int i = 0; i < T::kChunks / 4; ++i) {
        const uint4 raw = *reinterpret_cast<const uint4*>(tile + T::chunk(key, 4 * i + lane % 4));
        const uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          if constexpr (T::kFloat8) {
            keys[4 * i + w][half] = ptx::float8_pair_to_float16(words[w]);
            keys[4 * i + w][half + 2] = ptx::float8_pair_to_float16(words[w] >> 16);
          } else {
            keys[2 * i + w / 2][half + w % 2 * 2] = words[w];
          }
        }
      }
    }

    float sums[2] = {};
#pragma unroll
    for (int first = 0; first < kTiles; first += kTilesPerBlock) {
      if (first > 0 && 8 * first >= count) break;
      float dots[kTilesPerBlock][4] = {};
#pragma unroll
      for (int step = 0; step < T::kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kTilesPerBlock; ++i) {
          ptx::mma<T::kProduct>(dots[i], keys[step], q[first + i][2 * step], q[first + i][2 * step + 1]);
        }
      }
      if (real < 8 * (first + kTilesPerBlock)) {  // a padding head's zeros make NaN of an infinite channel
#pragma unroll
        for (int i = 0; i < 4 * kTilesPerBlock; ++i) {
          if (8 * (first + i / 4) + 2 * (lane % 4) + i % 2 >= real) dots[i / 4][i % 4] = 0;
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTilesPerBlock; ++i) {
        const float dot = dots[i / 4][i % 4] * signs[i / 2 % 2];
        const float2 weight = weights[first + i / 4];
        sums[i / 2 % 2] = fmaf(dot < floor ? floor : dot, i % 2 ? weight.y : weight.x, sums[i / 2 % 2]);
      }
    }
    return __fmul_rn(sum_over_lanes(sums), fabsf(lane % 2 ? scales[1] : scales[0]));
  }
};

// The same for MXFP4. An int8 mma takes one group of 32 channels, of which lane 4g + t holds 8t to 8t + 7.
template <class T>
struct Mxfp4Heads {
  static constexpr int kTiles = T::kHeads / 8;
  static constexpr int kGroups = Mxfp4Head::kGroups;

  uint2 q[kTiles][kGroups];
  float scales[kTiles][2][kGroups];  // of the two heads whose sums this lane gets
  float2 weights[kTiles];

  __device__ __forceinline__ void load(const IndexBatch& batch, int row, int first, int /*all*/) {
    const int lane = ptx::thread_index() % 32;
    const auto head = [&](int i) { return reinterpret_cast<const Mxfp4Head*>(batch.head(row, first + i)); };
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[tile] =
          reinterpret_cast<const float2*>(batch.weights + int64_t{row} * batch.heads + first)[4 * tile + lane % 4];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        q[tile][group] = reinterpret_cast<const uint2*>(head(8 * tile + lane / 4)->codes)[4 * group + lane % 4];
#pragma unroll
        for (int i = 0; i < 2; ++i) scales[tile][i][group] = head(8 * tile + 2 * (lane % 4) + i)->scales[group];
      }
    }
  }

  // The low four nibbles as int8, doubled.
  static __device__ __forceinline__ uint32_t widen(uint32_t nibbles) {
    const uint32_t positive = __byte_perm(0x03020100, 0x0C080604, nibbles & 0x7777);
    const uint32_t negative = __byte_perm(0xFDFEFF00, 0xF4F8FAFC, nibbles & 0x7777);
    return __byte_perm(positive, negative, 0x3210 | (nibbles >> 1 & 0x4444));
  }

  // A key's scale holds its four exponents. Its largest is multiplied in last.
  __device__ __forceinline__ float score(const char* tile, const float* tile_scales, float floor) const {
    // Sums that start from this number's bits read as floats, which saves a conversion at a quarter of the rate.
    constexpr float kOrigin = 0x1.8p23F;
    const int lane = static_cast<int>(threadIdx.x % 32);
    uint32_t exponents[2];
    uint32_t tops[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      exponents[half] = bits_as<uint32_t>(tile_scales[8 * half + lane / 4]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) tops[half] = max_of(tops[half], exponents[half] >> 8 * group & 255);
      // Part of a tiny scale goes in first, or the sum over a huge query's heads would overflow.
      tops[half] = max_of(tops[half], min_of(tops[half] + 32, 126U));
    }

    float dots[kTiles][4] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      uint32_t keys[4];
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t word = reinterpret_cast<const uint32_t*>(tile + T::chunk(8 * half + lane / 4, group))[lane % 4];
        keys[half] = widen(word);
        keys[half + 2] = widen(word >> 16);
        factors[half] = bits_as<float>((127 - min_of(tops[half] - (exponents[half] >> 8 * group & 255), 127U)) << 23);
      }
#pragma unroll
      for (int tile_of_heads = 0; tile_of_heads < kTiles; ++tile_of_heads) {
        int32_t sums[4];
        for (int32_t& sum : sums) sum = bits_as<int32_t>(kOrigin);
        ptx::mma_int8(sums, keys, q[tile_of_heads][group].x, q[tile_of_heads][group].y);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float share = (bits_as<float>(sums[i]) - kOrigin) * scales[tile_of_heads][i % 2][group];
          dots[tile_of_heads][i] = fmaf(share, factors[i / 2], dots[tile_of_heads][i]);
        }
      }
    }

    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const float dot = dots[i / 4][i % 4];
      sums[i / 2 % 2] = fmaf(dot < floor ? floor : dot, i % 2 ? weights[i / 4].y : weights[i / 4].x, sums[i / 2 % 2]);
    }
    return __fmul_rn(sum_over_lanes(sums), from_exponent_byte(static_cast<uint8_t>(lane % 2 ? tops[1] : tops[0])));
  }
};

template <class T>
using Heads = std::conditional_t<T::kMxfp4, Mxfp4Heads<T>, FloatHeads<T>>;

}  // namespace attnkit::cuda::indexer
