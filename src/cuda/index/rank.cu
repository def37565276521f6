// Scores keys on the tensor cores. In decode this is bound by reading the keys, and in prefill by arithmetic.
//
// A warp holds one token's heads in registers for as long as its block lives, and keys stream through shared memory.
// Up to four tokens of a request share a block and its keys; with fewer, the warps divide the keys instead. Keys are
// the rows of the product, so the sum over heads stays within four lanes. A dot product does not care in which order
// it meets the channels, so a lane reads 16 adjacent bytes of a key and pairs them with the same channels of q: no
// ldmatrix is needed, and float8 codes are widened in registers.
#include "cuda/index/batch.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kTileKeys = 16;
constexpr int kStageKeys = kWarps * kTileKeys;
constexpr int kWindowStages = 8;             // whose slots are looked up together
constexpr int kBlocksPerMultiprocessor = 2;  // all that the registers allow
// A block's keys repay loading q, but are few enough to balance requests of different lengths.
constexpr int kLeastBlockKeys = 256;
constexpr int kMostBlockKeys = 2048;
constexpr int kMostBlocks = 4096;

constexpr int kPackedHeadsPerBlock = 8;

// A warp packs a head. Beside float8 keys, which widen to float16 in one instruction, a head is moved to the top of
// float16's range by a power of two that its weight undoes.
__global__ void __launch_bounds__(32 * kPackedHeadsPerBlock) pack_kernel(IndexProblem problem, IndexBatch batch) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y * kPackedHeadsPerBlock + threadIdx.x / 32);
  const int lane = ptx::thread_index() % 32;
  const IndexQuery query = problem.query(batch.first_row + row);
  if (head == 0 && lane == 0) batch.queries[row] = query;
  if (query.visible.size() == 0 || !problem.needs_scores(query)) return;

  const bool real = head < problem.heads;
  float x[kMaxIndexWidth / 32];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kMaxIndexWidth / 32; ++i) {
    const int c = 32 * i + lane;
    x[i] = real && c < problem.width ? problem.q.real(query.keys.request, query.token, head, c) : 0.F;
  }
  float weight = real ? problem.weights.real(query.keys.request, query.token, head) : 0.F;
  DType type = problem.keys.keys.main.codes.dtype;
  float scale = 1;
  if (type == DType::kFloat8E4M3) {
    for (const float channel : x) largest = fmaxf(largest, fabsf(channel));
    const uint32_t exponent = clamp_to(__reduce_max_sync(~0U, bits_as<uint32_t>(largest)) >> 23, 32U, 254U);
    scale = bits_as<float>((2 * 127 + 14 - exponent) << 23);
    weight *= bits_as<float>((exponent - 14) << 23);
    type = DType::kFloat16;
  }
  const int64_t packed = int64_t{row} * batch.heads + head;
  if (lane == 0) batch.weights[packed] = weight;
#pragma unroll
  for (int i = 0; i < kMaxIndexWidth / 32; ++i) {
    if (32 * i < batch.width) store_float(batch.q + packed * batch.width + 32 * i + lane, type, x[i] * scale);
  }
}

// Where the keys of the stages in flight lie. Scales are needed until a stage is scored, which may be a window later.
struct Windows {
  const char* rows[kWindowStages][kStageKeys];
  float scales[2 * kWindowStages][kStageKeys];
};

__device__ __forceinline__ Windows& windows() { return *reinterpret_cast<Windows*>(ptx::dynamic_shared()); }

template <DType kKeys, int kWidth>
struct Tiling {
  static constexpr bool kFloat8 = kKeys == DType::kFloat8E4M3;
  static constexpr DType kProduct = kFloat8 ? DType::kFloat16 : kKeys;
  static constexpr int kElementBytes = kFloat8 ? 1 : 2;
  static constexpr int kRowBytes = kWidth * kElementBytes;
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kChunkChannels = 16 / kElementBytes;
  static constexpr int kSteps = kWidth / 16;
  static constexpr int kHeads = 8192 / kWidth;  // that fill 128 registers
  static constexpr int kStages = kRowBytes == 128 ? 5 : kRowBytes == 256 ? 3 : 2;
  static constexpr int kStageBytes = kStageKeys * kRowBytes;
  static constexpr int kSharedBytes = sizeof(Windows) + kStages * kStageBytes;
  static_assert(kStages <= kWindowStages && kSharedBytes <= 99 << 10);

