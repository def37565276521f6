// Products for a few tokens, which are bound by reading the weights.
//
// The block's tokens lie in shared memory, and each warp streams 16 rows of weights into registers, with no barrier on
// the way. A sum does not care in which order it meets its terms, so a lane takes 16 adjacent bytes of a row as they
// come and pairs them with the same columns of a token. Weights are mma's first operand and tokens its second.
//
// Weights do not depend on the kernel before, so they are asked for before waiting for it. That keeps memory busy
// while the small kernels between the products run.
#include <type_traits>

#include "cuda/mla_layer/product_parts.cuh"
#include "cuda/mla_layer/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kMostWarps = 12;
constexpr int kLeastWarps = 4;
constexpr int kBlockTokens = 32;
constexpr int kWarpRows = 16;
constexpr int kWarpChannels = 64;           // of an absorption
constexpr int kQuadBytes = 4 * kPiece;      // that one load takes from a row
constexpr int kBatchLoads = 2;              // from each row
constexpr int kPrefetchedBytes = 96 << 10;  // by each block: a quarter of an H100's L2 in all
constexpr int kBatchBytes = kBatchLoads * kQuadBytes;
static_assert(kBatchBytes == 1 << kScaleBlockShift, "a batch of float8 weights has one scale");

__device__ __forceinline__ int lane() { return ptx::thread_index() % 32; }
__device__ __forceinline__ int warp() { return ptx::thread_index() / 32; }
__device__ __forceinline__ int warps() { return static_cast<int>(blockDim.x / 32); }

// How a token lies in shared memory: padded with zeros to whole batches, and then so that two tokens share no bank.
struct TokenLayout {
  int bytes;
  int pitch;

  ATTNKIT_INLINE TokenLayout(int columns, DType weights) {
    const bool float8 = weights == DType::kFloat8E4M3;
    bytes = round_up(weights == DType::kInt8 ? columns : 2 * columns, float8 ? 2 * kBatchBytes : kBatchBytes);
    pitch = bytes + (float8 ? kPiece : kQuadBytes);
  }
};

// The block's tokens, in kTiles tiles of 8.
template <int kTiles, DType kWeights>
class BlockTokens {
 public:
  __device__ __forceinline__ explicit BlockTokens(const Share& share)
      : layout_(share.column_end - share.column_begin, kWeights) {
    // A missing token repeats the last one, and its results are dropped.
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      own_[i] = min_of(8 * i + lane() / 4, share.tokens - 1) * layout_.pitch + lane() % 4 * kLaneBytes;
    }
  }

  __device__ __forceinline__ void fetch(const Matrix& input, const Share& share) const {
    const int given = (share.column_end - share.column_begin) * kElementBytes;
    const char* first = input.data + share.head * input.head_stride + share.column_begin * kElementBytes;
#pragma unroll 1
    for (int token = warp(); token < share.tokens; token += warps()) {
      const char* from = first + (share.first_token + token) * input.row.inner;
      const uint32_t to = ptx::shared_address(ptx::dynamic_shared()) + token * layout_.pitch;
#pragma unroll 1
      for (int at = lane() * kPiece; at < layout_.bytes; at += 32 * kPiece) {
        ptx::copy_async(to + at, from + at, at < given);
      }
    }
    ptx::commit_copies();
  }

  static __device__ __forceinline__ void wait() {
    ptx::wait_copies<0>();
    __syncthreads();
  }

  // The columns that meet this lane's piece of a row's load number `load`. Beside float8 they come in two halves.
  __device__ __forceinline__ uint4 read(int tile, int load, int half = 0) const {
    return reinterpret_cast<const uint4*>(ptx::dynamic_shared() + own_[tile] + load * 4 * kLaneBytes)[half];
  }

 private:
  static constexpr int kElementBytes = kWeights == DType::kInt8 ? 1 : 2;
  static constexpr int kLaneBytes = kWeights == DType::kFloat8E4M3 ? 2 * kPiece : kPiece;

  TokenLayout layout_;
  int own_[kTiles];
};

// Calls visit(its number in the lane, token) for the tokens whose results this lane holds: of each tile, 2t and 2t + 1.
template <int kTiles, class Visit>
__device__ __forceinline__ void for_tokens(const Share& share, Visit visit) {
  const int first = lane() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (const int token = first + i / 2 * 8 + i % 2; token < share.tokens) visit(i, share.first_token + token);
  }
}

