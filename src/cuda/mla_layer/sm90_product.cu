// The MLA layer's products for many tokens, which are bound by the tensor cores and by L2.
//
// A block takes items of 256 tokens by 192 rows in turn. One thread copies their tiles into a ring, across items too,
// and two warpgroups multiply 128 tokens each. If an item is a head's queries they stay in registers: the last 64
// channels are rotated, and the first 128 are the left operand for k_up, which follows through the same ring.
#include <type_traits>

#include "cuda/mla_layer/product_parts.cuh"
#include "cuda/mla_layer/sm90_tma.cuh"
#include "cuda/mla_layer/sm90_wgmma_192.cuh"

namespace attnkit::cuda {
namespace {

// For each thread. The three warpgroups start with 168 each.
constexpr int kMultiplierRegisters = 240;
constexpr int kLoaderRegisters = 3 * 168 - 2 * kMultiplierRegisters;

constexpr int kTokens = kWgmmaShape.tokens;
constexpr int kRows = kWgmmaShape.rows;
constexpr int kLineBytes = ptx::kTileRowBytes;
constexpr int kGroupThreads = 128;
constexpr int kGroups = 2;  // that multiply
constexpr int kTiles = 2;   // of 64 tokens, for each of them
constexpr int kStages = 3;
constexpr int kPlain = 128;
constexpr int kRotary = kRows - kPlain;
constexpr int kAbsorbedChannels = 128;  // in a stage
constexpr int kSlabChannels = 64;
static_assert(kTokens == 64 * kTiles * kGroups && kWgmmaShape.step_bytes == kLineBytes && kRotary == kSlabChannels);

struct Maps {
  ptx::TileMap input, weights[2], k_up;
};

struct State {
  char stages[kStages][(kTokens + kRows) * kLineBytes];
  char slabs[4 * kGroups][kTiles][16 * kLineBytes];
  RowFinish finishes[kGroups][kRows];
  float token_scales[kGroups][kGroupThreads];
  ptx::Barrier filled[kStages], freed[kStages];
};

__device__ __forceinline__ State& state() { return *reinterpret_cast<State*>(ptx::dynamic_shared()); }
__device__ __forceinline__ int lane() { return ptx::thread_index() % 32; }

// A place in the ring.
struct Cursor {
  int stage = 0;
  int round = 0;

  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(state().stages[stage]); }
  __device__ __forceinline__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    ++round;
  }
};

// Calls visit(which product, share) for each of the block's items.
template <class Visit>
__device__ __forceinline__ void for_items(const ProductWork& work, Visit visit) {
  const auto first_blocks = static_cast<unsigned>(work.products[0].blocks);
#pragma unroll 1
  for (unsigned item = blockIdx.x; item < first_blocks + work.products[1].blocks; item += gridDim.x) {
    const int which = item < first_blocks ? 0 : 1;
    const Product& product = work.products[which];
    visit(which, find_share(product, item - which * first_blocks, product.linear.weight.rows));
  }
}

template <int kElementBytes>
__device__ __forceinline__ void load_items(const ProductWork& work, const Maps& maps) {
  Cursor ring;
  const auto fill = [&](int bytes, auto load) {
    state().freed[ring.stage].wait(ring.round - 1);
    if (lane() == 0) {
      load(ring.address(), state().filled[ring.stage]);
      ptx::arrive_with_tiles(state().filled[ring.stage], bytes);
    }
    __syncwarp();
    ring.advance();
  };
  for_items(work, [&](int which, const Share& share) {
    const int input_head = work.products[0].input.head_stride == 0 ? 0 : share.head;
#pragma unroll 1
    for (int byte = share.column_begin * kElementBytes; byte < share.column_end * kElementBytes; byte += kLineBytes) {
      fill((kTokens + kRows) * kLineBytes, [&](uint32_t to, ptx::Barrier& landed) {
        ptx::load_tile(to + kTokens * kLineBytes, maps.weights[which], share.head, share.row_begin, byte, landed);
        ptx::load_tile(to, maps.input, input_head, share.first_token, byte, landed);
      });
    }
    const int head = share.row_begin / kRows;
#pragma unroll 1
    for (int byte = 0; byte < 2 * work.absorption.product.linear.weight.columns; byte += 2 * kAbsorbedChannels) {
      fill(2 * kPlain * kLineBytes, [&](uint32_t to, ptx::Barrier& landed) {
        ptx::load_tile(to, maps.k_up, head, 0, byte, landed);
        ptx::load_tile(to + kPlain * kLineBytes, maps.k_up, head, 0, byte + kLineBytes, landed);
      });
    }
  });
}

