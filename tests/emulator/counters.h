// How deep into the kernels a test has gone.
#pragma once

#include <cstdint>
#include <set>

namespace emulator {

struct Counters {
  int barrier_rounds = 0;   // the most that every one of a block's barriers in shared memory has completed
  int copy_groups = 0;      // the most that one thread has committed: a stage of a ring each
  int64_t rescales = 0;     // of a softmax's sums so far, by a lane
  std::set<int> tile_rows;  // of the tiles that the tensor memory accelerator has copied
};

inline Counters counters;

}  // namespace emulator