// Asks L2 for columns of rows, which the calling threads take in turn.
__device__ __forceinline__ void prefetch(const Matrix& weight, int head, int first_row, int row_end, int row_step,
                                         int column, int bytes) {
  if (!weight.column.linear() || bytes <= 0) return;
  const char* first = weight.data + head * weight.head_stride + column * weight.column.inner;
#pragma unroll 1
  for (int row = first_row; row < row_end; row += row_step) ptx::prefetch_span(first + row * weight.row.inner, bytes);
}

// A warp's 16 rows of a product. Lane 4g + t has rows 2g and 2g + 1.
template <DType kType, DType kWeights, int kTiles>
class RowStream {
 public:
  static constexpr int kBatches = kWeights == DType::kFloat8E4M3 ? 3 : 4;  // in flight

  // Starts the first loads. Rows past the share's end load nothing.
  __device__ __forceinline__ RowStream(const Product& product, const Share& share, int first_row)
      : product_(product), row_(first_row + lane() / 4 * 2), stores_(row_ < share.row_end) {
    const Linear& linear = product.linear;
    const Matrix& weight = linear.weight;
    const int bytes = (share.column_end - share.column_begin) * kWeightBytes;
    loads_ = first_row < share.row_end ? ceil_div(bytes, kQuadBytes) : 0;
    own_loads_ = stores_ ? ceil_div(bytes - lane() % 4 * kPiece, kQuadBytes) : 0;
    step_ = weight.column.offset(kQuadBytes / kWeightBytes);
    next_ = weight.data + share.head * weight.head_stride + row_ * weight.row.inner +
            weight.column.offset(share.column_begin + lane() % 4 * (kPiece / kWeightBytes));
    if constexpr (kFloat8) scales_ = reinterpret_cast<const char*>(linear.scale_at(row_, share.column_begin));
    fetch(0);
    if (stores_ && kInteger) ptx::prefetch_l2(linear.scale.at(row_));
    if (stores_ && linear.bias) ptx::prefetch_l2(linear.bias.at(row_));
  }

  // A warp uses up all its batches and then asks for the next ones, while other warps keep memory busy. Refilling
  // them one by one gains nothing: the loads share a scoreboard, so waiting for one is waiting for all.
  __device__ __forceinline__ void multiply(const BlockTokens<kTiles, kWeights>& tokens) {
#pragma unroll 1
    for (int load = 0; load < loads_;) {
#pragma unroll
      for (const Batch& batch : batches_) {
        if (load < loads_) add(batch, tokens, load);
        load += kBatchLoads;
      }
      fetch(load);
    }
  }

  __device__ __forceinline__ void store(const Share& share) const {
    if (!stores_) return;
    char* out = row_result(product_, share, row_);
    if (product_.out.dtype == DType::kInt32) {
      return for_tokens<kTiles>(share, [&](int i, int token) {
        *reinterpret_cast<uint2*>(out + token * product_.out.stride[0]) =
            make_uint2(bits_as<uint32_t>(sum(i, 0)), bits_as<uint32_t>(sum(i, 1)));
      });
    }
    float scales[2 * kTiles];
    for_tokens<kTiles>(share, [&](int i, int token) {
      scales[i] = kInteger && product_.token_scales ? product_.token_scales[token] : 1.F;
    });
    const RowFinish low = product_.linear.finish(row_);
    const RowFinish high = product_.linear.finish(row_ + 1);
    for_tokens<kTiles>(share, [&](int i, int token) {
      *reinterpret_cast<uint32_t*>(out + token * product_.out.stride[0]) =
          ptx::make_pair<kType>(low(sum(i, 0), scales[i]), high(sum(i, 1), scales[i]));
    });
  }

 private:
  static constexpr bool kInteger = kWeights == DType::kInt8;
  static constexpr bool kFloat8 = kWeights == DType::kFloat8E4M3;
  static constexpr int kWeightBytes = kInteger || kFloat8 ? 1 : 2;
  using Sum = std::conditional_t<kInteger, int32_t, float>;

  struct Batch {
    uint4 pieces[kBatchLoads][2];
    float scales[2];
  };

  __device__ __forceinline__ Sum sum(int token, int row) const { return sums_[token / 2][token % 2 + 2 * row]; }

  __device__ __forceinline__ void fetch(int first_load) {
#pragma unroll
    for (int b = 0; b < kBatches; ++b) fetch(batches_[b], first_load + b * kBatchLoads);
  }

