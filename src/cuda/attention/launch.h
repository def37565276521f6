// What the host tells the attention kernels, and what it knows about each of them.
#pragma once

#include <span>

#include "cuda/attention/schedule.h"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {

// How one part of a cache row becomes 16-bit channels of a tile.
enum class Fetch : uint8_t {
  kNone,
  kCopy,      // 16-byte asynchronous copies
  kDecode,    // the same for its 8-bit codes, which are then decoded
  kNibbles,   // likewise for E2M1 codes
  kElements,  // element by element, for memory that is not aligned
};

// A stream's parts, in this order.
enum Part : uint8_t { kKeyMain, kKeyRope, kValues, kParts };

// For some of a row's keys: a score near their largest, in natural units, and the sum of exp(score - reference).
struct alignas(8) PartialTotal {
  float reference;
  float sum;
};

// A part's rows in 16-byte chunks, so that finding one takes two 32-bit products.
struct alignas(16) PartChunks {
  const uint4* first = nullptr;
  int page_stride = 0;
  int slot_stride = 0;
  int head_stride = 0;
  int count = 0;         // in a row; 0 if the part is not fetched in chunks
  int strip_stride = 8;  // a contiguous row counts as strips of 8 chunks
  uint8_t strip_shift = 3;
  Fetch fetch = Fetch::kNone;

  ATTNKIT_INLINE bool contiguous() const { return strip_shift == 3 && strip_stride == 8; }
};

struct Bytes {
  const char* start = nullptr;
  int64_t size = 0;
};

struct Launch {
  static constexpr int kMostLookups = 16;

  Schedule schedule;
  PartChunks chunks[2][kParts];
  Divisor by_page_size[2];
  Divisor by_block_size[2];
  bool finishes_tiles = false;  // some part is more than a copy
  bool streams_keys = false;    // few units read each key, so it will not be in the L2 cache
  bool has_holes = false;
  int stages = 0;

  // Scores are either plain dot products, with the scale folded into the exponential, or are modified one by one.
  bool modified = false;
  bool scores_by_position = false;  // only operators with one stream have such options
  float to_log2 = 0;                // from scores as they come
  float slack = 0;                  // how far a score may exceed its row's reference
  bool vector_out = false;          // `out` is 16-bit, and takes 16-byte stores

  float* partial_values = nullptr;         // [partial, block row, partial_width], not normalised; see store_partial
  PartialTotal* partial_totals = nullptr;  // [partial, block row]
  int partial_width = 0;

  AttentionProblem problem;

  // The small arrays that lead, one through the other, from a unit's number to its keys.
  Bytes lookups[kMostLookups];
  int lookup_count = 0;

  ATTNKIT_INLINE const RowPart& part(int stream, int which) const {
    const Stream& s = problem.streams[stream];
    return which == kKeyMain ? s.keys.main : which == kKeyRope ? s.keys.rope : s.values;
  }
};

// What a call may need that not every kernel has.
enum class Feature : uint8_t {
  kElements,
  kModifiedScores,
  kHoles,
  kGeneralLists,
  kOtherCodes,
  kFloat8Keys,
  kPlainKeys,
  kOddRotaryPart
};
using Features = uint32_t;
constexpr Features bit(Feature feature) { return 1U << static_cast<int>(feature); }

// For the first of some features that a kernel lacks.
constexpr std::string_view reason(Features lacking) {
  constexpr std::string_view kReasons[] = {
      "a cache is read element by element, as its rows are not aligned to 16 bytes or its format has no decoder",
      "the wgmma kernels take no softcap, ALiBi, mask, slot bias or request scale",
      "the wgmma kernels take no key_ranges, and no window beside q_positions",
      "the wgmma kernels take lists only of single latent rows",
      "the wgmma kernels take no quantised cache but float8 latents with a scale for 64 channels or more",
      "the wgmma kernel for this call takes no float8 keys",
      "the wgmma kernels need both streams to be float8, or neither",
      "the wgmma kernels need a rotary part of 64 channels, after a multiple of 64"};
  return kReasons[std::countr_zero(lacking)];
}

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
  Features takes = ~Features{};
};

// The mma.sync kernels for each 16-bit type, from narrowest to widest and then from fewest rows to most.
template <DType kType>
std::span<const Kernel> head_kernels();
template <DType kType>
std::span<const Kernel> latent_kernels();

void launch_planner(const Gpu& gpu, const Launch& launch, PlanEntry* plan);

// Merges split items and clears padding. `items` is the most that the batch can have.
void launch_merge(const Gpu& gpu, const Launch& launch, int64_t items);

// Rewrites queries that the kernels cannot load 16 bytes at a time, or that are int8, into `to`.
size_t clean_query_bytes(const AttentionProblem& problem);
void launch_clean_queries(const Gpu& gpu, AttentionProblem& problem, char* to);

}  // namespace attnkit::cuda
