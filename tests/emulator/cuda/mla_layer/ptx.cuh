// The host twin of src/cuda/mla_layer/ptx.cuh, which documents these functions.
#pragma once

#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda::ptx {

inline uint4 load_once(const void* from, bool valid) { return valid ? *static_cast<const uint4*>(from) : uint4{}; }

// The ends are read, so that AddressSanitizer sees a span that leaves its tensor.
inline void prefetch_span(const void* address, int bytes, EMULATOR_SITE) {
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16 != 0) emulator::fault(site, "misaligned bulk prefetch");
  for (const int at : {0, bytes - 1}) static_cast<const volatile char*>(address)[at];
}

}  // namespace attnkit::cuda::ptx