  __device__ __forceinline__ void fetch(Batch& batch, int first_load) {
    const Linear& linear = product_.linear;
#pragma unroll
    for (int j = 0; j < kBatchLoads; ++j, next_ += step_) {
      batch.pieces[j][0] = ptx::load_once(next_, first_load + j < own_loads_);
      batch.pieces[j][1] = ptx::load_once(next_ + linear.weight.row.inner, first_load + j < own_loads_);
    }
    if constexpr (kFloat8) {
      const bool valid = stores_ && first_load < loads_;
      const int64_t second = linear.scale_row_shift == 0 ? linear.scale.stride[0] : 0;
      batch.scales[0] = valid ? *reinterpret_cast<const float*>(scales_) : 0.F;
      batch.scales[1] = valid ? *reinterpret_cast<const float*>(scales_ + second) : 0.F;
      scales_ += linear.scale.stride[1];
    }
  }

  // Adds the products of 16 bytes of a token and of each row.
  static __device__ __forceinline__ void add_piece(Sum (&sums)[4], uint4 low, uint4 high, uint4 token) {
    const uint32_t first[] = {low.x, high.x, low.y, high.y};
    const uint32_t second[] = {low.z, high.z, low.w, high.w};
    if constexpr (kInteger) {
      ptx::mma_int8(sums, first, token.x, token.y);
      ptx::mma_int8(sums, second, token.z, token.w);
    } else {
      ptx::mma<kType>(sums, first, token.x, token.y);
      ptx::mma<kType>(sums, second, token.z, token.w);
    }
  }

  // Half of a piece's float8 codes. They are exact in kType, and a scaled weight would not be.
  static __device__ __forceinline__ uint4 widened(uint4 piece, int half) {
    const auto pair = [](uint32_t codes) {
      const uint32_t x = ptx::float8_pair_to_float16(codes);
      return kType == DType::kFloat16 ? x : ptx::make_pair<kType>(from_float16(x & 0xFFFF), from_float16(x >> 16));
    };
    const uint32_t low = half == 0 ? piece.x : piece.z;
    const uint32_t high = half == 0 ? piece.y : piece.w;
    return make_uint4(pair(low), pair(low >> 16), pair(high), pair(high >> 16));
  }

  __device__ __forceinline__ void add(const Batch& batch, const BlockTokens<kTiles, kWeights>& tokens, int first_load) {
    if constexpr (kFloat8) {
      float bare[kTiles][4] = {};
#pragma unroll
      for (int k = 0; k < 2 * kBatchLoads; ++k) {
        const uint4 low = widened(batch.pieces[k / 2][0], k % 2);
        const uint4 high = widened(batch.pieces[k / 2][1], k % 2);
#pragma unroll
        for (int i = 0; i < kTiles; ++i) add_piece(bare[i], low, high, tokens.read(i, first_load + k / 2, k % 2));
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) sums_[i / 4][i % 4] += bare[i / 4][i % 4] * batch.scales[i % 4 / 2];
    } else {
#pragma unroll
      for (int j = 0; j < kBatchLoads; ++j) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          add_piece(sums_[i], batch.pieces[j][0], batch.pieces[j][1], tokens.read(i, first_load + j));
        }
      }
    }
  }

  const Product& product_;
  const int row_;
  const bool stores_;
  int loads_;      // that the warp makes from a row
  int own_loads_;  // and this lane
  int64_t step_;
  const char* next_;
  const char* scales_ = nullptr;
  Batch batches_[kBatches];
  Sum sums_[kTiles][4] = {};
};

