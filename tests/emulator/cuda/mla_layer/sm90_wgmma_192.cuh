// The host twin of src/cuda/mla_layer/sm90_wgmma_192.cuh, which documents this function.
#pragma once

#include "cuda/runtime/sm90_ptx.cuh"

namespace attnkit::cuda::ptx {

template <DType kType, class Sum>
void wgmma_192(Sum (&d)[24][4], uint64_t a, uint64_t b) {
  ProductQueue::own().open.emplace_back([&d, a, b] {
    const int thread = emulator::thread_rank() % 128;
    const int lane = thread % 32;
    uint32_t own[4];
    load_matrices(own, matrix_chunk(a, thread / 32 * 16 + lane % 16, lane / 16 * 8));
    for (int j = 0; j < 24; j += 2) {
      uint32_t r[4];
      load_matrices(r, matrix_chunk(b, 8 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8));
      if constexpr (kType == DType::kInt8) {
        mma_int8(d[j], own, r[0], r[1]);
        mma_int8(d[j + 1], own, r[2], r[3]);
      } else {
        mma<kType>(d[j], own, r[0], r[1]);
        mma<kType>(d[j + 1], own, r[2], r[3]);
      }
    }
  });
}

}  // namespace attnkit::cuda::ptx
