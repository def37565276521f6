#include <algorithm>
#include <limits>

#include "cuda/mla_layer/product_tile.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kMaxSplits = 16;

struct Work {
  Product products[2];
  Absorption absorption;  // with a product, it follows in the same blocks
  int stages;
  bool follows;
};

// Blocks that share weights are neighbours, so that all but one of them find those in L2.
template <class Tile>
__device__ __forceinline__ Share find_share(const Product& product, unsigned block, int rows) {
  const unsigned token_tiles = ceil_div(product.input.rows, Tile::kTokens);
  const unsigned row_blocks = ceil_div(rows, product.block_rows);
  Share share;
  share.first_token = block % token_tiles * Tile::kTokens;
  block /= token_tiles;
  share.row_begin = block % row_blocks * product.block_rows;
  share.row_end = min_of(share.row_begin + product.block_rows, rows);
  block /= row_blocks;
  share.split = block % product.splits;
  share.head = block / product.splits;
  share.column_begin = share.split * product.split_columns;
  share.column_end = min_of(share.column_begin + product.split_columns, product.input.columns);
  return share;
}

// Asks L2 for the start of a block's weights. Memory is otherwise idle while the small kernel before this one runs.
__device__ __forceinline__ void prefetch(const Matrix& weight, int head, int row_begin, int row_end, int column_begin,
                                         int column_end, int element_bytes) {
  constexpr int kMostBytes = 128 << 10;
  constexpr int kLineBytes = 64;
  const int line_columns = kLineBytes / element_bytes;
  const int row_lines = ceil_div(column_end - column_begin, line_columns);
  if (row_lines <= 0) return;
  const int lines = min_of(min_of(row_end - row_begin, kMostBytes / kLineBytes) * row_lines, kMostBytes / kLineBytes);
  for (int line = threadIdx.x; line < lines; line += kProductThreads) {
    ptx::prefetch_l2(weight.at(head, row_begin + line / row_lines, column_begin + line % row_lines * line_columns));
  }
}

template <DType kType>
__device__ __forceinline__ void rotate_queries(const Absorption& absorption, int head, int first_token, int tokens) {
  constexpr int kBatch = 4;  // pairs whose loads are in flight together
  const Rotation& rotation = absorption.rotation;
  const Matrix& q = absorption.product.input;
  const int half = rotation.width / 2;
  const int pairs = tokens * half;
#pragma unroll 1
  for (int first = threadIdx.x; first < pairs; first += kBatch * kProductThreads) {
    float x[kBatch], y[kBatch];
    char* to[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const unsigned pair = min_of(first + k * kProductThreads, pairs - 1);
      const int token = first_token + pair / half;
      const int i = pair % half;
      const auto* from = reinterpret_cast<const uint16_t*>(q.data + head * q.head_stride + token * q.row.inner);
      const float a = widen(kType, from[q.columns + rotation.first(i)]);
      const float b = widen(kType, from[q.columns + rotation.second(i)]);
      const float2* angles = absorption.angles + int64_t{token} * rotation.width + i;
      x[k] = rotation.cos ? a * angles[0].x - b * angles[0].y : a;
      y[k] = rotation.cos ? b * angles[half].x + a * angles[half].y : b;
      to[k] = absorption.out_rope.at(token, head, i);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k * kProductThreads >= pairs) break;
      const uint32_t pair = ptx::make_pair<kType>(x[k], y[k]);
      *reinterpret_cast<uint16_t*>(to[k]) = pair & 0xFFFF;
      *reinterpret_cast<uint16_t*>(to[k] + half * absorption.out_rope.stride[2]) = pair >> 16;
    }
  }
}