// A warp's 64 channels of an absorption. k_up has the summed axis outermost, so lane 4g + t reads channels 8g to 8g + 7
// of eight rows, and pairs the rows up in registers. It is left with those channels of its tokens.
template <DType kType, int kTiles>
__device__ __forceinline__ void absorb_channels(const Product& product, const Share& share,
                                                const BlockTokens<kTiles, kType>& tokens, int first_channel) {
  constexpr int kLaneRows = kPiece / 2;
  const Matrix& k_up = product.linear.weight;
  const int channel = first_channel + lane() / 4 * kResultRun;
  const int own_rows = channel < share.row_end ? k_up.rows : 0;
  int row = lane() % 4 * kLaneRows;
  const char* from = k_up.data + share.head * k_up.head_stride + row * k_up.row.inner + k_up.column.offset(channel);
  float sums[kTiles][kResultRun / 2][4] = {};
#pragma unroll 1
  for (int load = 0; load * 4 * kLaneRows < k_up.rows; ++load, row += 4 * kLaneRows) {
    uint32_t words[kLaneRows][4];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r, from += k_up.row.inner) {
      const uint4 piece = ptx::load_once(from, row < own_rows);
      memcpy(words[r], &piece, kPiece);
    }
    from += 3 * kLaneRows * k_up.row.inner;
    uint4 queries[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) queries[i] = tokens.read(i, load);
#pragma unroll
    for (int k = 0; k < kResultRun; ++k) {
      const int r = k / 4 * 4;
      const int j = k % 4;
      const uint32_t weights[] = {
          __byte_perm(words[r][j], words[r + 1][j], 0x5410), __byte_perm(words[r][j], words[r + 1][j], 0x7632),
          __byte_perm(words[r + 2][j], words[r + 3][j], 0x5410), __byte_perm(words[r + 2][j], words[r + 3][j], 0x7632)};
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        ptx::mma<kType>(sums[i][j], weights, r == 0 ? queries[i].x : queries[i].z,
                        r == 0 ? queries[i].y : queries[i].w);
      }
    }
  }
  if (own_rows == 0) return;

  char* out = product.out.at(0, share.head, channel);
  const auto for_runs = [&](auto store) {
    for_tokens<kTiles>(share, [&](int i, int token) {
      uint32_t pairs[kResultRun / 2];
#pragma unroll
      for (int j = 0; j < kResultRun / 2; ++j) {
        pairs[j] = ptx::make_pair<kType>(sums[i / 2][j][i % 2], sums[i / 2][j][i % 2 + 2]);
      }
      store(out + token * product.out.stride[0], pairs);
    });
  };
  if (product.out.dtype == DType::kInt8) {
    const float scale = product.out_scale.real(share.head);
    for_runs([&](char* to, const auto& pairs) { *reinterpret_cast<uint64_t*>(to) = query_codes<kType>(pairs, scale); });
  } else {
    for_runs([](char* to, const auto& pairs) {
      *reinterpret_cast<uint4*>(to) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    });
  }
}

// Whole rows, so that their warps soon finish, and leave memory to the others. Each row's first bytes are in registers.
__device__ __forceinline__ void prefetch_first_rows(const Matrix& weight, const Share& share, int element_bytes,
                                                    int skipped) {
  const int bytes = (share.column_end - share.column_begin) * element_bytes - skipped;
  const int row_end = min_of(share.row_begin + kPrefetchedBytes / max_of(bytes, 1), share.row_end);
  prefetch(weight, share.head, share.row_begin + lane() * warps() + warp(), row_end, 32 * warps(),
           share.column_begin + skipped / element_bytes, bytes);
}

// Each warp asks for its part of the block's k_up.
__device__ __forceinline__ void prefetch_k_up(const Product& product) {
  const Matrix& k_up = product.linear.weight;
  const Share share = find_share(product, blockIdx.x, k_up.columns);
  prefetch(k_up, share.head, lane() * warps() + warp(), k_up.rows, 32 * warps(), share.row_begin,
           2 * (share.row_end - share.row_begin));
}

template <DType kType, DType kWeights, int kTiles>
__device__ __forceinline__ void multiply(const ProductWork& work) {
  const bool second = blockIdx.x >= work.products[0].blocks;
  const Product& product = work.products[second ? 1 : 0];
  const Matrix& weight = product.linear.weight;
  const Share share = find_share(product, blockIdx.x - (second ? work.products[0].blocks : 0), weight.rows);
  const BlockTokens<kTiles, kWeights> tokens(share);
  if (!work.follows) tokens.fetch(product.input, share);
#pragma unroll 1
  for (int row = share.row_begin; row < share.row_end; row += warps() * kWarpRows) {
    RowStream<kType, kWeights, kTiles> stream(product, share, row + warp() * kWarpRows);
    if (row == share.row_begin) {
      if (work.follows) {
        prefetch_first_rows(weight, share, kWeights == kType ? 2 : 1, stream.kBatches * kBatchBytes);
        ptx::wait_for_previous_kernel();
        tokens.fetch(product.input, share);
      }
      tokens.wait();
    }
    stream.multiply(tokens);
    if (work.absorbs() && row + warps() * kWarpRows >= share.row_end) prefetch_k_up(work.absorption.product);
    stream.store(share);
  }
}

