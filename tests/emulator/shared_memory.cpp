#include "shared_memory.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "counters.h"

// shared_memory.ld gathers every __shared__ variable between these.
extern "C" char emulator_static_shared_begin[], emulator_static_shared_end[];

namespace emulator {
namespace {

constexpr uint32_t kPoison = 0x7FFF7FFF;
constexpr size_t kCanaryBytes = 4096;
// Shared addresses of dynamic memory start here, and those of static memory there.
constexpr uint32_t kDynamicBase = 1 << 10;
constexpr uint32_t kStaticBase = 1 << 20;

alignas(1024) char dynamic_memory[kMaxSharedBytes + kCanaryBytes];
size_t dynamic_bytes = 0;

struct Copy {
  char* to;
  int bytes;
  int group;
  char data[16];
};

struct CopyQueue {
  std::vector<Copy> copies;
  int committed_groups = 0;
};

std::array<CopyQueue, kMaxThreads> queues;

size_t static_bytes() { return emulator_static_shared_end - emulator_static_shared_begin; }

}  // namespace

// Not sanitized, as it also covers the red zones between variables.
__attribute__((no_sanitize_address)) void poison(void* memory, size_t bytes) {
  auto* words = static_cast<uint32_t*>(memory);
  for (size_t i = 0; i < (bytes + 3) / 4; ++i) words[i] = kPoison;
}

void poison_static_shared() { poison(emulator_static_shared_begin, static_bytes()); }

void open_dynamic_shared(size_t bytes) {
  poison(dynamic_memory, bytes + kCanaryBytes);
  if (bytes == dynamic_bytes && bytes > 0) return;
  dynamic_bytes = bytes;
  ASAN_UNPOISON_MEMORY_REGION(dynamic_memory, bytes);
  ASAN_POISON_MEMORY_REGION(dynamic_memory + bytes, sizeof dynamic_memory - bytes);
}

__attribute__((no_sanitize_address)) bool dynamic_shared_overran() {
  const auto* words = reinterpret_cast<const uint32_t*>(dynamic_memory) + (dynamic_bytes + 3) / 4;
  uint32_t changed = 0;
  for (size_t i = 0; i < kCanaryBytes / 4; ++i) changed |= words[i] ^ kPoison;
  return changed != 0;
}

char* dynamic_shared() { return dynamic_memory; }

uint32_t shared_address(const void* pointer, const Site& site) {
  const auto offset_from = [&](const char* base) {
    return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(base);
  };
  if (offset_from(dynamic_memory) < sizeof dynamic_memory) return kDynamicBase + offset_from(dynamic_memory);
  const uintptr_t offset = offset_from(emulator_static_shared_begin);
  if (offset > static_bytes()) fault(site, "the pointer is not into shared memory");
  return kStaticBase + offset;
}

char* shared_pointer(uint32_t address, int bytes, const Site& site) {
  if (address & (bytes - 1)) fault(site, "misaligned shared address");
  const bool is_static = address >= kStaticBase;
  const size_t offset = address - (is_static ? kStaticBase : kDynamicBase);
  if (offset + bytes > (is_static ? static_bytes() : dynamic_bytes)) fault(site, "shared address out of bounds");
  return (is_static ? emulator_static_shared_begin : dynamic_memory) + offset;
}

void start_copy(uint32_t to, const void* from, int bytes, const Site& site) {
  if (reinterpret_cast<uintptr_t>(from) & (bytes - 1)) fault(site, "misaligned source of an asynchronous copy");
  CopyQueue& queue = queues[thread_rank()];
  Copy& copy = queue.copies.emplace_back(Copy{shared_pointer(to, bytes, site), bytes, queue.committed_groups});
  if (from) memcpy(copy.data, from, bytes);
  poison(copy.to, bytes);
}

void commit_copies() {
  counters.copy_groups = std::max(counters.copy_groups, ++queues[thread_rank()].committed_groups);
}

void wait_copies(int pending_groups) {
  CopyQueue& queue = queues[thread_rank()];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed_groups - pending_groups; ++copy) {
    memcpy(copy->to, copy->data, copy->bytes);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

void forget_copies() {
  queues[thread_rank()].copies.clear();
  queues[thread_rank()].committed_groups = 0;
}

}  // namespace emulator
