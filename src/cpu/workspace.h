// Scratch memory for one call. An operator lays it out from shapes alone, reports the size, and only then takes it:
//
//   WorkspaceLayout layout;
//   const auto rows = layout.add<float>(width, threads);
//   if (stage == Stage::kDescribe) return {name, layout.bytes()};
//   const Workspace workspace(call, layout);
//   float* mine = workspace.get(rows, worker);
#pragma once

#include <memory>

#include "core/backend.h"
#include "core/numeric.h"

namespace attnkit::cpu {

constexpr size_t kCacheLine = 64;

// Copies of an array of T, each on cache lines of its own.
template <class T>
struct Region {
  size_t offset = 0;
  size_t stride = 0;
};

class WorkspaceLayout {
 public:
  template <class T>
  Region<T> add(size_t count, size_t copies = 1) {
    const Region<T> region{used_, round_up(count * sizeof(T), kCacheLine)};
    used_ += region.stride * copies;
    return region;
  }

  // With room to align the caller's memory.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kCacheLine - 1; }

 private:
  size_t used_ = 0;
};

// The caller's memory if it supplied any, else the heap's. Its contents are arbitrary.
class Workspace {
 public:
  Workspace(const CpuCall& call, const WorkspaceLayout& layout);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  template <class T>
  ATTNKIT_INLINE T* get(Region<T> region, size_t copy = 0) const {
    return reinterpret_cast<T*>(base_ + region.offset + copy * region.stride);
  }

 private:
  struct Allocation {
    std::unique_ptr<char[]> memory;
    size_t bytes = 0;
  };
  static Allocation& spare();

  // The callers' workspaces that are in use form a list, since sharing one would silently corrupt both results.
  struct Claim {
    const char* begin = nullptr;
    const char* end = nullptr;
    Claim* next = nullptr;
  };
  struct Claims;
  static Claims claims;

  Claim claim_;
  Allocation owned_;
  char* base_ = nullptr;
};

}  // namespace attnkit::cpu
