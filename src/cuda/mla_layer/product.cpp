#include "cuda/mla_layer/product.h"

#include <limits>

namespace attnkit::cuda {
namespace {

constexpr int kMaxSplits = 16;

// Makes one matrix of the heads if they share their input and lie end to end, so that they can share tiles.
void join_heads(Product& product) {
  Matrix& weight = product.linear.weight;
  if (product.input.head_stride != 0 || !weight.row.linear() || weight.rows % kResultRun != 0) return;
  if (weight.head_stride != weight.rows * weight.row.inner) return;
  weight.rows *= weight.heads;
  weight.heads = 1;
}

// `rows` counts the results of one of the weight's heads.
void divide(Product& product, int rows, BlockShape shape) {
  const Matrix& weight = product.linear.weight;
  const View& out = product.out;
  product.block_tokens = shape.tokens;
  product.block_rows = shape.rows;
  product.token_tiles = ceil_div(product.input.rows, shape.tokens);
  product.row_blocks = ceil_div(rows, shape.rows);
  const int step_columns = shape.step_bytes / size_of(product.input.dtype);
  product.split_columns = round_up(ceil_div(product.input.columns, product.splits), step_columns);
  product.blocks = int64_t{weight.heads} * product.splits * product.row_blocks * product.token_tiles;
  product.loads_aligned = loads_in_pieces(product.input) && loads_in_pieces(weight);
  product.long_strips = !weight.column.linear() && size_of(weight.dtype) << weight.column.shift > 4 * kPiece;
  const int size = size_of(out.dtype);
  product.stores_aligned =
      out.stride[2] == size && (shape.rows | product.out_head_rows) % kResultRun == 0 &&
      (reinterpret_cast<intptr_t>(out.data) | out.stride[0] | out.stride[1]) % min_of(kResultRun * size, kPiece) == 0;
}

// Splits are chosen for this shape, so that they do not depend on addresses.
BlockShape likely_shape(const Gpu& gpu, int tokens, DType weights) {
  if (tokens <= kMostStreamedTokens) return streaming_shape(weights);
  return gpu.kernel_set().hopper && weights != DType::kFloat8E4M3 ? kWgmmaShape : kTileShape;
}

// Whether a block for each head's tokens keeps enough multiprocessors loading.
bool heads_fill_gpu(const Gpu& gpu, const Matrix& queries) {
  const int block_tokens =
      queries.rows <= kMostStreamedTokens ? streaming_shape(queries.dtype).tokens : kTileShape.tokens;
  return 5 * int64_t{queries.heads} * ceil_div(queries.rows, block_tokens) >= 2 * int64_t{gpu.multiprocessors()};
}

}  // namespace

bool loads_in_pieces(const Matrix& matrix) {
  const int64_t size = size_of(matrix.dtype);
  const int64_t strip_bytes = matrix.column.linear() ? 0 : size << matrix.column.shift;
  const int64_t every_step = reinterpret_cast<intptr_t>(matrix.data) | matrix.head_stride | matrix.row.inner |
                             matrix.column.outer | strip_bytes | matrix.columns * size;
  return matrix.row.linear() && matrix.column.inner == size && every_step % kPiece == 0;
}

bool ProductWork::aligned() const {
  const auto fine = [](const Product& product) {
    return !product.linear || (product.loads_aligned && product.stores_aligned);
  };
  return fine(products[0]) && fine(products[1]) && fine(absorption.product);
}

ProductWork divided(const Gpu& gpu, ProductWork work, BlockShape shape) {
  if (work.absorbs()) {
    Product& product = work.absorption.product;
    const Matrix& k_up = product.linear.weight;
    product.out_head_rows = k_up.columns;
    divide(product, k_up.columns, {shape.tokens, work.multiplies() ? k_up.columns : shape.rows, shape.step_bytes});
    shape.rows = work.products[0].linear.weight.rows / k_up.heads;
    const View& rope = work.absorption.out_rope;
    const int width = work.absorption.rotation.width;
    work.absorption.turns_in_runs =
        product.loads_aligned && work.absorption.rotation.cos && width % (2 * kResultRun) == 0 && rope.stride[2] == 2 &&
        (reinterpret_cast<intptr_t>(rope.data) | rope.stride[0] | rope.stride[1]) % kPiece == 0;
  }
  for (Product& product : work.products) {
    if (!product.linear) continue;
    product.out_head_rows = product.linear.weight.rows;
    join_heads(product);
    divide(product, product.linear.weight.rows, shape);
  }
  if (work.blocks() > std::numeric_limits<int>::max()) gpu.check(cudaErrorInvalidConfiguration);
  return work;
}

int best_splits(const Gpu& gpu, int tokens, std::span<const Matrix> weights) {
  const BlockShape shape = likely_shape(gpu, tokens, weights[0].dtype);
  int64_t tiles = 0;
  for (const Matrix& weight : weights) tiles += ceil_div(weight.rows, shape.rows);
  tiles *= ceil_div(tokens, shape.tokens);
  const int steps = ceil_div(weights[0].columns * (weights[0].dtype == DType::kInt8 ? 1 : 2), shape.step_bytes);

  // In steps: a block takes a few to start and to store, and each split's sums must be read again.
  constexpr int kBlockOverhead = 3;
  constexpr double kTokensReadPerStep = 384;
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int splits = 1; splits <= kMaxSplits; ++splits) {
    const int split_steps = ceil_div(steps, splits);
    if (ceil_div(steps, split_steps) != splits) continue;
    const int64_t waves = ceil_div(tiles * splits, gpu.multiprocessors());
    const double cost =
        static_cast<double>(waves * (split_steps + kBlockOverhead)) + splits * tokens / kTokensReadPerStep;
    if (cost < least) {
      least = cost;
      best = splits;
    }
  }
  return best;
}

void launch_products(const Gpu& gpu, const ProductWork& work) {
  const int tokens = work.first_input().rows;
  if constexpr (ATTNKIT_WITH_HOPPER) {
    if (tokens > kMostStreamedTokens && gpu.kernel_set().hopper && launch_wgmma(gpu, work)) return;
  }
  if (work.multiplies() && work.absorbs() && !work.one_launch &&
      (tokens > kDecodeTokens || !heads_fill_gpu(gpu, work.absorption.product.input))) {
    launch_products(gpu, {{work.products[0]}, {}, work.type, work.follows});
    launch_products(gpu, {{}, work.absorption, work.type, true});
  } else if (tokens > kMostStreamedTokens || !launch_streaming(gpu, work)) {
    launch_tiles(gpu, work);
  }
}

}  // namespace attnkit::cuda
