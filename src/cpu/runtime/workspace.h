#pragma once

#include <memory>

#include "core/backend.h"
#include "core/workspace.h"

namespace attnkit::cpu {

constexpr size_t kCacheLine = 64;

// Threads share no cache line.
using WorkspaceLayout = AlignedLayout<kCacheLine>;

// The caller's memory if it supplied any, else the heap's. Its contents are arbitrary.
class Workspace {
 public:
  Workspace(const CpuCall& call, const WorkspaceLayout& layout);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  template <class T>
  ATTNKIT_INLINE T* get(Region<T> region, size_t copy = 0) const {
    return region.in(base_, copy);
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
