// Replaces operator new, to count or refuse its calls. A sanitizer's own array forms would bypass the plain ones.
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace attnkit::test {
namespace {
std::atomic<int> count;
std::atomic<bool> refusing;
}  // namespace

int allocations() { return count; }
void refuse_allocations(bool refuse) { refusing = refuse; }

}  // namespace attnkit::test

void* operator new(size_t bytes, std::align_val_t alignment) {
  ++attnkit::test::count;
  if (attnkit::test::refusing) throw std::bad_alloc();
  const auto unit = static_cast<size_t>(alignment);
  if (void* memory = std::aligned_alloc(unit, (bytes / unit + 1) * unit)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes) { return operator new (bytes, std::align_val_t{alignof(std::max_align_t)}); }
void* operator new[](size_t bytes) { return operator new(bytes); }

void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