// A warp's 16 tokens by 64 channels, on their way from mma's layout to runs of 8 channels.
struct Slab {
  int tile;

  __device__ __forceinline__ char* piece(int token, int index) const {
    return state().slabs[ptx::thread_index() / 32 - 4][tile] + token * kLineBytes + (index ^ token % 8) * kPiece;
  }
  __device__ __forceinline__ uint4 read(int token, int index) const {
    return *reinterpret_cast<const uint4*>(piece(token, index));
  }

  // pair(j, line) gives the lane's two of channels 8j to 8j + 7, for token g or g + 8.
  template <class Pair>
  __device__ __forceinline__ void fill(Pair pair) const {
    __syncwarp();
    char* const row = piece(lane() % 16, lane() / 16);
#pragma unroll
    for (int k = 0; k < kSlabChannels / 16; ++k) {
      const uint32_t pairs[] = {pair(2 * k, 0), pair(2 * k, 1), pair(2 * k + 1, 0), pair(2 * k + 1, 1)};
      ptx::store_matrices(ptx::shared_address(row) ^ 2 * k * kPiece, pairs);
    }
    __syncwarp();
  }

  // `out` is where the lane's run goes for token 0.
  __device__ __forceinline__ void store(char* out, int64_t stride, int first_token, int token_end) const {
    uint4 runs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i] = read(4 * i + lane() / 8, lane() % 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + 4 * i + lane() / 8;
      if (token < token_end) *reinterpret_cast<uint4*>(out + token * stride) = runs[i];
    }
  }
};

// One warpgroup's half of an item.
template <DType kType, DType kWeights>
class Item {
 public:
  __device__ __forceinline__ Item(const Product& product, const Share& share, int group, Cursor& ring)
      : product_(product), share_(share), group_(group), ring_(ring) {}

