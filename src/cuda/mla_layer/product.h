// Products of tokens with weight matrices on tensor cores, as the MLA layer's operators launch them.
#pragma once

#include <span>

#include "core/mla_layer_problem.h"
#include "cuda/gpu.h"

namespace attnkit::cuda {

// Up to this many tokens, the time goes into launches and into streaming the weights.
constexpr int kDecodeTokens = 128;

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

  // Set by ProductLauncher.
  int block_rows = 0;
  int split_columns = 0;
  int out_head_rows = 0;  // heads that share an input become one matrix, with this many rows for each
  int64_t blocks = 0;
  bool loads_aligned = false;
  bool stores_aligned = false;
};

// A head's queries times k_up, whose rows are the axis that is summed, and the rotation of its rotary channels.
struct Absorption {
  Product product;  // its input goes on after the last column, with the rotary channels
  Rotation rotation;
  const float2* angles = nullptr;  // [token, channel]: cosine and sine, if there is a rotation
  View out_rope;
};

class ProductLauncher {
 public:
  ProductLauncher(const Gpu& gpu, DType type, int tokens) : gpu_(gpu), type_(type), tokens_(tokens) {}

  // The number of splits that fills the GPU best, for matrices that run in one launch.
  int best_splits(std::span<const Matrix> weights) const;
  // Whether a block for each head's tokens keeps enough multiprocessors loading.
  bool heads_fill_gpu(int heads) const;

  // One or two products with weights of one type. `follows` says that this call has already launched a kernel.
  void multiply(const Product& first, const Product& second, bool follows) const;
  void absorb(const Absorption& absorption) const;
  // Both in one launch: a block makes one head's queries, and then absorbs them.
  void multiply_and_absorb(const Product& q_up, const Absorption& absorption) const;

 private:
  struct Shape {
    int tokens, rows, step_bytes;
  };

  bool small() const;
  Shape shape() const;
  Product planned(Product product, int block_rows) const;
  void launch(const Product& first, const Product& second, const Absorption& absorption, bool follows) const;

  const Gpu& gpu_;
  DType type_;
  int tokens_;
};

// Whether cp.async can fetch a matrix's rows in pieces of 16 bytes.
bool loads_in_pieces(const Matrix& matrix);

}  // namespace attnkit::cuda
