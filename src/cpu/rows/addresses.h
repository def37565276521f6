// The addresses of a run of slots, for the tiles of attention and of the indexer.
#pragma once

#include "cpu/isa/simd.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kAddresses = kVectorBytes / 8;

// Writes addresses that are a stride apart, a vector at a time, so up to kAddresses - 1 more than asked.
class Steps {
 public:
  ATTNKIT_INLINE explicit Steps(int64_t stride) : leap_(stride * kAddresses) {
    for (int i = 0; i < kAddresses; ++i) offsets_[i] = i;
    offsets_ *= static_cast<uint64_t>(stride);
  }

  ATTNKIT_INLINE void write(const char** to, const char* first, int count) const {
    Longs addresses = offsets_ + bits_as<uint64_t>(first);
    for (int i = 0; i < count; i += kAddresses, addresses += leap_) store_as(to + i, addresses);
  }

 private:
  Longs offsets_{};
  uint64_t leap_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
