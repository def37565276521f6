// Scores keys on the tensor cores. In decode this is bound by reading the keys, and in prefill by arithmetic.
//
// A warp holds one list's heads in registers for as long as its block lives, and keys stream through shared memory.
// Up to four lists of a request share a block and its keys; with fewer, the warps divide the keys instead.
#include "cuda/index/heads.cuh"

namespace attnkit::cuda {
namespace {

using namespace indexer;  // NOLINT(google-build-using-namespace)

constexpr int kWindowStages = 8;             // whose slots are looked up together
constexpr int kBlocksPerMultiprocessor = 2;  // all that the registers allow
// A block's keys repay loading q, but are few enough to balance requests of different lengths.
constexpr int kLeastBlockKeys = 256;
constexpr int kMostBlockKeys = 2048;
constexpr int kMostBlocks = 4096;

// Where the keys of the stages in flight lie. Scales are needed until a stage is scored, which may be a window later.
struct Windows {
  const char* rows[kWindowStages][kStageKeys];
  float scales[2 * kWindowStages][kStageKeys];
};

__device__ __forceinline__ Windows& windows() { return *reinterpret_cast<Windows*>(ptx::dynamic_shared()); }

template <class T>
constexpr int kSharedBytes = sizeof(Windows) + T::kStages* T::kStageBytes;

// A warp finds its tiles of a window. A key without a slot becomes zeros with a scale of NaN, and so ranks last.
__device__ __forceinline__ void look_up(const Stream& stream, const KeySpan& span, const SearchedKeys& searched,
                                        unsigned first_stage) {
  const RowPart& part = stream.keys.main;
  const int key = ptx::thread_index() / 32 * kTileKeys + ptx::thread_index() % kTileKeys;
  const int odd = ptx::thread_index() / kTileKeys % 2;
  Slot slots[kWindowStages / 2];
#pragma unroll
  for (int i = 0; i < kWindowStages / 2; ++i) {
    const int place = static_cast<int>(first_stage + 2 * i + odd) * kStageKeys + key;
    slots[i] = stream.locate(span, searched.position(min_of(searched.entries.begin + place, searched.entries.end - 1)));
  }
#pragma unroll
  for (int i = 0; i < kWindowStages / 2; ++i) {
    const Slot slot = slots[i];
    windows().rows[2 * i + odd][key] = slot ? part.row(slot, 0) : nullptr;
    float* scale = &windows().scales[first_stage % (2 * kWindowStages) + 2 * i + odd][key];
    if (!slot || !part.scales) {
      *scale = slot ? part.uniform_scale : bits_as<float>(~0U);  // NaN as exponents too
    } else {
      ptx::copy_async<4>(ptx::shared_address(scale), part.scales.at(slot.page, slot.offset));
    }
  }
  __syncwarp();
}

// A lane copies one chunk of several neighbouring keys in its warp's tile.
template <class T>
class TileLoader {
 public:
  __device__ __forceinline__ explicit TileLoader(const RowPart& part)
      : part_(part),
        first_key_(static_cast<int>(threadIdx.x / T::kChunks * kKeys)),
        chunk_(static_cast<int>(threadIdx.x % T::kChunks)),
        offset_(part.channel_offset(channel())) {}

  __device__ __forceinline__ void load(unsigned stage, bool aligned, char* memory) const {
    const char* const* rows = &windows().rows[stage % kWindowStages][first_key_];
    if (!aligned) return gather(rows, memory);
    const char* own[kKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) own[i] = rows[i];
    const uint32_t to = ptx::shared_address(memory);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const auto from = reinterpret_cast<intptr_t>(own[i]) + offset_;
      ptx::copy_async(to + T::chunk(first_key_ + i, chunk_), reinterpret_cast<const void*>(from),
                      own[i] && channel() < part_.width);
    }
  }

 private:
  static constexpr int kKeys = kTileKeys * T::kChunks / 32;

  __device__ __forceinline__ int channel() const { return chunk_ * T::kChunkChannels; }

