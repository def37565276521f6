#include "cuda/mla_layer/product_tile.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kMostRowTiles = 8;

template <DType kType, DType kWeights>
__global__ void __launch_bounds__(kProductThreads, 1)
    multiply_tiles(const __grid_constant__ ProductWork work, int stages) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (work.multiplies()) {
    const bool second = blockIdx.x >= work.products[0].blocks;
    const Product& product = work.products[second ? 1 : 0];
    const unsigned block = blockIdx.x - (second ? work.products[0].blocks : 0);
    TileProduct<kType, kWeights, false>(product, find_share(product, block, product.linear.weight.rows), stages).run();
  }
  if (!work.absorbs()) return;
  const Product& product = work.absorption.product;
  const Share share = find_share(product, blockIdx.x, product.linear.weight.columns);
  TileProduct<kType, kType, true> absorption(product, share, stages);
  if (share.row_begin == 0) rotate_queries<kType>(work.absorption, share.head, share.first_token, share.tokens);
  absorption.run();
}

template <DType kType, DType kWeights>
struct TileKernel {
  static constexpr auto kEntry = multiply_tiles<kType, kWeights>;
};

// A block takes several tiles of rows where that leaves no multiprocessor with more of them.
int count_block_rows(const Gpu& gpu, const ProductWork& work) {
  const auto load = [&](int tiles) {
    const BlockShape shape{kTileShape.tokens, tiles * kTileShape.rows, kTileShape.step_bytes};
    return tiles * ceil_div(divided(gpu, work, shape).blocks(), gpu.multiprocessors());
  };
  const int64_t least = load(1);
  int tiles = static_cast<int>(min_of<int64_t>(least, kMostRowTiles));
  while (load(tiles) > least) --tiles;
  return tiles * kTileShape.rows;
}

}  // namespace

void launch_tiles(const Gpu& gpu, const ProductWork& work) {
  BlockShape shape = kTileShape;
  shape.rows = work.absorbs() ? work.absorption.product.linear.weight.columns : count_block_rows(gpu, work);
  const ProductWork plan = divided(gpu, work, shape);
  const int stages = min_of(gpu.kernel_set().shared_bytes / Tile::kStageBytes, 3);
  gpu.launch(pick_kernel<TileKernel>(work),
             {dim3(plan.blocks()), kProductThreads, stages * Tile::kStageBytes, work.follows}, plan, stages);
}

}  // namespace attnkit::cuda
