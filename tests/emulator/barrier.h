// Hopper's barrier in shared memory, whose round ends when all have arrived and all announced bytes have landed.
#pragma once

#include <cstdint>
#include <string>

#include "block.h"

namespace emulator {

class SharedBarrier {
 public:
  void init(int arrivals, const Site& site);
  // `bytes` more must land before the round ends.
  void arrive(int bytes, const Site& site);
  void land(int bytes, const Site& site);
  void wait(int round, const Site& site) const;

  // Ends a block's use of its barriers. Returns what it left undone, or nothing.
  static std::string close_all();

 private:
  void update(int arrivals, int bytes, const Site& site);
  std::string describe_bytes() const;

  int64_t expected_ : 12;
  int64_t missing_ : 12;
  int64_t bytes_ : 21;  // announced, less those that have landed
  int64_t rounds_ : 19;
};

static_assert(sizeof(SharedBarrier) == 8);

}  // namespace emulator