  __device__ __forceinline__ void gather(const char* const* rows, char* memory) const {
    using Element = typename T::Element;
#pragma unroll 1
    for (int i = 0; i < kKeys; ++i) {
      const char* row = rows[i];
      auto* to = reinterpret_cast<Element*>(memory + T::chunk(first_key_ + i, chunk_));
#pragma unroll 4
      for (int j = 0; j < T::kChunkChannels / T::kElementChannels; ++j) {
        const int c = channel() + j * T::kElementChannels;
        to[j] = row && c < part_.width ? *reinterpret_cast<const Element*>(row + part_.channel_offset(c)) : 0;
      }
    }
  }

  const RowPart& part_;
  const int first_key_;
  const int chunk_;
  const int64_t offset_;
};

// The rows that share a block, and the keys that it scores for them.
struct Share {
  int rows = 0;
  Range entries;
};

__device__ __forceinline__ Range scored(const IndexProblem& problem, const IndexBatch& batch, int row) {
  return problem.needs_scores(batch.queries[row]) ? batch.searched[row].entries : Range{};
}

// Every row has blocks, but only those of each fourth list of a request, and of the batch's first row, do any work.
// Tokens that list the blocks to search share nothing.
__device__ __forceinline__ Share find_share(const IndexProblem& problem, const IndexBatch& batch, int even_splits) {
  const int row = static_cast<int>(blockIdx.x);
  const IndexQuery& leader = batch.queries[row];
  const int turn = (leader.list + (problem.keys.indices ? 0 : leader.index * problem.lists_per_token())) % kWarps;
  if (turn != 0 && row != 0) return {};
  Share share;
  Range& all = share.entries;
  for (const int most = min_of(kWarps - turn, batch.rows - row); share.rows < most; ++share.rows) {
    const IndexQuery& query = batch.queries[row + share.rows];
    if (query.keys.request != leader.keys.request || (problem.keys.indices && query.index != leader.index)) break;
    all = hull(all, scored(problem, batch, row + share.rows));
  }
  if (all.size() == 0) return {};
  const int wanted = clamp_to(ceil_div(all.size(), even_splits), kLeastBlockKeys, kMostBlockKeys);
  const int keys = round_up(max_of(wanted, ceil_div(all.size(), static_cast<int>(gridDim.y))), kStageKeys);
  const int skipped = static_cast<int>(blockIdx.y) * keys;
  if (skipped >= all.size()) return {};
  return {share.rows, {all.begin + skipped, all.begin + min_of(skipped + keys, all.size())}};
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerMultiprocessor)
    rank_kernel(IndexProblem problem, IndexBatch batch, int even_splits, bool aligned) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const Share share = find_share(problem, batch, even_splits);
  if (share.rows == 0) return;

  const int warp = ptx::thread_index() / 32;
  const int lane = ptx::thread_index() % 32;
  const int tokens = share.rows == 3 ? 4 : share.rows;  // and so, the tiles of each stage that a warp scores
  const int first_key = warp / tokens * tokens * kTileKeys;
  const bool has_token = warp % tokens < share.rows;
  const int row = static_cast<int>(blockIdx.x) + (has_token ? warp % tokens : 0);
  const KeySpan span = batch.queries[blockIdx.x].keys;
  const Range own = has_token ? scored(problem, batch, row) : Range{};
  uint32_t* const ranks = batch.ranks + int64_t{row} * batch.pitch;

  SearchedKeys searched = batch.searched[blockIdx.x];
  searched.entries = share.entries;
  const float floor = problem.weights ? 0 : -kInfinity;  // the rectifier's

  const int stages = ceil_div(share.entries.size(), kStageKeys);
  const auto memory = [](unsigned stage) {
    return ptx::dynamic_shared() + sizeof(Windows) + stage % T::kStages * T::kStageBytes;
  };
  const TileLoader<T> loader(problem.keys.keys.main);
  const auto load = [&](int stage) {
    if (stage < stages) {
      if (stage % kWindowStages == 0) look_up(problem.keys, span, searched, stage);
      loader.load(stage, aligned, memory(stage));
    }
    ptx::commit_copies();
  };

