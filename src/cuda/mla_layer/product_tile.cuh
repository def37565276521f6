// One block's share of a Product. Tiles of tokens and of weights go through a ring of stages in shared memory, which
// keeps filling from one tile of rows into the next, so that a block's stream of weights never pauses.
#pragma once

#include <type_traits>

#include "cuda/mla_layer/product.h"
#include "cuda/ptx.cuh"

namespace attnkit::cuda {

constexpr int kProductThreads = 256;
constexpr int kPiece = 16;  // bytes in a cp.async, and in a row of an ldmatrix

template <int kTokensV, int kRowsV, int kStepBytesV>
struct TileShape {
  static constexpr int kTokens = kTokensV;
  static constexpr int kRows = kRowsV;
  static constexpr int kStepBytes = kStepBytesV;  // of each token's input, per stage
  static constexpr int kStageBytes = (kTokens + kRows) * kStepBytes;
  // The warps form a grid of 2 by 4.
  static constexpr int kWarpTokens = kTokens / 2;
  static constexpr int kWarpRows = kRows / 4;
};

// Few rows give many blocks, and long steps give long reads from each row.
using StreamingTile = TileShape<32, 64, 256>;
// Each warp's 64 x 64 sums keep shared memory just ahead of the tensor cores.
using LargeTile = TileShape<128, 256, 128>;

struct Share {
  int head = 0;
  int first_token = 0;
  int row_begin = 0, row_end = 0;
  int column_begin = 0, column_end = 0;
  int split = 0;
};

// Lines of a matrix in shared memory. Their pieces are permuted, so that the same piece of 8 lines covers all banks.
template <int kLines, int kLineBytes, int kElementBytes>
struct SharedTile {
  static constexpr int kPieces = kLineBytes / kPiece;
  static constexpr int kLinesPerPass = kProductThreads / kPieces;
  static_assert(kLines % kLinesPerPass == 0 && kLinesPerPass % 8 == 0);

  static __device__ __forceinline__ int offset(int line, int piece) {
    return line * kLineBytes + (piece ^ (kPieces >= 8 ? line % 8 : line / 2 % 4)) * kPiece;
  }

  // What lies past `row_end` or `column_end` becomes zeros.
  static __device__ __forceinline__ void fill(char* tile, const Matrix& matrix, int head, int row, int row_end,
                                              int column, int column_end, bool aligned) {
    if (!aligned) return gather(tile, matrix, head, row, row_end, column, column_end);
    const int line = threadIdx.x / kPieces;
    const int piece = threadIdx.x % kPieces;
    column += piece * (kPiece / kElementBytes);
    const int lines_left = column < column_end ? row_end - row - line : 0;
    const uint32_t to = ptx::shared_address(tile) + offset(line, piece);
    const char* from =
        matrix.data + head * matrix.head_stride + (row + line) * matrix.row.inner + matrix.column.offset(column);
#pragma unroll
    for (int pass = 0; pass < kLines; pass += kLinesPerPass, from += kLinesPerPass * matrix.row.inner) {
      ptx::copy_async(to + pass * kLineBytes, from, pass < lines_left);
    }
  }

  static __device__ __forceinline__ void gather(char* tile, const Matrix& matrix, int head, int row, int row_end,
                                                int column, int column_end) {
    using Element = std::conditional_t<kElementBytes == 1, uint8_t, uint16_t>;
#pragma unroll 1
    for (int at = threadIdx.x * kElementBytes; at < kLines * kLineBytes; at += kProductThreads * kElementBytes) {
      const int r = row + at / kLineBytes;
      const int c = column + at % kLineBytes / kElementBytes;
      *reinterpret_cast<Element*>(tile + offset(at / kLineBytes, at % kLineBytes / kPiece) + at % kPiece) =
          r < row_end && c < column_end ? *reinterpret_cast<const Element*>(matrix.at(head, r, c)) : 0;
    }
  }
};

// kType is the results' type, and the inputs' too unless the weights are int8. kAbsorbs: the weights are stored with
// the summed axis outermost, have no scale or bias, and the results may be int8.
template <class Tile, DType kType, DType kWeights, bool kAbsorbs>
class TileProduct {
 public:
  __device__ __forceinline__ TileProduct(const Product& product, const Share& share, int stages)
      : product_(product),
        share_(share),
        stages_(stages),
        next_row_(share.row_begin),
        next_column_(share.column_begin) {}