  // Eight lanes read four chunks from each of two neighbouring keys at once, so odd keys swap halves of each 128 bytes.
  static __device__ __forceinline__ int chunk(int key, int index) {
    return key * kRowBytes + (index ^ (key & 1) * 4) * 16;
  }
};

// A warp finds its tiles of a window. A key without a slot becomes zeros with a scale of NaN, and so ranks last.
__device__ __forceinline__ void look_up(const Stream& stream, const KeySpan& span, Range positions,
                                        unsigned first_stage) {
  const RowPart& part = stream.keys.main;
  const int key = ptx::thread_index() / 32 * kTileKeys + ptx::thread_index() % kTileKeys;
  const int odd = ptx::thread_index() / kTileKeys % 2;
  Slot slots[kWindowStages / 2];
#pragma unroll
  for (int i = 0; i < kWindowStages / 2; ++i) {
    const int place = static_cast<int>(first_stage + 2 * i + odd) * kStageKeys + key;
    slots[i] = stream.locate(span, positions.begin + min_of(place, positions.size() - 1));
  }
#pragma unroll
  for (int i = 0; i < kWindowStages / 2; ++i) {
    const Slot slot = slots[i];
    windows().rows[2 * i + odd][key] = slot ? part.row(slot, 0) : nullptr;
    float* scale = &windows().scales[first_stage % (2 * kWindowStages) + 2 * i + odd][key];
    if (slot && part.scales) {
      ptx::copy_async<4>(ptx::shared_address(scale), part.scales.at(slot.page, slot.offset));
    } else {
      *scale = slot ? part.uniform_scale : score_of(0);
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
    const uint32_t to = ptx::shared_address(memory) + first_key_ * T::kRowBytes;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const auto from = reinterpret_cast<intptr_t>(own[i]) + offset_;
      ptx::copy_async(to + T::chunk(i, chunk_), reinterpret_cast<const void*>(from), own[i] && channel() < part_.width);
    }
  }

 private:
  static constexpr int kKeys = kTileKeys * T::kChunks / 32;

  __device__ __forceinline__ int channel() const { return chunk_ * T::kChunkChannels; }

  __device__ __forceinline__ void gather(const char* const* rows, char* memory) const {
    using Element = std::conditional_t<T::kFloat8, uint8_t, uint16_t>;
#pragma unroll 1
    for (int i = 0; i < kKeys; ++i) {
      const char* row = rows[i];
      auto* to = reinterpret_cast<Element*>(memory + T::chunk(first_key_ + i, chunk_));
#pragma unroll 4
      for (int j = 0; j < T::kChunkChannels; ++j) {
        const int c = channel() + j;
        to[j] = row && c < part_.width ? *reinterpret_cast<const Element*>(row + part_.channel_offset(c)) : 0;
      }
    }
  }

  const RowPart& part_;
  const int first_key_;
  const int chunk_;
  const int64_t offset_;
};

// Some of a token's heads, as the second operands of mma. Lane 4g + t holds head g of every 8, at the channels of
// chunks t, t + 4 ... of a key.
template <class T>
struct Heads {
  static constexpr int kTiles = T::kHeads / 8;
  static constexpr int kTilesPerBlock = kIndexHeadBlock / 8;

  uint32_t q[kTiles][2 * T::kSteps];
  float2 weights[kTiles];
  int count;
  int real;  // the others are padding