template <class Tile, DType kType, DType kWeights>
__global__ void __launch_bounds__(kProductThreads, Tile::kRows <= 64 ? 2 : 1)
    multiply_tiles(const __grid_constant__ Work work) {
  const Product& absorbed = work.absorption.product;
  const Matrix& k_up = absorbed.linear.weight;
  const bool multiplies = work.products[0].blocks != 0;
  const bool second = blockIdx.x >= work.products[0].blocks;

  if (multiplies) {
    const Product& product = work.products[second ? 1 : 0];
    const Matrix& weight = product.linear.weight;
    const Share share = find_share<Tile>(product, blockIdx.x - (second ? work.products[0].blocks : 0), weight.rows);
    if (work.follows && share.first_token == 0) {
      prefetch(weight, share.head, share.row_begin, share.row_end, share.column_begin, share.column_end,
               kWeights == kType ? 2 : 1);
    }
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    TileProduct<Tile, kType, kWeights, false>(product, share, work.stages).run();
  } else {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }
  if (absorbed.blocks == 0) return;

  const Share share = find_share<Tile>(absorbed, blockIdx.x, k_up.columns);
  if (share.row_begin == 0) {
    if (share.first_token == 0) prefetch(k_up, share.head, 0, k_up.rows, 0, share.row_end, 2);
    const int tokens = min_of(absorbed.input.rows - share.first_token, int{Tile::kTokens});
    rotate_queries<kType>(work.absorption, share.head, share.first_token, tokens);
  }
  TileProduct<Tile, kType, kType, true>(absorbed, share, work.stages).run();
}

template <class Tile, DType kType>
auto pick_kernel(DType weights) {
  if (weights == DType::kInt8) return multiply_tiles<Tile, kType, DType::kInt8>;
  if (weights == DType::kFloat8E4M3) return multiply_tiles<Tile, kType, DType::kFloat8E4M3>;
  return multiply_tiles<Tile, kType, kType>;
}

template <class Tile>
auto pick_kernel(DType type, DType weights) {
  return type == DType::kBFloat16 ? pick_kernel<Tile, DType::kBFloat16>(weights)
                                  : pick_kernel<Tile, DType::kFloat16>(weights);
}

// Makes one matrix of the heads if they share their input and lie end to end, so that they can share tiles.
void join_heads(Product& product) {
  Matrix& weight = product.linear.weight;
  if (product.input.head_stride != 0 || !weight.row.linear() || weight.rows % kResultRun != 0) return;
  if (weight.head_stride != weight.rows * weight.row.inner) return;
  weight.rows *= weight.heads;
  weight.heads = 1;
}

}  // namespace

bool loads_in_pieces(const Matrix& matrix) {
  const int64_t size = size_of(matrix.dtype);
  const int64_t strip_bytes = matrix.column.linear() ? 0 : size << matrix.column.shift;
  const int64_t every_step = reinterpret_cast<intptr_t>(matrix.data) | matrix.head_stride | matrix.row.inner |
                             matrix.column.outer | strip_bytes | matrix.columns * size;
  return matrix.row.linear() && matrix.column.inner == size && every_step % kPiece == 0;
}

bool ProductLauncher::small() const { return tokens_ <= 2 * StreamingTile::kTokens; }

ProductLauncher::Shape ProductLauncher::shape() const {
  if (small()) return {StreamingTile::kTokens, StreamingTile::kRows, StreamingTile::kStepBytes};
  return {LargeTile::kTokens, LargeTile::kRows, LargeTile::kStepBytes};
}

bool ProductLauncher::heads_fill_gpu(int heads) const {
  return 5 * int64_t{heads} * ceil_div(tokens_, shape().tokens) >= 2 * gpu_.multiprocessors();
}

int ProductLauncher::best_splits(std::span<const Matrix> weights) const {
  int64_t tiles = 0;
  for (const Matrix& weight : weights) tiles += ceil_div(weight.rows, shape().rows);
  tiles *= ceil_div(tokens_, shape().tokens);
  const int steps = ceil_div(weights[0].columns * (weights[0].dtype == DType::kInt8 ? 1 : 2), shape().step_bytes);

  // In steps: a block takes a few to start and to store, and each split's sums must be read again.
  constexpr int kBlockOverhead = 3;
  constexpr double kTokensReadPerStep = 384;
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int splits = 1; splits <= kMaxSplits; ++splits) {
    const int split_steps = ceil_div(steps, splits);
    if (ceil_div(steps, split_steps) != splits) continue;
    const int64_t waves = ceil_div(tiles * splits, gpu_.multiprocessors());
    const double cost =
        static_cast<double>(waves * (split_steps + kBlockOverhead)) + splits * tokens_ / kTokensReadPerStep;
    if (cost < least) {
      least = cost;
      best = splits;
    }
  }
  return best;
}

