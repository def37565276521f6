// The host twin of src/cuda/runtime/ptx.cuh, which documents these functions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <string_view>

#include "attnkit/tensor.h"
#include "core/numeric.h"
#include "counters.h"
#include "shared_memory.h"
#include "tensor_cores.h"

namespace attnkit::cuda::ptx {

inline char* dynamic_shared() { return emulator::dynamic_shared(); }

inline uint32_t shared_address(const void* pointer, EMULATOR_SITE) { return emulator::shared_address(pointer, site); }

inline int thread_index() { return static_cast<int>(threadIdx.x); }

// ---- Asynchronous copies from global to shared memory

template <int kBytes = 16>
void copy_async(uint32_t to, const void* from, bool valid = true, EMULATOR_SITE) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if (valid && !from) emulator::fault(site, "asynchronous copy from a null pointer");
  emulator::start_copy(to, valid ? from : nullptr, kBytes, site);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

inline void prefetch_l2(const void* /*address*/) {}

// ---- Tensor cores

inline void load_matrices(uint32_t (&r)[4], uint32_t row, EMULATOR_SITE) {
  emulator::load_matrices(r, 4, false, row, site);
}

inline void load_matrices_transposed(uint32_t (&r)[4], uint32_t row, EMULATOR_SITE) {
  emulator::load_matrices(r, 4, true, row, site);
}

template <DType kType>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, EMULATOR_SITE) {
  static_assert(kType == DType::kBFloat16 || kType == DType::kFloat16);
  emulator::multiply(kType, d, a, b0, b1, site);
}

inline void mma_int8(int32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, EMULATOR_SITE) {
  emulator::multiply(DType::kInt8, d, a, b0, b1, site);
}

// ---- Arithmetic

inline int64_t wide_product(int a, int b, int64_t c = 0) { return int64_t{a} * b + c; }

// Softmax::raise finds its factor for the earlier sums here. Before the first key there are none, and x is -inf.
inline float exp2(float x, const char* caller = __builtin_FUNCTION()) {
  if (x < -126) return 0;
  if (caller[0] == 'r' && std::string_view(caller).starts_with("raise")) ++emulator::counters.rescales;
  return exp2f(x);
}

inline float log2(float x) { return log2f(x); }

template <DType kType>
uint32_t make_pair(float low, float high) {
  const auto narrow = [](float x) -> uint32_t {
    if (x != x) return 0x7FFF;
    return kType == DType::kBFloat16 ? to_bfloat16(x) : to_float16(x);
  };
  return narrow(low) | narrow(high) << 16;
}

template <DType kType>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto widen = [&](uint32_t pair) -> double {
      return kType == DType::kBFloat16 ? from_bfloat16(pair >> shift) : from_float16(pair >> shift);
    };
    // An inexact float32 is made odd, so that rounding it again equals rounding once.
    const double sum = widen(a) * widen(b) + widen(c);
    const auto rounded = static_cast<float>(sum);
    if (rounded == sum || !isfinite(rounded)) return rounded;
    return bits_as<float>((bits_as<uint32_t>(rounded) - (fabs(rounded) > fabs(sum) ? 1 : 0)) | 1);
  };
  return make_pair<kType>(half(0), half(16));
}

inline uint32_t float8_pair_to_float16(uint32_t codes) {
  return make_pair<DType::kFloat16>(from_float8(codes), from_float8(codes >> 8));
}

inline uint2 float8_quad_to_float16(uint32_t codes) {
  return make_uint2(float8_pair_to_float16(codes), float8_pair_to_float16(codes >> 16));
}

inline uint32_t make_float8_pair(float low, float high) { return to_float8(low) | uint32_t{to_float8(high)} << 8; }

// ---- Synchronisation

inline void sync_threads(int id, int threads, EMULATOR_SITE) { emulator::arrive({id, threads}, site); }

inline void arrive_threads(int id, int threads, EMULATOR_SITE) { emulator::arrive({id, threads, false}, site); }

inline void wait_for_previous_kernel() {}

inline void let_next_kernel_start() {}

}  // namespace attnkit::cuda::ptx