  __device__ __forceinline__ void run(const ProductWork& work) {
    const bool bare = product_.out.dtype == DType::kInt32;
    if (!bare) load_finishes();
    Sums sums = {};
    multiply(sums);
    if (bare) return store_sums(sums);
    if (!work.absorbs()) return store_results(sums);
    // The rotary channels leave the registers first, to make room for the rounded queries.
    Queries queries;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto pair = finisher(sums, tile);
      Slab{tile}.fill([&](int j, int line) { return pair(kPlain / 8 + j, line); });
    }
#pragma unroll
    for (int j = 0; j < kPlain / 8; ++j) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) queries[i / 2][j / 2][j % 2 * 2 + i % 2] = finisher(sums, i / 2)(j, i % 2);
    }
    for (auto& tile : queries) ptx::pin(tile);
    rotate(work.absorption);
    absorb(work.absorption.product, queries);
  }

 private:
  static constexpr bool kInteger = kWeights == DType::kInt8;
  using Sums = std::conditional_t<kInteger, int32_t, float>[kTiles][kRows / 8][4];
  using Queries = uint32_t[kTiles][kPlain / 16][4];  // as the left operand of a product

  // The first of this warp's 16 tokens in a tile.
  __device__ __forceinline__ int first_token(int tile) const {
    return share_.first_token + (group_ * kTiles + tile) * 64 + ptx::thread_index() / 32 % 4 * 16;
  }
  __device__ __forceinline__ int token_end() const { return product_.input.rows; }
  __device__ __forceinline__ int head() const { return share_.row_begin / kRows; }

  __device__ __forceinline__ void load_finishes() const {
    ptx::sync_threads(1 + group_, kGroupThreads);
#pragma unroll 1
    for (int row = ptx::thread_index() % kGroupThreads; row < kRows; row += kGroupThreads) {
      state().finishes[group_][row] = product_.linear.finish(min_of(share_.row_begin + row, share_.row_end - 1));
    }
    if constexpr (kInteger) {
      const int own = ptx::thread_index() % kGroupThreads;
      const int token = min_of(share_.first_token + group_ * kGroupThreads + own, token_end() - 1);
      state().token_scales[group_][own] = product_.token_scales ? product_.token_scales[token] : 1.F;
    }
    ptx::sync_threads(1 + group_, kGroupThreads);
  }

  __device__ __forceinline__ void multiply(Sums& sums) {
    int spent = -1;
    for (auto& tile : sums) ptx::pin(tile);
#pragma unroll 1
    for (int column = share_.column_begin; column < share_.column_end; column += kLineBytes / (kInteger ? 1 : 2)) {
      state().filled[ring_.stage].wait(ring_.round);
      const uint64_t tokens = ptx::describe_matrix(ring_.address() + group_ * kTiles * 64 * kLineBytes, 0);
      const uint64_t rows = ptx::describe_matrix(ring_.address() + kTokens * kLineBytes, 0);
      ptx::begin_products();
#pragma unroll
      for (int at = 0; at < kLineBytes; at += 32) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::wgmma_192<kWeights>(sums[tile], tokens + (tile * 64 * kLineBytes + at) / 16, rows + at / 16);
        }
      }
      ptx::commit_products();
      ptx::wait_products<1>();
      if (spent >= 0) state().freed[spent].arrive_warp();
      spent = ring_.stage;
      ring_.advance();
    }
    ptx::wait_products<0>();
    for (auto& tile : sums) ptx::pin(tile);
    state().freed[spent].arrive_warp();
  }

  __device__ __forceinline__ void store_sums(const Sums& sums) const {
    char* out = row_result(product_, share_, share_.row_begin) + lane() % 4 * 8;
    const int rows = share_.row_end - share_.row_begin;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int token = first_token(i / 2) + i % 2 * 8 + lane() / 4;
      auto* to = reinterpret_cast<uint2*>(out + token * product_.out.stride[0]);
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        const auto* two = &sums[i / 2][j][i % 2 * 2];
        if (token < token_end() && 8 * j < rows)
          to[4 * j] = make_uint2(bits_as<uint32_t>(two[0]), bits_as<uint32_t>(two[1]));
      }
    }
  }

  // A tile's results, finished and rounded, as Slab::fill asks for them.
  __device__ __forceinline__ auto finisher(const Sums& sums, int tile) const {
    const float* token_scales = state().token_scales[group_] + tile * 64 + ptx::thread_index() / 32 % 4 * 16;
    const float upper = kInteger ? token_scales[lane() / 4] : 1.F;
    const float lower = kInteger ? token_scales[lane() / 4 + 8] : 1.F;
    const RowFinish* finishes = state().finishes[group_] + lane() % 4 * 2;
    return [=, &sums](int j, int line) {
      const float scale = line == 0 ? upper : lower;
      return ptx::make_pair<kType>(finishes[8 * j](sums[tile][j][2 * line], scale),
                                   finishes[8 * j + 1](sums[tile][j][2 * line + 1], scale));
    };
  }

  __device__ __forceinline__ void store_results(const Sums& sums) const {
#pragma unroll
    for (int first = 0; first < kRows; first += kSlabChannels) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto pair = finisher(sums, tile);
        Slab{tile}.fill([&](int j, int line) { return pair(first / 8 + j, line); });
      }
      const int row = share_.row_begin + first + lane() % 8 * kResultRun;
      char* out = row_result(product_, share_, row);
#pragma unroll 1
      for (int tile = 0; tile < kTiles; ++tile) {
        Slab{tile}.store(out, product_.out.stride[0], first_token(tile), row < share_.row_end ? token_end() : 0);
      }
    }
  }

  // Lane 4g + t turns pairs 8t to 8t + 7 of tokens g and g + 8.
  __device__ __forceinline__ void rotate(const Absorption& absorption) const {
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      const Slab slab{tile};
      const int token = first_token(tile) + lane() / 4;
      const RotaryRun<kType> runs[] = {{absorption, min_of(token, token_end() - 1), lane() % 4},
                                       {absorption, min_of(token + 8, token_end() - 1), lane() % 4}};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int line = 8 * i + lane() / 4;
        if (token + 8 * i >= token_end()) break;
        runs[i].store(head(), slab.read(line, runs[i].piece(0)), slab.read(line, runs[i].piece(1)));
      }
    }
  }

  __device__ __forceinline__ void absorb(const Product& product, const Queries& queries) {
    const int rank = product.linear.weight.columns;
#pragma unroll 1
    for (int first = 0; first < rank; first += kAbsorbedChannels) {
      float sums[kTiles][kAbsorbedChannels / 8][4];
      state().filled[ring_.stage].wait(ring_.round);
      const uint64_t k_up = ptx::describe_matrix(ring_.address(), kPlain * kLineBytes);
      ptx::begin_products();
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::wgmma<kType, false, true>(sums[tile], queries[tile][0], k_up);
#pragma unroll
        for (int k = 1; k < kPlain / 16; ++k)
          ptx::wgmma<kType, true, true>(sums[tile], queries[tile][k], k_up + k * kLineBytes);
      }
      ptx::commit_products();
      ptx::wait_products<0>();
      for (auto& tile : sums) ptx::pin(tile);
      state().freed[ring_.stage].arrive_warp();
      ring_.advance();
#pragma unroll
      for (int slab = 0; slab < kAbsorbedChannels / kSlabChannels; ++slab) {
        const int channel = first + slab * kSlabChannels + lane() % 8 * kResultRun;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Slab{tile}.fill([&](int j, int line) {
            const float* two = &sums[tile][slab * kSlabChannels / 8 + j][2 * line];
            return ptx::make_pair<kType>(two[0], two[1]);
          });
          Slab{tile}.store(product.out.at(0, head(), channel), product.out.stride[0], first_token(tile),
                           channel < rank ? token_end() : 0);
        }
      }
    }
  }

  const Product& product_;
  const Share share_;
  const int group_;
  Cursor& ring_;
};