  // Ends with a barrier, after which the block can read the results.
  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int stage = 0; stage < stages_ - 1; ++stage) {
      fetch_weights(stage_at(stage));
      fetch_input_and_advance(stage_at(stage));
    }
    int stage = 0;
    int spent = stages_ - 1;
#pragma unroll 1
    for (int row = share_.row_begin; row < share_.row_end; row += Tile::kRows) {
      Sums sums = {};
#pragma unroll 1
      for (int column = share_.column_begin; column < share_.column_end; column += kStepColumns) {
        wait_for_stage();
        step(sums, stage_at(stage), stage_at(spent));
        spent = stage;
        stage = stage + 1 == stages_ ? 0 : stage + 1;
      }
      // The spent stage is refilled only after the next step's barrier, so the results can pass through it.
      __syncthreads();
      store(sums, row, stage_at(spent));
    }
    __syncthreads();
  }

 private:
  static constexpr bool kInteger = kWeights == DType::kInt8;
  static constexpr bool kFloat8 = kWeights == DType::kFloat8E4M3;
  static constexpr int kInputBytes = kInteger ? 1 : 2;
  static constexpr int kWeightBytes = kInteger || kFloat8 ? 1 : 2;
  static constexpr int kStepColumns = Tile::kStepBytes / kInputBytes;
  static constexpr int kSlices = Tile::kStepBytes / (2 * kPiece);  // an mma's depth each
  static constexpr int kTokenTiles = Tile::kWarpTokens / 16;
  static constexpr int kRowTiles = Tile::kWarpRows / 8;
  static constexpr int kWeightsAt = Tile::kTokens * Tile::kStepBytes;
  static constexpr int kScalesAt = kWeightsAt + Tile::kRows * kStepColumns;  // float8 leaves half of the room free

  using InputTile = SharedTile<Tile::kTokens, Tile::kStepBytes, kInputBytes>;
  using WeightTile = std::conditional_t<kAbsorbs, SharedTile<kStepColumns, Tile::kRows * 2, 2>,
                                        SharedTile<Tile::kRows, kStepColumns * kWeightBytes, kWeightBytes>>;
  using Sum = std::conditional_t<kInteger, int32_t, float>;
  using Sums = Sum[kTokenTiles][kRowTiles][4];

  struct Operands {
    uint32_t tokens[kTokenTiles][4];
    uint32_t rows[kRowTiles / 2][4];
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int warp_token() { return threadIdx.x / 128 * Tile::kWarpTokens; }
  static __device__ __forceinline__ int warp_row() { return threadIdx.x / 32 % 4 * Tile::kWarpRows; }
  static __device__ __forceinline__ char* stage_at(int stage) {
    return ptx::dynamic_shared() + stage * Tile::kStageBytes;
  }

  __device__ __forceinline__ void fetch_weights(char* stage) const {
    if (next_row_ >= share_.row_end) return;
    const Linear& linear = product_.linear;
    if constexpr (kAbsorbs) {
      WeightTile::fill(stage + kWeightsAt, linear.weight, share_.head, next_column_, share_.column_end, next_row_,
                       share_.row_end, product_.loads_aligned);
    } else {
      WeightTile::fill(stage + kWeightsAt, linear.weight, share_.head, next_row_, share_.row_end, next_column_,
                       share_.column_end, product_.loads_aligned);
    }
    if (const int line = threadIdx.x; kFloat8 && line < Tile::kRows) {
      ptx::copy_async<4>(ptx::shared_address(stage + kScalesAt) + 4 * line,
                         linear.scale_at(next_row_ + line, next_column_), next_row_ + line < share_.row_end);
    }
  }

  __device__ __forceinline__ void fetch_input_and_advance(char* stage) {
    if (next_row_ < share_.row_end) {
      InputTile::fill(stage, product_.input, share_.head, share_.first_token, product_.input.rows, next_column_,
                      share_.column_end, product_.loads_aligned);
      next_column_ += kStepColumns;
      if (next_column_ >= share_.column_end) {
        next_column_ = share_.column_begin;
        next_row_ += Tile::kRows;
      }
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ void wait_for_stage() const {
    if (stages_ == 2) {
      ptx::wait_copies<0>();
    } else if (stages_ == 3) {
      ptx::wait_copies<1>();
    } else {
      ptx::wait_copies<2>();
    }
    __syncthreads();
  }

  // A lane takes four adjacent float8 columns where mma expects two and two, so it takes the same four of each token.
  static __device__ __forceinline__ void load_float8(Operands& operands, const char* stage, int slice) {
    const int group = lane() / 4;
    const int quad = lane() % 4;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int at = InputTile::offset(warp_token() + group, 2 * slice + quad / 2) + 8 * i * Tile::kStepBytes;
      const uint2 four = *reinterpret_cast<const uint2*>(stage + at + quad % 2 * 8);
      operands.tokens[i / 2][i % 2] = four.x;
      operands.tokens[i / 2][i % 2 + 2] = four.y;
    }
#pragma unroll
    for (int j = 0; j < kRowTiles; ++j) {
      const int at = kWeightsAt + WeightTile::offset(warp_row() + group, slice) + 8 * j * kStepColumns;
      const uint32_t codes = *reinterpret_cast<const uint32_t*>(stage + at + 4 * quad);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t pair = ptx::float8_pair_to_float16(codes >> 16 * half);
        operands.rows[j / 2][j % 2 * 2 + half] =
            kType == DType::kFloat16 ? pair
                                     : ptx::make_pair<kType>(from_float16(pair & 0xFFFF), from_float16(pair >> 16));
      }
    }
  }

  static __device__ __forceinline__ void load(Operands& operands, const char* stage, int slice) {
    if constexpr (kFloat8) return load_float8(operands, stage, slice);
    const uint32_t base = ptx::shared_address(stage);
    const uint32_t tokens = base + InputTile::offset(warp_token() + lane() % 16, 2 * slice + lane() / 16);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) ptx::load_matrices(operands.tokens[i], tokens + 16 * i * Tile::kStepBytes);
#pragma unroll
    for (int j = 0; j < kRowTiles / 2; ++j) {
      if constexpr (kAbsorbs) {
        const int at = WeightTile::offset(lane() % 16, warp_row() / 8 + 2 * j + lane() / 16);
        ptx::load_matrices_transposed(operands.rows[j], base + kWeightsAt + at + 16 * slice * Tile::kRows * 2);
      } else {
        const int at = WeightTile::offset(warp_row() + lane() / 16 * 8 + lane() % 8, 2 * slice + lane() / 8 % 2);
        ptx::load_matrices(operands.rows[j], base + kWeightsAt + at + 16 * j * Tile::kStepBytes);
      }
    }
  }

  // The refill is issued between slices, where the tensor cores have work queued.
  __device__ __forceinline__ void step(Sums& sums, const char* stage, char* spent) {
    Operands operands[2];
    load(operands[0], stage, 0);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice + 1 < kSlices) load(operands[(slice + 1) % 2], stage, slice + 1);
      const Operands& now = operands[slice % 2];
