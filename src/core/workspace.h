// Scratch memory for one call. A back end lays it out from shapes alone, reports the size, and only then takes it:
//
//   WorkspaceLayout layout;
//   const auto rows = layout.add<float>(width, threads);
//   if (stage == Stage::kDescribe) return {name, layout.bytes()};
//   float* mine = rows.in(memory, worker);
#pragma once

#include <cstddef>

#include "core/numeric.h"

namespace attnkit {

// Copies of an array of T.
template <class T>
struct Region {
  size_t offset = 0;
  size_t stride = 0;

  // An address only, if there is no memory yet.
  ATTNKIT_INLINE T* in(char* memory, size_t copy = 0) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory) + offset + copy * stride);
  }
};

// Each copy starts at a multiple of kAlignment.
template <size_t kAlignment>
class AlignedLayout {
 public:
  template <class T>
  Region<T> add(size_t count, size_t copies = 1) {
    const Region<T> region{used_, round_up(count * sizeof(T), kAlignment)};
    used_ += region.stride * copies;
    return region;
  }

  // With room to align the caller's memory.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment - 1; }
  static char* aligned(char* memory) { return memory + -reinterpret_cast<uintptr_t>(memory) % kAlignment; }

 private:
  size_t used_ = 0;
};

}  // namespace attnkit