  __device__ __forceinline__ void load(const IndexBatch& batch, int row, int first, int all) {
    const int lane = ptx::thread_index() % 32;
    count = min_of(batch.heads - first, T::kHeads);
    real = all - first;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int64_t head = int64_t{row} * batch.heads + first + (8 * tile < count ? 8 * tile : 0);
      weights[tile] = reinterpret_cast<const float2*>(batch.weights + head)[lane % 4];
      const auto* from = reinterpret_cast<const uint4*>(batch.q + (head + lane / 4) * batch.width);
      constexpr int kLoadsPerChunk = T::kChunkChannels / 8;
#pragma unroll
      for (int i = 0; i < T::kSteps / 2; ++i) {
        const uint4 words = from[(i / kLoadsPerChunk * 4 + lane % 4) * kLoadsPerChunk + i % kLoadsPerChunk];
        memcpy(&q[tile][4 * i], &words, sizeof words);
      }
    }
  }

  // Scores a tile. Lanes 4g and 4g + 1 return the scores of its keys g and g + 8.
  __device__ __forceinline__ float score(const char* tile, const float* tile_scales) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    uint32_t keys[T::kSteps][4];
    float scales[2];
    float signs[2];  // a scale's sign cannot pass the rectifier
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 8 * half + lane / 4;
      scales[half] = tile_scales[key];
      signs[half] = T::kFloat8 && scales[half] < 0 ? -1.F : 1.F;
#pragma unroll
      for (int i = 0; i < T::kChunks / 4; ++i) {
        const uint4 raw = *reinterpret_cast<const uint4*>(tile + T::chunk(key, 4 * i + lane % 4));
        const uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          if constexpr (T::kFloat8) {
            keys[4 * i + w][half] = ptx::float8_pair_to_float16(words[w]);
            keys[4 * i + w][half + 2] = ptx::float8_pair_to_float16(words[w] >> 16);
          } else {
            keys[2 * i + w / 2][half + w % 2 * 2] = words[w];
          }
        }
      }
    }

    float sums[2] = {};
#pragma unroll
    for (int first = 0; first < kTiles; first += kTilesPerBlock) {
      if (first > 0 && 8 * first >= count) break;
      float dots[kTilesPerBlock][4] = {};
#pragma unroll
      for (int step = 0; step < T::kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kTilesPerBlock; ++i) {
          ptx::mma<T::kProduct>(dots[i], keys[step], q[first + i][2 * step], q[first + i][2 * step + 1]);
        }
      }
      if (real < 8 * (first + kTilesPerBlock)) {  // a padding head's zeros make NaN of an infinite channel
#pragma unroll
        for (int i = 0; i < 4 * kTilesPerBlock; ++i) {
          if (8 * (first + i / 4) + 2 * (lane % 4) + i % 2 >= real) dots[i / 4][i % 4] = 0;
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTilesPerBlock; ++i) {
        const float dot = dots[i / 4][i % 4] * signs[i / 2 % 2];
        const float2 weight = weights[first + i / 4];
        sums[i / 2 % 2] = fmaf(dot < 0 ? 0.F : dot, i % 2 ? weight.y : weight.x, sums[i / 2 % 2]);
      }
    }
    const bool odd = lane % 2;
    float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(~0U, odd ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
    return __fmul_rn(sum, fabsf(odd ? scales[1] : scales[0]));
  }
};

// The rows that share a block, and the keys that it scores for them.
struct Share {
  int rows = 0;
  Range positions;
};

__device__ __forceinline__ Range scored(const IndexProblem& problem, const IndexQuery& query) {
  return problem.needs_scores(query) ? query.visible : Range{};
}