#pragma unroll
      for (int j = 0; j < kRowTiles; ++j) {
        const uint32_t low = now.rows[j / 2][j % 2 * 2];
        const uint32_t high = now.rows[j / 2][j % 2 * 2 + 1];
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
          if constexpr (kInteger) {
            ptx::mma_int8(sums[i][j], now.tokens[i], low, high);
          } else if constexpr (kFloat8) {
            // The codes are exact in kType, and a scaled weight would not be.
            const float2 scale =
                reinterpret_cast<const float2*>(stage + kScalesAt)[warp_row() / 2 + 4 * j + lane() % 4];
            float bare[4] = {};
            ptx::mma<kType>(bare, now.tokens[i], low, high);
#pragma unroll
            for (int k = 0; k < 4; ++k) sums[i][j][k] += bare[k] * (k % 2 ? scale.y : scale.x);
          } else {
            ptx::mma<kType>(sums[i][j], now.tokens[i], low, high);
          }
        }
      }
      if (slice == 0) fetch_weights(spent);
      if (slice == 1) fetch_input_and_advance(spent);
    }
  }

  // A warp's sums leave in slabs of 16 tokens, through shared memory, which gives each lane a run of adjacent rows.
  // The loops stay rolled: unrolled, they would be most of the kernel.
  __device__ __forceinline__ void store(const Sums& sums, int tile_row, char* stage) const {
    constexpr int kSlabTiles = kRowTiles < 4 ? kRowTiles : 4;
    constexpr int kPitch = 8 * kSlabTiles + 8;
    Sum* slab = reinterpret_cast<Sum*>(stage) + threadIdx.x / 32 * 16 * kPitch;
    const int tokens = product_.input.rows;
#pragma unroll 1
    for (int first_tile = 0; first_tile < kRowTiles; first_tile += kSlabTiles) {
      const int row = tile_row + warp_row() + 8 * first_tile + lane() % kSlabTiles * kResultRun;
      const int head = row / product_.out_head_rows;
      char* out = product_.out.at(0, share_.head + head, row - head * product_.out_head_rows, share_.split);
      RowFinish finish[kResultRun];
      if (!kAbsorbs && product_.out.dtype != DType::kInt32) load_finish(finish, row);
#pragma unroll 1
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int first_token = share_.first_token + warp_token() + 16 * tile;
        if (first_token >= tokens) break;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
          for (int j = 0; j < kRowTiles; j += kSlabTiles) {
            if (i != tile || j != first_tile) continue;
#pragma unroll
            for (int k = 0; k < 2 * kSlabTiles; ++k) {
              const Sum* two = &sums[i][j + k / 2][k % 2 * 2];
              *reinterpret_cast<uint2*>(slab + (lane() / 4 + k % 2 * 8) * kPitch + k / 2 * 8 + lane() % 4 * 2) =
                  make_uint2(bits_as<uint32_t>(two[0]), bits_as<uint32_t>(two[1]));
            }
          }
        }
        __syncwarp();
#pragma unroll
        for (int pass = 0; pass < 16; pass += 32 / kSlabTiles) {
          const int line = pass + lane() / kSlabTiles;
          const auto* run = reinterpret_cast<const uint4*>(slab + line * kPitch + lane() % kSlabTiles * kResultRun);
          const int token = first_token + line;
          if (token < tokens && row < share_.row_end) {
            store_run(out + token * product_.out.stride[0], run[0], run[1], finish, token, share_.row_end - row);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void load_finish(RowFinish (&finish)[kResultRun], int row) const {
    const Linear& linear = product_.linear;
    const auto clamped = [&](int i) { return min_of(row + i, share_.row_end - 1); };
    // One loop for each source, so that its loads are in flight together.
    if constexpr (kInteger) {
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) finish[i].scale = *linear.scale.at<float>(clamped(i));
    }
    if (kInteger && linear.bias.dtype == DType::kInt32) {
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) finish[i].integer_bias = *linear.bias.at<int32_t>(clamped(i));
    } else if (linear.bias.dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) finish[i].bias = *linear.bias.at<float>(clamped(i));
    } else if (linear.bias) {
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) {
        finish[i].bias = widen(linear.bias.dtype, *linear.bias.at<uint16_t>(clamped(i)));
      }
    }
  }

  __device__ __forceinline__ void store_run(char* to, uint4 low, uint4 high, const RowFinish (&finish)[kResultRun],
                                            int token, int count) const {
    const View& out = product_.out;
    if (!kAbsorbs && out.dtype == DType::kInt32) {
      reinterpret_cast<uint4*>(to)[0] = low;
      reinterpret_cast<uint4*>(to)[1] = high;
      return;
    }
    const uint32_t bits[kResultRun] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const float token_scale = kInteger && product_.token_scales ? product_.token_scales[token] : 1.F;
    const auto result = [&](int i) {
      return kAbsorbs ? bits_as<float>(bits[i]) : finish[i](bits_as<Sum>(bits[i]), token_scale);
    };
    uint32_t pairs[kResultRun / 2];
#pragma unroll
    for (int i = 0; i < kResultRun / 2; ++i) pairs[i] = ptx::make_pair<kType>(result(2 * i), result(2 * i + 1));
    const auto rounded = [&](int i) { return static_cast<uint16_t>(pairs[i / 2] >> 16 * (i % 2)); };

    if (kAbsorbs && out.dtype == DType::kInt8) {
      const float scale = product_.out_scale.real(share_.head);
      uint64_t codes = 0;
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) {
        codes |= uint64_t{static_cast<uint8_t>(to_int8_via_float16(widen(kType, rounded(i)) * scale))} << 8 * i;
      }
      if (product_.stores_aligned) {
        *reinterpret_cast<uint64_t*>(to) = codes;
      } else {
#pragma unroll 1
        for (int i = 0; i < min_of(count, kResultRun); ++i) to[i * out.stride[2]] = static_cast<char>(codes >> 8 * i);
      }
    } else if (product_.stores_aligned) {
      *reinterpret_cast<uint4*>(to) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    } else {
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) {
        if (i < count) *reinterpret_cast<uint16_t*>(to + i * out.stride[2]) = rounded(i);
      }
    }
  }

  const Product& product_;
  const Share share_;
  const int stages_;
  int next_row_;  // where the next stage to be fetched begins
  int next_column_;
};

}  // namespace attnkit::cuda
