// CUDA's barriers and warp-level functions.
#pragma once

#include <cstring>
#include <type_traits>

#include "block.h"

namespace emulator {

inline int lane_id() { return thread_rank() % warpSize; }

// The bits of `source`'s value, or poison if that lane takes no part.
uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source, const Site& site);

template <class T>
uint64_t bits_of(T value) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
auto shuffle(uint32_t mask, T value, int source, const Site& site) {
  auto promoted = +value;
  const uint64_t bits = shuffle_bits(mask, bits_of(promoted), source, site);
  memcpy(&promoted, &bits, sizeof promoted);
  return promoted;
}

// The lanes that hold the same bits as this one.
uint32_t match_bits(uint32_t mask, uint64_t bits, const Site& site);

// Folds the lanes' values, and gives each the result.
template <class T, class Combine>
T reduce(uint32_t mask, T value, Combine /*combine*/, const Site& site) {
  static_assert(std::is_integral_v<T> && sizeof(T) == 4);
  const WarpOperation fold = [](void* const* values, uint32_t lanes) {
    T all = *static_cast<T*>(values[std::countr_zero(lanes)]);
    for_each_lane(lanes & (lanes - 1), [&](int lane) { all = Combine()(all, *static_cast<T*>(values[lane])); });
    for_each_lane(lanes, [&](int lane) { *static_cast<T*>(values[lane]) = all; });
  };
  converge(mask, fold, &value, site);
  return value;
}

}  // namespace emulator

// NOLINTBEGIN
#define EMULATOR_SITE const emulator::Site& site = emulator::Site()

inline void __syncthreads(EMULATOR_SITE) { emulator::arrive({}, site); }
inline int __syncthreads_count(int vote, EMULATOR_SITE) { return emulator::arrive({.vote = vote != 0}, site).yes; }
inline int __syncthreads_or(int vote, EMULATOR_SITE) { return __syncthreads_count(vote, site) > 0; }
inline int __syncthreads_and(int vote, EMULATOR_SITE) { return emulator::arrive({.vote = vote != 0}, site).no == 0; }
inline void __nanosleep(unsigned, EMULATOR_SITE) { emulator::yield(site); }
[[noreturn]] inline void __trap(EMULATOR_SITE) { emulator::fault(site, "trap"); }
void __syncwarp(unsigned mask = emulator::kAllLanes, EMULATOR_SITE);

template <class T>
auto __shfl_sync(unsigned mask, T value, int source, int width = warpSize, EMULATOR_SITE) {
  return emulator::shuffle(mask, value, (emulator::lane_id() & -width) | (source & (width - 1)), site);
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, EMULATOR_SITE) {
  const int lane = emulator::lane_id();
  const int source = lane ^ (flip & 31);
  return emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, site);
}
template <class T>
auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize, EMULATOR_SITE) {
  const int lane = emulator::lane_id();
  const int source = lane - static_cast<int>(delta & 31);
  return emulator::shuffle(mask, value, source >= (lane & -width) ? source : lane, site);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize, EMULATOR_SITE) {
  const int lane = emulator::lane_id();
  const int source = lane + static_cast<int>(delta & 31);
  return emulator::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, site);
}

#define EMULATOR_REDUCTION(name, expression)                          \
  template <class T>                                                  \
  T __reduce_##name##_sync(unsigned mask, T value, EMULATOR_SITE) {   \
    return emulator::reduce(                                          \
        mask, value, [](T a, T b) -> T { return expression; }, site); \
  }
EMULATOR_REDUCTION(add, 0U + a + b)
EMULATOR_REDUCTION(min, b < a ? b : a)
EMULATOR_REDUCTION(max, a < b ? b : a)
EMULATOR_REDUCTION(and, (a & b))
EMULATOR_REDUCTION(or, a | b)
EMULATOR_REDUCTION(xor, a ^ b)
#undef EMULATOR_REDUCTION

inline unsigned __ballot_sync(unsigned mask, int vote, EMULATOR_SITE) {
  return __reduce_or_sync(mask, vote ? 1U << emulator::lane_id() : 0U, site);
}
inline int __any_sync(unsigned mask, int vote, EMULATOR_SITE) { return __ballot_sync(mask, vote, site) != 0; }
inline int __all_sync(unsigned mask, int vote, EMULATOR_SITE) { return __ballot_sync(mask, !vote, site) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value, EMULATOR_SITE) {
  return emulator::match_bits(mask, emulator::bits_of(value), site);
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* same, EMULATOR_SITE) {
  const unsigned matching = __match_any_sync(mask, value, site);
  *same = matching == __ballot_sync(mask, 1, site);
  return *same ? mask : 0;
}

// Lanes never run in step here, which CUDA allows.
inline unsigned __activemask() { return 1U << emulator::lane_id(); }
// NOLINTEND