// Every row has blocks, but only those of each fourth token of a request, and of the batch's first row, do any work.
__device__ __forceinline__ Share find_share(const IndexProblem& problem, const IndexBatch& batch, int even_splits) {
  const int row = static_cast<int>(blockIdx.x);
  const IndexQuery& leader = batch.queries[row];
  if (leader.index % kWarps != 0 && row != 0) return {};
  Share share{0, {kMaxLength, 0}};
  Range& all = share.positions;
  for (const int most = min_of(kWarps - leader.index % kWarps, batch.rows - row); share.rows < most; ++share.rows) {
    const IndexQuery& query = batch.queries[row + share.rows];
    if (query.keys.request != leader.keys.request) break;
    const Range own = scored(problem, query);
    if (own.size() > 0) all = {min_of(all.begin, own.begin), max_of(all.end, own.end)};
  }
  if (all.size() <= 0) return {};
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
  const Range own = has_token ? scored(problem, batch.queries[row]) : Range{};
  uint32_t* const ranks = batch.ranks + int64_t{row} * batch.pitch;

  const int stages = ceil_div(share.positions.size(), kStageKeys);
  const auto memory = [](unsigned stage) {
    return ptx::dynamic_shared() + sizeof(Windows) + stage % T::kStages * T::kStageBytes;
  };
  const TileLoader<T> loader(problem.keys.keys.main);
  const auto load = [&](int stage) {
    if (stage < stages) {
      if (stage % kWindowStages == 0) look_up(problem.keys, span, share.positions, stage);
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
    heads.load(batch, row, first_head, problem.heads);
    for (int stage = 0; stage < stages; ++stage) {
      ptx::wait_copies<T::kStages - 2>();
      __syncthreads();  // this stage has arrived, and the one before is free
      load(stage + T::kStages - 1);
#pragma unroll 1
      for (int key = first_key; key < first_key + tokens * kTileKeys; key += kTileKeys) {
        const int first = share.positions.begin + stage * kStageKeys + key;
        if (first >= own.end || first + kTileKeys <= own.begin) continue;
        const float score =
            heads.score(memory(stage) + key * T::kRowBytes, &windows().scales[stage % (2U * kWindowStages)][key]);
        const int position = first + lane / 4 + lane % 2 * 8;
        if (lane % 4 >= 2 || !own.contains(position)) continue;
        uint32_t& rank = ranks[position - own.begin];
        rank = rank_of(first_head == 0 ? score : score + score_of(rank));
      }
    }
  }
}

template <DType kKeys, int kWidth>
void launch(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  using T = Tiling<kKeys, kWidth>;
  // The host knows no lengths. So it offers enough blocks both to fill the card with requests of equal length, and to
  // spread one long request among short ones; the device uses as many as each request deserves.
  const int at_once = gpu.multiprocessors() * min_of(gpu.blocks_that_fit(T::kSharedBytes), kBlocksPerMultiprocessor);
  const int tokens_per_request = clamp_to(problem.rows() / problem.queries.requests, 1, kWarps);
  const int even_splits = max_of(at_once / ceil_div(batch.rows, tokens_per_request), 1);
  const int capacity = problem.keys.capacity;
  const int uneven_splits = min_of(ceil_div(capacity, kMostBlockKeys), kMostBlocks / batch.rows);
  const int splits = min_of(max_of(even_splits, uneven_splits), ceil_div(capacity, kLeastBlockKeys));
  gpu.launch(rank_kernel<T>, {dim3(batch.rows, splits), 32 * kWarps, T::kSharedBytes, true}, problem, batch,
             even_splits, has_aligned_keys(problem));
}

template <DType kKeys>
void launch(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  if (batch.width == kUsualIndexWidth) return launch<kKeys, kUsualIndexWidth>(gpu, problem, batch);
  launch<kKeys, kMaxIndexWidth>(gpu, problem, batch);
}

}  // namespace

bool has_aligned_keys(const IndexProblem& problem) {
  const RowPart& part = problem.keys.keys.main;
  const int64_t strips = part.contiguous() ? 0 : part.element_size << part.strip_shift | part.codes.stride[3];
  const int64_t rows = part.codes.stride[0] | part.codes.stride[1] | int64_t{part.width} * part.element_size;
  return (reinterpret_cast<intptr_t>(part.codes.data) | rows | strips) % 16 == 0;
}

void rank_keys(const Gpu& gpu, const IndexProblem& problem, const IndexBatch& batch) {
  gpu.launch(pack_kernel, {dim3(batch.rows, batch.heads / kPackedHeadsPerBlock), 32 * kPackedHeadsPerBlock, 0, true},
             problem, batch);
  const DType keys = problem.keys.keys.main.codes.dtype;
  if (keys == DType::kFloat8E4M3) return launch<DType::kFloat8E4M3>(gpu, problem, batch);
  if (keys == DType::kBFloat16) return launch<DType::kBFloat16>(gpu, problem, batch);
  launch<DType::kFloat16>(gpu, problem, batch);
}

}  // namespace attnkit::cuda
