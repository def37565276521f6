// Replaces operator new, to count its calls. The array and nothrow forms call these.
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace attnkit::test {
namespace {
std::atomic<int> count;
}

int allocations() { return count; }

}  // namespace attnkit::test

void* operator new(size_t bytes, std::align_val_t alignment) {
  ++attnkit::test::count;
  const auto unit = static_cast<size_t>(alignment);
  if (void* memory = std::aligned_alloc(unit, (bytes / unit + 1) * unit)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes) { return operator new (bytes, std::align_val_t{alignof(std::max_align_t)}); }

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
