// The shapes that the mma.sync kernel is built in. Each fits 99 KB of shared memory with its fewest stages.
#pragma once

#include "cuda/attention/kernel.cuh"

namespace attnkit::cuda {

// Decode is bound by memory, so its blocks are small and many. Prefill is bound by reads of shared memory, so its warps
// take as many rows as their registers hold.
template <DType kType>
std::span<const Kernel> head_kernels() {
  static const Kernel kKernels[] = {
      mma_kernel<kType, TilingChoice{.key_width = 64, .value_width = 64, .channel_warps = 2, .blocks = 6}>("mma_16x64"),
      mma_kernel<kType, TilingChoice{.key_width = 64,
                                     .value_width = 64,
                                     .row_warps = 4,
                                     .row_tiles = 2,
                                     .keys = 64,
                                     .blocks = 2,
                                     .most_stages = 3}>("mma_128x64"),
      mma_kernel<kType, TilingChoice{.key_width = 128, .value_width = 128, .channel_warps = 2, .blocks = 4}>(
          "mma_16x128"),
      mma_kernel<kType, TilingChoice{.key_width = 128,
                                     .value_width = 128,
                                     .row_warps = 4,
                                     .row_tiles = 2,
                                     .parked_steps = 6,
                                     .blocks = 2,
                                     .most_stages = 3}>("mma_128x128"),
      mma_kernel<kType, TilingChoice{.key_width = 192, .value_width = 128, .channel_warps = 2, .blocks = 3}>(
          "mma_16x192"),
      mma_kernel<kType,
                 TilingChoice{.key_width = 192, .value_width = 128, .row_warps = 8, .keys = 64, .most_stages = 3}>(
          "mma_128x192"),
      mma_kernel<kType, TilingChoice{.key_width = 256, .value_width = 256, .channel_warps = 4, .blocks = 2}>(
          "mma_16x256"),
      mma_kernel<kType,
                 TilingChoice{
                     .key_width = 256, .value_width = 256, .row_warps = 8, .parked_steps = 4, .most_stages = 3}>(
          "mma_128x256"),
  };
  return kKernels;
}

template <DType kType>
std::span<const Kernel> latent_kernels() {
  static const Kernel kKernels[] = {
      mma_kernel<kType, TilingChoice{.key_width = 512,
                                     .value_width = 512,
                                     .own_values = false,
                                     .channel_warps = 4,
                                     .blocks = 2,
                                     .most_stages = 5}>("mma_16x512"),
      mma_kernel<kType,
                 TilingChoice{
                     .key_width = 512, .value_width = 512, .own_values = false, .row_warps = 2, .channel_warps = 4}>(
          "mma_32x512"),
      mma_kernel<kType, TilingChoice{.key_width = 512,
                                     .value_width = 512,
                                     .own_values = false,
                                     .row_warps = 4,
                                     .channel_warps = 2,
                                     .parked_steps = 1}>("mma_64x512"),
      mma_kernel<kType, TilingChoice{.key_width = 576,
                                     .value_width = 512,
                                     .own_values = false,
                                     .channel_warps = 4,
                                     .blocks = 2,
                                     .most_stages = 5}>("mma_16x576"),
      mma_kernel<kType,
                 TilingChoice{
                     .key_width = 576, .value_width = 512, .own_values = false, .row_warps = 2, .channel_warps = 4}>(
          "mma_32x576"),
      mma_kernel<kType, TilingChoice{.key_width = 576,
                                     .value_width = 512,
                                     .own_values = false,
                                     .row_warps = 4,
                                     .channel_warps = 2,
                                     .parked_steps = 1}>("mma_64x576"),
      mma_kernel<kType,
                 TilingChoice{
                     .key_width = 576, .value_width = 576, .row_warps = 2, .channel_warps = 4, .most_stages = 1}>(
          "mma_32x576_kv"),
  };
  return kKernels;
}

}  // namespace attnkit::cuda