  // Heads that do not fit the registers take further walks over the keys, with the partial scores kept as ranks.
  for (int first_head = 0; first_head < batch.heads; first_head += T::kHeads) {
    if (first_head > 0) __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < T::kStages - 1; ++stage) load(stage);
    Heads<T> heads;
    heads.load(batch, row, first_head, problem.heads_per_list());
    for (int stage = 0; stage < stages; ++stage) {
      ptx::wait_copies<T::kStages - 2>();
      __syncthreads();  // this stage has arrived, and the one before is free
      load(stage + T::kStages - 1);
#pragma unroll 1
      for (int key = first_key; key < first_key + tokens * kTileKeys; key += kTileKeys) {
        const int first = share.entries.begin + stage * kStageKeys + key;
        if (first >= own.end || first + kTileKeys <= own.begin) continue;
        const float score = heads.score(memory(stage) + key * T::kRowBytes,
                                        &windows().scales[stage % (2U * kWindowStages)][key], floor);
        const int entry = first + lane / 4 + lane % 2 * 8;
        if (lane % 4 >= 2 || !own.contains(entry)) continue;
        uint32_t& rank = ranks[entry - own.begin];
        rank = rank_of(first_head == 0 ? score : score + score_of(rank));
      }
    }
  }
}

template <class T>
void launch_tiling(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  static_assert(T::kStages <= kWindowStages && kSharedBytes<T> <= 99 << 10);
  // The host knows no lengths. So it offers enough blocks both to fill the card with requests of equal length, and to
  // spread one long request among short ones; the device uses as many as each request deserves.
  const int at_once = gpu.multiprocessors() * min_of(gpu.blocks_that_fit(kSharedBytes<T>), kBlocksPerMultiprocessor);
  const int sharers = problem.keys.indices ? problem.lists_per_token() : problem.lists() / problem.queries.requests;
  const int even_splits = max_of(at_once / ceil_div(batch.rows, clamp_to(sharers, 1, kWarps)), 1);
  const int capacity = problem.most_keys();
  const int uneven_splits = min_of(ceil_div(capacity, kMostBlockKeys), kMostBlocks / batch.rows);
  const int splits = min_of(max_of(even_splits, uneven_splits), ceil_div(capacity, kLeastBlockKeys));
  gpu.launch(rank_kernel<T>, {dim3(batch.rows, splits), 32 * kWarps, kSharedBytes<T>, true}, problem, batch,
             even_splits, has_aligned_keys(problem));
}

template <DType kKeys>
void launch(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  if (batch.heads == kFewIndexHeads) return launch_tiling<Tiling<kKeys, kUsualIndexWidth, true>>(gpu, problem, batch);
  if constexpr (kKeys != kMxfp4Codes) {
    if (batch.width == kMaxIndexWidth) return launch_tiling<Tiling<kKeys, kMaxIndexWidth, false>>(gpu, problem, batch);
  }
  launch_tiling<Tiling<kKeys, kUsualIndexWidth, false>>(gpu, problem, batch);
}

}  // namespace

bool has_aligned_keys(const IndexProblem& problem) {
  const RowPart& part = problem.keys.keys.main;
  const int64_t strips = part.contiguous() ? 0 : part.element_size << part.strip_shift | part.codes.stride[3];
  const int64_t rows = part.codes.stride[0] | part.codes.stride[1] | part.bytes(part.width);
  return (reinterpret_cast<intptr_t>(part.codes.data) | rows | strips) % 16 == 0;
}

void rank_keys(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  const DType keys = problem.keys.keys.main.codes.dtype;
  if (problem.has_mxfp4_keys()) return launch<kMxfp4Codes>(gpu, problem, batch);
  if (keys == DType::kFloat8E4M3) return launch<DType::kFloat8E4M3>(gpu, problem, batch);
  if (keys == DType::kBFloat16) return launch<DType::kBFloat16>(gpu, problem, batch);
  launch<DType::kFloat16>(gpu, problem, batch);
}

}  // namespace attnkit::cuda