template <DType kType, DType kWeights>
__global__ void __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    multiply_items(const __grid_constant__ Maps maps, const __grid_constant__ ProductWork work) {
  if (threadIdx.x < kStages) {
    state().filled[threadIdx.x].init(1);
    state().freed[threadIdx.x].init(4 * kGroups);
    ptx::fence_shared_for_wgmma();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  // Shuffled, so that the compiler knows it is the same in all lanes.
  const int group = __shfl_sync(~0U, static_cast<int>(threadIdx.x / kGroupThreads), 0) - 1;
  if (group < 0) {
    ptx::give_up_registers<kLoaderRegisters>();
    if (threadIdx.x < 32) load_items<kWeights == DType::kInt8 ? 1 : 2>(work, maps);
    return;
  }
  ptx::claim_registers<kMultiplierRegisters>();
  Cursor ring;
  for_items(work, [&](int which, const Share& share) {
    Item<kType, kWeights>(work.products[which], share, group, ring).run(work);
  });
}

template <DType kType>
auto pick_kernel(DType weights) {
  return weights == DType::kInt8 ? multiply_items<kType, DType::kInt8> : multiply_items<kType, kType>;
}

// Heads that share their rows are one head to a map.
Matrix distinct_heads(Matrix matrix) {
  if (matrix.head_stride == 0) matrix.heads = 1;
  return matrix;
}

bool can_map(const Matrix& matrix) {
  return !matrix || (matrix.column.linear() && matrix.row.inner > 0 && (matrix.heads == 1 || matrix.head_stride > 0));
}

bool can_absorb(const Absorption& absorption) {
  return absorption.product.linear.weight.rows == kPlain && absorption.rotation.width == kRotary &&
         absorption.turns_in_runs && absorption.product.out.dtype != DType::kInt8;
}

}  // namespace

bool launch_wgmma(const Gpu& gpu, const ProductWork& work) {
  if (!work.multiplies() || work.weight_type() == DType::kFloat8E4M3) return false;
  const ProductWork plan = divided(gpu, work, kWgmmaShape);
  if (plan.absorbs() && !can_absorb(plan.absorption)) return false;
  const Matrix input = distinct_heads(plan.products[0].input);
  const Matrix& first = plan.products[0].linear.weight;
  const Matrix& second = plan.products[1].linear.weight;
  const Matrix& k_up = plan.absorption.product.linear.weight;
  if (!plan.aligned() || !can_map(input) || !can_map(first) || !can_map(second) || !can_map(k_up)) return false;

  const auto map = [&](const Matrix& matrix, int rows) {
    return matrix ? ptx::map_tiles(gpu, matrix, rows) : ptx::TileMap{};
  };
  const Maps maps{map(input, kTokens), {map(first, kRows), map(second, kRows)}, map(k_up, kPlain)};
  const auto kernel = work.type == DType::kBFloat16 ? pick_kernel<DType::kBFloat16>(first.dtype)
                                                    : pick_kernel<DType::kFloat16>(first.dtype);
  const int64_t blocks = min_of<int64_t>(plan.blocks(), gpu.multiprocessors());
  gpu.launch(kernel, {dim3(blocks), (kGroups + 1) * kGroupThreads, sizeof(State), work.follows}, maps, plan);
  return true;
}

}  // namespace attnkit::cuda
