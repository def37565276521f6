// Moves eight channels at a time between a thread's registers and memory of any element type: as vectors where they
// are adjacent and aligned, and one by one elsewhere. Both ways give the bits of core/numeric.h.
#pragma once

#include "core/view.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {

constexpr int kChunk = 8;

struct Chunk {
  float x[kChunk];
};

// Whether `bytes` (a power of two) can move at `address` in accesses of up to 16.
__device__ __forceinline__ bool vector_aligned(const void* address, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (min_of(bytes, 16) - 1)) == 0;
}

__device__ __forceinline__ int element_bytes(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 1;
}

// ---- Eight adjacent, aligned elements

template <DType kType>
__device__ __forceinline__ Chunk load_vector(const char* from) {
  constexpr int kWords = kType == DType::kFloat32 ? 8 : kType == DType::kBFloat16 || kType == DType::kFloat16 ? 4 : 2;
  uint32_t words[kWords];
  if constexpr (kWords == 2) {
    const uint2 loaded = *reinterpret_cast<const uint2*>(from);
    words[0] = loaded.x, words[1] = loaded.y;
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 loaded = reinterpret_cast<const uint4*>(from)[i / 4];
      words[i] = loaded.x, words[i + 1] = loaded.y, words[i + 2] = loaded.z, words[i + 3] = loaded.w;
    }
  }
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if constexpr (kType == DType::kFloat32) {
      chunk.x[i] = __uint_as_float(words[i]);
    } else if constexpr (kType == DType::kBFloat16) {
      chunk.x[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    } else if constexpr (kType == DType::kFloat16) {
      chunk.x[i] = from_float16(words[i / 2] >> i % 2 * 16);
    } else if constexpr (kType == DType::kInt8) {
      chunk.x[i] = static_cast<int8_t>(words[i / 4] >> i % 4 * 8);
    } else {
      chunk.x[i] = from_float16(ptx::float8_pair_to_float16(words[i / 4] >> i / 2 % 2 * 16) >> i % 2 * 16);
    }
  }
  return chunk;
}

template <DType kType>
__device__ __forceinline__ void store_vector(char* to, const Chunk& chunk) {
  const float(&x)[kChunk] = chunk.x;
  // Elements i and i + 1, in the low bits.
  const auto pair = [&](int i) -> uint32_t {
    if constexpr (kType == DType::kBFloat16) return to_bfloat16(x[i]) | uint32_t{to_bfloat16(x[i + 1])} << 16;
    if constexpr (kType == DType::kFloat16) return ptx::make_pair<DType::kFloat16>(x[i], x[i + 1]);
    if constexpr (kType == DType::kFloat8E4M3) return ptx::make_float8_pair(x[i], x[i + 1]);
    const auto code = [](float y) { return clamp_to(__float2int_rn(y), -128, 127); };
    return __byte_perm(code(x[i]), code(x[i + 1]), 0x40);
  };
  if constexpr (kType == DType::kFloat32) {
    reinterpret_cast<float4*>(to)[0] = make_float4(x[0], x[1], x[2], x[3]);
    reinterpret_cast<float4*>(to)[1] = make_float4(x[4], x[5], x[6], x[7]);
  } else if constexpr (kType == DType::kBFloat16 || kType == DType::kFloat16) {
    *reinterpret_cast<uint4*>(to) = make_uint4(pair(0), pair(2), pair(4), pair(6));
  } else {
    *reinterpret_cast<uint2*>(to) =
        make_uint2(__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410));
  }
}

// ---- Elements anywhere. The loops shift the chunk along, as indexing it would move it out of its registers.

// Element i is element(i) below `count`, and zero from there on.
template <class Element>
__device__ __forceinline__ Chunk gather(int count, const Element& element) {
  Chunk chunk{};
#pragma unroll 1
  for (int i = count - 1; i >= 0; --i) {
#pragma unroll
    for (int j = kChunk - 1; j > 0; --j) chunk.x[j] = chunk.x[j - 1];
    chunk.x[0] = element(i);
  }
  return chunk;
}

// The first `count` elements, of which element i is at address(i). `adjacent` says that eight follow each other.
template <class Address>
__device__ __forceinline__ Chunk load_chunk(DType dtype, int count, bool adjacent, const Address& address) {
  if (const char* from = address(0);
      count == kChunk && adjacent && vector_aligned(from, kChunk * element_bytes(dtype))) {
    if (dtype == DType::kBFloat16) return load_vector<DType::kBFloat16>(from);
    if (dtype == DType::kFloat16) return load_vector<DType::kFloat16>(from);
    if (dtype == DType::kFloat32) return load_vector<DType::kFloat32>(from);
    if (dtype == DType::kFloat8E4M3) return load_vector<DType::kFloat8E4M3>(from);
    if (dtype == DType::kInt8) return load_vector<DType::kInt8>(from);
  }
  return gather(count, [&](int i) { return load_float(address(i), dtype); });
}

template <class Address>
__device__ __forceinline__ void store_chunk(DType dtype, int count, bool adjacent, const Address& address,
                                            Chunk chunk) {
  if (char* to = address(0); count == kChunk && adjacent && vector_aligned(to, kChunk * element_bytes(dtype))) {
    if (dtype == DType::kBFloat16) return store_vector<DType::kBFloat16>(to, chunk);
    if (dtype == DType::kFloat16) return store_vector<DType::kFloat16>(to, chunk);
    if (dtype == DType::kFloat32) return store_vector<DType::kFloat32>(to, chunk);
    if (dtype == DType::kFloat8E4M3) return store_vector<DType::kFloat8E4M3>(to, chunk);
    return store_vector<DType::kInt8>(to, chunk);
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    store_float(address(i), dtype, chunk.x[0]);
#pragma unroll
    for (int j = 0; j < kChunk - 1; ++j) chunk.x[j] = chunk.x[j + 1];
  }
}

// The same, for elements that are `stride` bytes apart.
__device__ __forceinline__ Chunk load_strided(const char* from, int64_t stride, DType dtype, int count) {
  return load_chunk(dtype, count, stride == element_bytes(dtype), [=](int i) { return from + i * stride; });
}

__device__ __forceinline__ void store_strided(char* to, int64_t stride, DType dtype, int count, const Chunk& chunk) {
  const auto address = [=](int i) { return to + i * stride; };
  store_chunk(dtype, count, stride == element_bytes(dtype), address, chunk);
}

}  // namespace attnkit::cuda
