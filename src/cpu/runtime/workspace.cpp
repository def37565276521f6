#include "cpu/runtime/workspace.h"

#include <pthread.h>

#include <mutex>
#include <utility>

namespace attnkit::cpu {

// A calling thread keeps its last allocation for its next call, because fresh pages fault in more slowly than a decode
// step runs.
constexpr size_t kMostKept = size_t{256} << 20;

Workspace::Allocation& Workspace::spare() {
  thread_local Allocation kept;
  return kept;
}

struct Workspace::Claims {
  std::mutex mutex;
  Claim* first = nullptr;

  bool add(Claim& claim) {
    // A forked child has none of its parent's other threads.
    [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { new (&claims) Claims; });
    const std::scoped_lock lock(mutex);
    for (const Claim* other = first; other; other = other->next) {
      if (std::less{}(claim.begin, other->end) && std::less{}(other->begin, claim.end)) return false;
    }
    claim.next = std::exchange(first, &claim);
    return true;
  }

  void remove(const Claim& claim) {
    const std::scoped_lock lock(mutex);
    Claim** link = &first;
    while (*link && *link != &claim) link = &(*link)->next;
    if (*link) *link = claim.next;
  }
};
constinit Workspace::Claims Workspace::claims;

Workspace::Workspace(const CpuCall& call, const WorkspaceLayout& layout) {
  const size_t bytes = layout.bytes();
  if (bytes == 0) return;
  base_ = call.supplied_workspace(bytes);
  if (base_) {
    claim_ = {base_, base_ + bytes};
    if (!claims.add(claim_)) call.fail("workspace", "is in use by a call that is still running");
  } else {
    // Taken, not borrowed: an Executor may run another call on this thread while this one waits.
    owned_ = std::exchange(spare(), {});
    if (owned_.bytes < bytes) {
      owned_.memory.reset();
      owned_ = {std::make_unique_for_overwrite<char[]>(bytes), bytes};
    }
    base_ = owned_.memory.get();
  }
  base_ = WorkspaceLayout::aligned(base_);
}

Workspace::~Workspace() {
  if (claim_.begin) claims.remove(claim_);
  if (owned_.memory && owned_.bytes <= kMostKept) spare() = std::move(owned_);
}

}  // namespace attnkit::cpu
