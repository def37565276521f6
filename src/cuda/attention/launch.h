// What the host tells the attention kernels, and what it knows about each of them.
#pragma once

#include <span>

#include "cuda/attention/schedule.h"
#include "cuda/gpu.h"

namespace attnkit::cuda {

// How one part of a cache row becomes 16-bit channels of a tile.
enum class Fetch : uint8_t {
  kNone,
  kCopy,      // 16-byte asynchronous copies
  kDecode,    // the same for its 8-bit codes, which are then decoded
  kElements,  // element by element, for memory that is not aligned
};

// A stream's parts, in this order.
enum Part : uint8_t { kKeyMain, kKeyRope, kValues, kParts };

// The largest score of some of a row's keys, in natural units, and the sum of exp(score - max).
struct alignas(8) PartialTotal {
  float max;
  float sum;
};

struct Launch {
  AttentionProblem problem;
  Schedule schedule;
  Fetch fetch[2][kParts] = {};
  bool finishes_tiles = false;  // some part is more than a copy
  int stages = 0;
  int tune = 0;

  // Scores are either plain dot products, with the scale folded into the exponential, or are modified one by one.
  bool modified = false;
  bool vector_out = false;  // `out` is 16-bit, and takes 16-byte stores

  float* partial_values = nullptr;         // [partial, block row, partial_width], not normalised
  PartialTotal* partial_totals = nullptr;  // [partial, block row]
  int partial_width = 0;

  ATTNKIT_INLINE const RowPart& part(int stream, int which) const {
    const Stream& s = problem.streams[stream];
    return which == kKeyMain ? s.keys.main : which == kKeyRope ? s.keys.rope : s.values;
  }
};

struct Kernel {
  const char* name;
  void (*entry)(Launch);
  int key_width;    // the widest that it takes
  int value_width;  // likewise
  bool own_values;  // its tiles have room for values that are not part of the keys
  int rows;         // of a block
  int threads;
  int most_blocks;      // on one multiprocessor
  int fixed_bytes;      // of shared memory, and then
  int stage_bytes = 0;  // for each stage
  int least_stages = 0;
  int most_stages = 0;
  bool persistent = false;  // a block overlaps one unit with the next, so it should get many
};

// The mma.sync kernels for each 16-bit type, from narrowest to widest and then from fewest rows to most.
template <DType kType>
std::span<const Kernel> narrow_kernels();
template <DType kType>
std::span<const Kernel> wide_kernels();

void launch_planner(const Gpu& gpu, const Launch& launch, PlanEntry* plan);

// Merges split items and clears padding. `items` is the most that the batch can have.
void launch_merge(const Gpu& gpu, const Launch& launch, int64_t items);

// Rewrites queries that the kernels cannot load 16 bytes at a time, or that are int8, into `to`.
size_t clean_query_bytes(const AttentionProblem& problem);
void launch_clean_queries(const Gpu& gpu, AttentionProblem& problem, char* to);

}  // namespace attnkit::cuda
