#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace attnkit::fuzz {
namespace {

// Each buffer has a cell of address space, which starts with its guard. The last cell is scratch.
constexpr size_t kCells = 160, kCellBytes = size_t{32} << 20, kGuardBytes = size_t{1} << 20;
constexpr size_t kMappedBytes = kCells * kCellBytes + kGuardBytes;

[[noreturn]] void fail_at(const char* problem, size_t buffer, size_t byte) {
  throw Fault(problem + (" byte " + std::to_string(byte) + " of buffer " + std::to_string(buffer)));
}

}  // namespace

Memory& Memory::get() {
  thread_local Memory memory;
  return memory;
}

Memory::Memory()
    : base_(static_cast<char*>(mmap(nullptr, kMappedBytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0))) {
  require(base_ != MAP_FAILED, "no address space for the buffers");
  for (size_t cell = 0; cell < kCells; ++cell) {
    require(mprotect(base_ + cell * kCellBytes + kGuardBytes, kCellBytes - kGuardBytes, PROT_READ | PROT_WRITE) == 0,
            "no memory for the buffers");
  }
}

Memory::~Memory() { munmap(base_, kMappedBytes); }

char* Memory::allocate(size_t bytes, bool at_start, bool poisonable) {
  if (buffers_.size() >= kCells - 1 || bytes > kCellBytes - kGuardBytes) throw TooLarge();
  char* data = base_ + buffers_.size() * kCellBytes + (at_start ? kGuardBytes : kCellBytes - bytes);
  buffers_.push_back({data, poisonable, std::vector<char>(bytes), std::vector<uint8_t>(bytes)});
  return data;
}

char* Memory::scratch(size_t bytes) {
  require(bytes <= kCellBytes - kGuardBytes, "a small call asks for a vast workspace");
  return static_cast<char*>(std::memset(base_ + kCells * kCellBytes - bytes, 0xFF, bytes));
}

bool Memory::holds(const char* at, size_t bytes) const {
  const size_t cell = static_cast<size_t>(at - base_) / kCellBytes;
  if (cell >= buffers_.size()) return false;
  const Buffer& buffer = buffers_[cell];
  return at >= buffer.data && at - buffer.data + bytes <= buffer.saved.size();
}

void Memory::remember() {
  for (Buffer& buffer : buffers_) {
    std::copy_n(buffer.data, buffer.saved.size(), buffer.saved.begin());
    std::fill(buffer.marks.begin(), buffer.marks.end(), 0);
  }
}

Memory::Buffer& Memory::mark(const char* at, size_t bytes, int marks) {
  require(holds(at, bytes), "accepted a call that reaches outside its buffers");
  Buffer& buffer = buffers_[(at - base_) / kCellBytes];
  for (size_t i = 0; i < bytes; ++i) buffer.marks[at - buffer.data + i] |= marks;
  return buffer;
}

const char* Memory::read(const char* at, size_t bytes) {
  const Buffer& buffer = mark(at, bytes, kRead);
  return &buffer.saved[at - buffer.data];
}

void Memory::account_for(const char* at, size_t bytes, bool determined) {
  mark(at, bytes, kWritten | (determined ? kDetermined : 0));
}

void Memory::require_rest_unchanged() const {
  for (const Buffer& buffer : buffers_) {
    if (std::equal(buffer.saved.begin(), buffer.saved.end(), buffer.data)) continue;
    for (size_t i = 0; i < buffer.saved.size(); ++i) {
      if (buffer.data[i] != buffer.saved[i] && !(buffer.marks[i] & kWritten)) {
        fail_at("had no reason to write", &buffer - buffers_.data(), i);
      }
    }
  }
}

void Memory::rewind_and_poison() {
  for (Buffer& buffer : buffers_) {
    std::swap_ranges(buffer.saved.begin(), buffer.saved.end(), buffer.data);
    char* data = buffer.data;
    if (!buffer.poisonable) continue;
    for (const uint8_t marks : buffer.marks) *data++ |= marks & kRead ? 0 : 0xFF;
  }
}

void Memory::require_same_results() const {
  for (const Buffer& buffer : buffers_) {
    for (size_t i = 0; i < buffer.saved.size(); ++i) {
      if (buffer.marks[i] & kDetermined && buffer.data[i] != buffer.saved[i]) {
        fail_at("other threads, or NaN in unused memory, changed", &buffer - buffers_.data(), i);
      }
    }
  }
}

}  // namespace attnkit::fuzz
