// Eight codes of 8 or 4 bits to eight 16-bit floats.
#pragma once

#include "core/cache_format.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

__device__ __forceinline__ void widen_codes(uint2 codes, bool int8, float (&x)[8]) {
  const uint32_t words[2] = {codes.x, codes.y};
  if (int8) {
    // A code plus 128, as the low byte of 2^23, spares the slow integer conversion.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] = bits_as<float>(__byte_perm(words[i / 4] ^ 0x80808080, 0x4B000000, 0x7650 + i % 4)) - 8388736.F;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint2 pairs = ptx::float8_quad_to_float16(words[i / 4]);
      const uint32_t pair = i % 4 == 0 ? pairs.x : pairs.y;
      x[i] = from_float16(static_cast<uint16_t>(pair));
      x[i + 1] = from_float16(static_cast<uint16_t>(pair >> 16));
    }
  }
}

// As float16, an E2M1 number has a low byte of zero. So a byte permutation looks four of them up at once.
__device__ __forceinline__ void widen_nibbles(uint32_t nibbles, float (&x)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t four = nibbles >> i / 4 * 16;
    const uint32_t high_bytes =
        __byte_perm(0x3E3C3800, 0x46444240, four & 0x7777) | __byte_perm(0x8000, 0, four >> 3 & 0x1111);
    x[i] = from_float16(static_cast<uint16_t>(__byte_perm(high_bytes, 0, 4 + i % 4 * 16)));
  }
}

template <DType kType>
__device__ __forceinline__ uint4 narrow(const float (&x)[8], float scale) {
  return make_uint4(
      ptx::make_pair<kType>(x[0] * scale, x[1] * scale), ptx::make_pair<kType>(x[2] * scale, x[3] * scale),
      ptx::make_pair<kType>(x[4] * scale, x[5] * scale), ptx::make_pair<kType>(x[6] * scale, x[7] * scale));
}

// A chunk of 16 codes becomes two chunks of channels. If the eight lanes of a row all stored their first ones together,
// they would share banks in pairs, so the upper four begin with their second.
__device__ __forceinline__ bool decodes_backwards(int lane) { return (lane & 4) != 0; }

__device__ __forceinline__ uint2 half_of(uint4 codes, bool second) {
  return make_uint2(second ? codes.z : codes.x, second ? codes.w : codes.y);
}

// A chunk of 32 nibbles becomes four chunks of channels. For the same reason, lanes go round them from different ones.
__device__ __forceinline__ int nth_quarter(int lane, int n) { return (lane / 2 + n) % 4; }

__device__ __forceinline__ uint32_t quarter_of(uint4 codes, int quarter) {
  const uint2 half = half_of(codes, quarter >= 2);
  return quarter % 2 ? half.y : half.x;
}

}  // namespace attnkit::cuda
