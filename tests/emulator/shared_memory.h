// A block's shared memory, and the asynchronous copies into it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "block.h"

namespace emulator {

// A block's limit on an H100.
constexpr int kMaxSharedBytes = 227 << 10;

// Fills memory with bits that are NaN in every float type, and far out of range as an index.
void poison(void* memory, size_t bytes);

void poison_static_shared();
// Gives the next block this much, poisoned.
void open_dynamic_shared(size_t bytes);
bool dynamic_shared_overran();
char* dynamic_shared();

uint32_t shared_address(const void* pointer, const Site& site);
// The inverse, for an access of `bytes`, which must be aligned and in bounds.
char* shared_pointer(uint32_t address, int bytes, const Site& site);

// A copy poisons its destination at once and lands only when its thread waits for it, so that touching the destination
// at any time in between shows. A null source writes zeros.
void start_copy(uint32_t to, const void* from, int bytes, const Site& site);
void commit_copies();
void wait_copies(int pending_groups);
// For a thread that starts.
void forget_copies();

}  // namespace emulator
