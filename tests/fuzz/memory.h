// The memory of one call. Each buffer lies against a guard page, and each byte has a record of what the reference made
// of it, which shows a stray write and lets every byte that should not matter be poisoned.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace attnkit::fuzz {

// The library broke its contract.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A call was drawn that does not fit, which says nothing of the library.
struct TooLarge : std::exception {};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Fault(otherwise);
}

class Memory {
 public:
  // The calling thread's.
  static Memory& get();
  Memory();
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  void clear() { buffers_.clear(); }
  // Starts or ends at a guard page. Operators check every length and index, so those buffers are never poisoned.
  char* allocate(size_t bytes, bool at_start, bool poisonable);
  // Ends at a guard page, has every bit set, and is not watched.
  char* scratch(size_t bytes);
  bool holds(const char* at, size_t bytes) const;

  // Takes the present contents for those before the call.
  void remember();
  // Bytes as they were before the call, on which the result depends.
  const char* read(const char* at, size_t bytes);
  // The call had to write these bytes. If they are not `determined`, two calls may differ in them.
  void account_for(const char* at, size_t bytes, bool determined = true);
  void require_rest_unchanged() const;

  // Sets the results aside and restores what was there before, but with every bit set in bytes that were not read.
  void rewind_and_poison();
  void require_same_results() const;

 private:
  enum Mark : uint8_t { kRead = 1, kWritten = 2, kDetermined = 4 };
  struct Buffer {
    char* data = nullptr;
    bool poisonable = false;
    std::vector<char> saved;
    std::vector<uint8_t> marks;
  };

  Buffer& mark(const char* at, size_t bytes, int marks);

  char* base_;
  std::vector<Buffer> buffers_;
};

}  // namespace attnkit::fuzz
