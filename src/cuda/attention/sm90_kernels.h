// The wgmma kernels. Each takes only its own widths.
#pragma once

#include "cuda/attention/launch.h"

namespace attnkit::cuda::sm90 {

// Keys and values apart, unquantised.
std::span<const Kernel> prefill_kernels(DType type);

// Values that are the keys' first 512 channels. With `decodes`, every stream's main part is 8-bit; without, none is.
std::span<const Kernel> latent_kernels(DType type, bool decodes);

template <class State>
Kernel hopper_kernel(const char* name, void (*entry)(Launch), int key_width, int value_width, bool own_values, int rows,
                     int threads, Features takes) {
  static_assert(sizeof(State) <= 227 << 10);
  return {.name = name,
          .entry = entry,
          .key_width = key_width,
          .value_width = value_width,
          .own_values = own_values,
          .rows = rows,
          .threads = threads,
          .most_blocks = 1,
          .fixed_bytes = sizeof(State),
          .persistent = true,
          .takes = takes};
}

}  // namespace attnkit::cuda::sm90