// `product.out_head_rows` must hold the number of results per head.
Product ProductLauncher::planned(Product product, int block_rows) const {
  const Matrix& weight = product.linear.weight;
  const View& out = product.out;
  const int step_columns = shape().step_bytes / size_of(product.input.dtype);
  product.block_rows = block_rows;
  product.split_columns = round_up(ceil_div(product.input.columns, product.splits), step_columns);
  product.loads_aligned = loads_in_pieces(product.input) && loads_in_pieces(weight);
  const int size = size_of(out.dtype);
  product.stores_aligned =
      out.stride[2] == size && (block_rows | product.out_head_rows) % kResultRun == 0 &&
      (reinterpret_cast<intptr_t>(out.data) | out.stride[0] | out.stride[1]) % (kResultRun * size) == 0;
  product.blocks = int64_t{weight.heads} * product.splits * ceil_div(tokens_, shape().tokens);
  return product;
}

void ProductLauncher::multiply(const Product& first, const Product& second, bool follows) const {
  Product products[] = {first, second};
  for (Product& product : products) {
    if (!product.linear) continue;
    product.out_head_rows = product.linear.weight.rows;
    join_heads(product);
    product = planned(product, shape().rows);
    product.blocks *= ceil_div(product.linear.weight.rows, product.block_rows);
  }
  launch(products[0], products[1], {}, follows);
}

void ProductLauncher::absorb(const Absorption& absorption) const {
  Absorption plan = absorption;
  const int rank = plan.product.out_head_rows = absorption.product.linear.weight.columns;
  plan.product = planned(plan.product, small() ? shape().rows : rank);
  plan.product.blocks *= ceil_div(rank, plan.product.block_rows);
  launch({}, {}, plan, true);
}

void ProductLauncher::multiply_and_absorb(const Product& q_up, const Absorption& absorption) const {
  const Matrix& k_up = absorption.product.linear.weight;
  Absorption plan = absorption;
  plan.product.out_head_rows = k_up.columns;
  plan.product = planned(plan.product, k_up.columns);
  Product queries = q_up;
  queries.out_head_rows = q_up.linear.weight.rows;
  queries = planned(queries, queries.out_head_rows / k_up.heads);
  queries.blocks *= k_up.heads;
  launch(queries, {}, plan, true);
}

void ProductLauncher::launch(const Product& first, const Product& second, const Absorption& absorption,
                             bool follows) const {
  const int64_t blocks = std::max(first.blocks + second.blocks, absorption.product.blocks);
  if (blocks > std::numeric_limits<int>::max()) gpu_.check(cudaErrorInvalidConfiguration);
  const int stage_bytes = small() ? StreamingTile::kStageBytes : LargeTile::kStageBytes;
  int stages = std::min(gpu_.kernel_set().shared_bytes / stage_bytes, small() ? 4 : 3);
  // A second block on a multiprocessor is worth more than a fourth stage.
  if (blocks > gpu_.multiprocessors() && gpu_.blocks_that_fit(stages * stage_bytes) < 2 && stages == 4 &&
      gpu_.blocks_that_fit(3 * stage_bytes) >= 2) {
    stages = 3;
  }
  const DType weights = first.linear ? first.linear.weight.dtype : type_;
  gpu_.launch(small() ? pick_kernel<StreamingTile>(type_, weights) : pick_kernel<LargeTile>(type_, weights),
              {dim3(blocks), kProductThreads, stages * stage_bytes, follows},
              Work{{first, second}, absorption, stages, follows && tokens_ <= kDecodeTokens});
}

}  // namespace attnkit::cuda
