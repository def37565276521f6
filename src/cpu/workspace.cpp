#include "cpu/workspace.h"

#include <utility>

namespace attnkit::cpu {

// A calling thread keeps its last allocation for its next call, because fresh pages fault in more slowly than a decode
// step runs.
constexpr size_t kMostKept = size_t{256} << 20;

Workspace::Allocation& Workspace::spare() {
  thread_local Allocation kept;
  return kept;
}

Workspace::Workspace(const CpuCall& call, const WorkspaceLayout& layout) {
  const size_t bytes = layout.bytes();
  if (bytes == 0) return;
  base_ = call.supplied_workspace(bytes);
  if (!base_) {
    // Taken, not borrowed: an Executor may run another call on this thread while this one waits.
    owned_ = std::exchange(spare(), {});
    if (owned_.bytes < bytes) {
      owned_.memory.reset();
      owned_ = {std::make_unique_for_overwrite<char[]>(bytes), bytes};
    }
    base_ = owned_.memory.get();
  }
  base_ += -reinterpret_cast<uintptr_t>(base_) % kCacheLine;
}

Workspace::~Workspace() {
  if (owned_.memory && owned_.bytes <= kMostKept) spare() = std::move(owned_);
}

}  // namespace attnkit::cpu