// The bound leaves a multiprocessor the registers for a block of the kernel before or after.
template <DType kType, DType kWeights, int kTiles>
__global__ void __launch_bounds__(512, 1) stream_weights(const __grid_constant__ ProductWork work) {
  ptx::let_next_kernel_start();
  const Product& absorbed = work.absorption.product;
  if (work.multiplies()) {
    multiply<kType, kWeights, kTiles>(work);
    if (!work.absorbs()) return;
    __syncthreads();
  } else {
    prefetch_k_up(absorbed);
    ptx::wait_for_previous_kernel();
  }
  const Share share = find_share(absorbed, blockIdx.x, absorbed.linear.weight.columns);
  const BlockTokens<kTiles, kType> tokens(share);
  tokens.fetch(absorbed.input, share);
  tokens.wait();
  if (share.row_begin == 0) rotate_queries<kType>(work.absorption, share.head, share.first_token, share.tokens);
#pragma unroll 1
  for (int channel = share.row_begin + warp() * kWarpChannels; channel < share.row_end;
       channel += warps() * kWarpChannels) {
    absorb_channels<kType, kTiles>(absorbed, share, tokens, channel);
  }
}

template <int kTiles>
struct WithTiles {
  template <DType kType, DType kWeights>
  struct Kernel {
    static constexpr auto kEntry = stream_weights<kType, kWeights, kTiles>;
  };
};

// Enough to give every multiprocessor a block, or else a head's rows in equal passes.
int count_warps(const Gpu& gpu, const ProductWork& plan) {
  const Product& absorbed = plan.absorption.product;
  if (plan.multiplies() && plan.absorbs()) {
    const int tiles = ceil_div(plan.products[0].block_rows, kWarpRows);
    return max_of(ceil_div(tiles, ceil_div(tiles, kMostWarps)), kLeastWarps);
  }
  int64_t warps = absorbed.blocks / max_of(absorbed.row_blocks, 1) * ceil_div(absorbed.out_head_rows, kWarpChannels);
  int most = ceil_div(absorbed.out_head_rows, kWarpChannels);
  for (const Product& product : plan.products) {
    const int tiles = ceil_div(product.linear.weight.rows, kWarpRows);
    warps += product.blocks / max_of(product.row_blocks, 1) * tiles;
    most = max_of(most, tiles);
  }
  const int64_t wanted = min_of<int64_t>(ceil_div(warps, gpu.multiprocessors()), most);
  return static_cast<int>(clamp_to<int64_t>(wanted, kLeastWarps, kMostWarps));
}

int token_pitch(const ProductWork& plan) {
  const TokenLayout absorbed(plan.absorption.product.input.columns, plan.type);
  return max_of(TokenLayout(plan.products[0].split_columns, plan.weight_type()).pitch, absorbed.pitch);
}

}  // namespace

BlockShape streaming_shape(DType weights) {
  return {kBlockTokens, kMostWarps * kWarpRows, weights == DType::kFloat8E4M3 ? 2 * kBatchBytes : kBatchBytes};
}

bool launch_streaming(const Gpu& gpu, const ProductWork& work) {
  BlockShape shape = streaming_shape(work.weight_type());
  ProductWork plan = divided(gpu, work, shape);
  const int tokens = work.first_input().rows;
  const int room = min_of(gpu.kernel_set().shared_bytes / token_pitch(plan), kBlockTokens);
  const bool long_strips = plan.products[0].long_strips || plan.products[1].long_strips;
  if (!plan.aligned() || long_strips || room < min_of(tokens, 8)) return false;
  const int warps = count_warps(gpu, plan);
  shape.tokens = ceil_div(tokens, ceil_div(tokens, room));
  shape.rows = warps * (work.multiplies() ? kWarpRows : kWarpChannels);
  plan = divided(gpu, work, shape);
  const int shared_bytes = shape.tokens * token_pitch(plan);
  gpu.launch(shape.tokens <= 8 ? pick_kernel<WithTiles<1>::Kernel>(work) : pick_kernel<WithTiles<4>::Kernel>(work),
             {dim3(plan.blocks()), 32 * warps, shared_bytes, work.follows}, plan);
  return true;
}

}  // namespace attnkit::cuda
