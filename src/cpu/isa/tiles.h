// AMX's instructions. They are assembly because GCC 12's intrinsics do not say what memory they touch, and take a
// tile's number only as a literal. tests/amx/ has a software model that stands in for this file.
#pragma once

#include "cpu/isa/vector.h"

namespace attnkit::cpu::ATTNKIT_ISA::tiles {

// A configuration is 64 bytes. One whose first byte is 0 releases the tiles, and is what released tiles report.
ATTNKIT_INLINE void configure(const void* from) { asm volatile("ldtilecfg (%0)" : : "r"(from) : "memory"); }
ATTNKIT_INLINE void read_configuration(void* to) { asm volatile("sttilecfg (%0)" : : "r"(to) : "memory"); }

template <int kTile>
ATTNKIT_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
ATTNKIT_INLINE void load(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_bytes), "i"(kTile) : "memory");
}

template <int kTile>
ATTNKIT_INLINE void store(void* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(row_bytes), "i"(kTile) : "memory");
}

// sums += left * right, for pairs of bfloat16 and for quads of signed bytes.
template <int kSums, int kLeft, int kRight>
ATTNKIT_INLINE void dot_pairs() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}
template <int kSums, int kLeft, int kRight>
ATTNKIT_INLINE void dot_bytes() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::tiles
