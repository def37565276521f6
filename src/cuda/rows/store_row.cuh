// Quantises rows and stores them in a cache of any layout and format, with the bytes that core/cache_format.h defines.
#pragma once

#include "core/cache_format.h"
#include "cuda/runtime/chunks.cuh"

namespace attnkit::cuda {

// Whether `count` channels from c lie side by side.
__device__ __forceinline__ bool within_strip(const RowPart& part, int c, int count) {
  return (c ^ (c + count - 1)) >> part.strip_shift == 0;
}

// The scales of `count` channels from c, which have one each or else share one.
__device__ __forceinline__ Chunk load_scales(const RowPart& part, Slot slot, int head, int c, int count) {
  if (part.group_shift == 0) {
    return load_strided(part.scales.at(slot.page, slot.offset, head, c), part.scales.stride[3], DType::kFloat32, count);
  }
  const float scale = part.scale(slot, head, c);
  return {{scale, scale, scale, scale, scale, scale, scale, scale}};
}

__device__ __forceinline__ Chunk load_offsets(const RowPart& part, int head, int c, int count) {
  if (!part.offsets) return {};
  return load_strided(part.offsets.at(head, c), part.offsets.stride[1], part.offsets.dtype, count);
}

// Stores the part's channels from `begin` to `end`, which must be all of them if the writer picks its scales.
// source(c, count) gives a Chunk of `count` (1 to 8) channels from c, then zeros.
//
// ggml's rule is not among those here. The whole warp calls this. Each run of `lanes` lanes, a power of two, has a row
// of its own, or no slot.
template <class Source>
__device__ __forceinline__ void store_channels(const RowPart& part, Slot slot, int head, int begin, int end, int lanes,
                                               const Source& source) {
  const int span = kChunk * lanes;
  const int group = 1 << part.group_shift;
  float picked = 0;
  for (int first = begin; first < end; first += span) {
    const int c = first + kChunk * static_cast<int>(threadIdx.x & (lanes - 1));
    const int count = min_of(end - c, kChunk);
    Chunk chunk{};
    if (part.writer_picks_scales() && (first & (group - 1)) == 0) {
      // A group that is wider than the lanes is read twice. Going backwards leaves this pass's chunk loaded.
      uint32_t largest = 0;  // magnitudes order as their bits do, with NaN above all
      for (int at = c + ((min_of(group, end - first) - 1) & -span); at >= c; at -= span) {
        if (at < end) chunk = source(at, min_of(end - at, kChunk));
#pragma unroll
        for (const float x : chunk.x)
          largest = x == x || part.spreads_nan ? max_of(largest, __float_as_uint(fabsf(x))) : largest;
      }
      for (int distance = min_of(span, group) / kChunk / 2; distance > 0; distance /= 2) {
        largest = max_of(largest, __shfl_xor_sync(~0U, largest, distance));
      }
      picked = part.pick_scale(__uint_as_float(largest));
      if (slot && count > 0 && (c & (group - 1)) == 0) part.store_scale(slot, head, c, picked);
    } else if (count > 0) {
      chunk = source(c, count);
    }
    if (!slot || count <= 0) continue;

    if (part.scaling == Scaling::kPowerOfTwo && picked < kInfinity) {
      const float inverse = __uint_as_float(0x7F000000 - __float_as_uint(picked));  // exact, so this equals dividing
#pragma unroll
      for (float& x : chunk.x) x *= inverse;
    } else if (part.scaling != Scaling::kNone) {
      Chunk scales{{picked, picked, picked, picked, picked, picked, picked, picked}};
      if (part.scaling == Scaling::kFixed) scales = load_scales(part, slot, head, c, count);
      const Chunk offsets = load_offsets(part, head, c, count);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk.x[i] = scales.x[i] == 0 ? 0.F : chunk.x[i] / scales.x[i] - offsets.x[i];
    }
    char* row = part.row(slot, head);
    const auto address = [&](int i) { return row + part.channel_offset(c + i); };
    if (part.nibbles == Nibbles::kNone) {
      store_chunk(part.codes.dtype, count, within_strip(part, c, kChunk), address, chunk);
      continue;
    }
    uint32_t nibbles = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) nibbles |= to_float4(chunk.x[i]) << 4 * i;
    *reinterpret_cast<uint32_t*>(address(0)) = nibbles;
  }
}

// One warp stores one part from floats that all its lanes can read, as in shared memory. No slot stores nothing.
__device__ __forceinline__ void store_part(const RowPart& part, Slot slot, int head, const float* channels) {
  store_channels(part, slot, head, 0, part.width, 32, [=](int c, int count) {
    return load_strided(reinterpret_cast<const char*>(channels + c), sizeof(float), DType::kFloat32, count);
  });
}

// Likewise for a whole row.
__device__ __forceinline__ void store_row(const CacheRows& cache, Slot slot, int head, const float* channels) {
#pragma unroll 1
  for (int rope = 0; rope < 2; ++rope) {
    store_part(rope ? cache.rope : cache.main, slot, head, channels + rope * cache.main.width);
  }
}

}  // namespace attnkit::cuda
