// Products of tokens with weight matrices on tensor cores, as the MLA layer's operators launch them.
#pragma once

#include <span>

#include "core/mla_layer_problem.h"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {

// Up to this many tokens, the time goes into launches and into streaming the weights.
constexpr int kDecodeTokens = 128;

constexpr int kPiece = 16;  // bytes in a vector access, and in a row of an ldmatrix

// A lane stores this many adjacent results at once.
constexpr int kResultRun = 8;

// out[token, head, row] = the finished sum over columns of input[head, token, column] * weight[head, row, column].
struct Product {
  Matrix input;
  Linear linear;
  const float* token_scales = nullptr;  // beside int8 weights; 1 if null
  // [token, head, row, split]. An int32 view takes the bits of each split's bare sums, in whole runs of kResultRun.
  View out;
  View out_scale;  // [head], for an int8 out
  int splits = 1;  // of the columns, among blocks

  // Set by `divided`.
  int block_tokens = 0;
  int block_rows = 0;
  int token_tiles = 0;
  int row_blocks = 0;
  int split_columns = 0;
  int out_head_rows = 0;  // heads that share an input become one matrix, with this many rows for each
  int64_t blocks = 0;
  bool loads_aligned = false;
  bool long_strips = false;  // whether the weights lack one stride from 64 bytes of a row to the next
  bool stores_aligned = false;
};

// A head's queries times k_up, whose rows are the axis that is summed, and the rotation of its rotary channels.
struct Absorption {
  Product product;  // its input goes on after the last column, with the rotary channels
  Rotation rotation;
  const float2* angles = nullptr;  // [token, channel]: cosine and sine, if there is a rotation
  View out_rope;
  bool turns_in_runs = false;  // set by `divided`: whether RotaryRun applies
};

// One or two products with one input and weights of one type, an absorption, or q_up and then the absorption in the
// same blocks, a head to each.
struct ProductWork {
  Product products[2];
  Absorption absorption;
  DType type = DType::kNone;  // of the results
  bool follows = false;       // whether this call has already launched a kernel
  bool one_launch = false;    // even if two would be quicker

  ATTNKIT_INLINE bool multiplies() const { return static_cast<bool>(products[0].linear); }
  ATTNKIT_INLINE bool absorbs() const { return static_cast<bool>(absorption.product.linear); }
  const Matrix& first_input() const { return multiplies() ? products[0].input : absorption.product.input; }
  DType weight_type() const { return multiplies() ? products[0].linear.weight.dtype : type; }
  int64_t blocks() const { return max_of(products[0].blocks + products[1].blocks, absorption.product.blocks); }
  // Whether every matrix is read and written in pieces of 16 bytes.
  bool aligned() const;
};

// A block's part of a product. Splits are whole steps.
struct BlockShape {
  int tokens = 0;
  int rows = 0;
  int step_bytes = 0;  // of a token's input
};

ProductWork divided(const Gpu& gpu, ProductWork work, BlockShape shape);

// The number of splits that fills the GPU best, for matrices that run in one launch.
int best_splits(const Gpu& gpu, int tokens, std::span<const Matrix> weights);
// With the first of the kernels below that takes the work. An absorption may get a launch of its own.
void launch_products(const Gpu& gpu, const ProductWork& work);

// For a few tokens: weights go from memory straight to registers. False if the work is not aligned or does not fit.
constexpr int kMostStreamedTokens = 64;
BlockShape streaming_shape(DType weights);
bool launch_streaming(const Gpu& gpu, const ProductWork& work);

// For many tokens on Hopper, in sm90_product.cu. False if the work is not aligned, has float8 weights, or absorbs
// heads of other widths than DeepSeek's.
constexpr BlockShape kWgmmaShape{256, 192, 128};
bool launch_wgmma(const Gpu& gpu, const ProductWork& work);

// For any work. Each warp's 64 x 64 sums keep shared memory just ahead of the tensor cores.
constexpr BlockShape kTileShape{128, 256, 128};
void launch_tiles(const Gpu& gpu, const ProductWork& work);

// Whether cp.async can fetch a matrix's rows in pieces of 16 bytes.
bool loads_in_pieces(const Matrix& matrix);

}  // namespace attnkit::cuda
