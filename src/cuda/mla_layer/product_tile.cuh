// One block's share of a Product. Tiles of tokens and of weights go through a ring of stages in shared memory, which
// keeps filling from one tile of rows into the next, so that a block's stream of weights never pauses.
#pragma once

#include <type_traits>

#include "core/selection.h"
#include "cuda/mla_layer/product_parts.cuh"

namespace attnkit::cuda {

constexpr int kProductThreads = 256;

struct Tile {
  static constexpr int kTokens = kTileShape.tokens;
  static constexpr int kRows = kTileShape.rows;
  static constexpr int kStepBytes = kTileShape.step_bytes;  // of each token's input, per stage
  static constexpr int kStageBytes = (kTokens + kRows) * kStepBytes;
  // The warps form a grid of 2 by 4.
  static constexpr int kWarpTokens = kTokens / 2;
  static constexpr int kWarpRows = kRows / 4;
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

  // A thread's part in filling one tile after another along a matrix's rows, or with kDownwards along its columns.
  // What lies past the ends becomes zeros.
  template <bool kDownwards>
  class Feed {
   public:
    static constexpr int kPasses = kLines / kLinesPerPass;

    __device__ __forceinline__ void start(const Matrix& matrix, int head, Range rows, Range columns) {
      const int row = rows.begin + static_cast<int>(threadIdx.x / kPieces);
      const int column = columns.begin + static_cast<int>(threadIdx.x % kPieces) * (kPiece / kElementBytes);
      from_ = matrix.data + head * matrix.head_stride + row * matrix.row.inner + matrix.column.offset(column);
      pass_bytes_ = kLinesPerPass * matrix.row.inner;
      step_bytes_ = kDownwards ? kPasses * pass_bytes_ : matrix.column.offset(kColumns);
      rows_left_ = rows.end - row;
      columns_left_ = columns.end - column;
    }

    __device__ __forceinline__ void copy(uint32_t tile, int pass) const {
      ptx::copy_async(tile + offset(threadIdx.x / kPieces, threadIdx.x % kPieces) + pass * kLinesPerPass * kLineBytes,
                      from_ + pass * pass_bytes_, pass * kLinesPerPass < (columns_left_ > 0 ? rows_left_ : 0));
    }

    __device__ __forceinline__ void advance() {
      from_ += step_bytes_;
      (kDownwards ? rows_left_ : columns_left_) -= kDownwards ? kLines : kColumns;
    }

   private:
    static constexpr int kColumns = kLineBytes / kElementBytes;

    const char* from_;
    int64_t pass_bytes_, step_bytes_;
    int rows_left_, columns_left_;
  };

  // The same for a matrix of any layout, element by element.
  static __device__ __forceinline__ void gather(char* tile, const Matrix& matrix, int head, Range rows, Range columns) {
    using Element = std::conditional_t<kElementBytes == 1, uint8_t, uint16_t>;
#pragma unroll 1
    for (int at = ptx::thread_index() * kElementBytes; at < kLines * kLineBytes;
         at += kProductThreads * kElementBytes) {
      const int r = rows.begin + at / kLineBytes;
      const int c = columns.begin + at % kLineBytes / kElementBytes;
      *reinterpret_cast<Element*>(tile + offset(at / kLineBytes, at % kLineBytes / kPiece) + at % kPiece) =
          r < rows.end && c < columns.end ? *reinterpret_cast<const Element*>(matrix.at(head, r, c)) : 0;
    }
  }
};

// kType is the results' type, and the inputs' too unless the weights are int8. kAbsorbs: the weights are stored with
// the summed axis outermost, have no scale or bias, and the results may be int8.
template <DType kType, DType kWeights, bool kAbsorbs>
class TileProduct {
 public:
  // Starts the first loads.
  __device__ __forceinline__ TileProduct(const Product& product, const Share& share, int stages)
      : product_(product),
        share_(share),
        stages_(stages),
        aligned_(product.loads_aligned),
        long_strips_(product.long_strips),
        next_row_(share.row_begin),
        next_column_(share.column_begin) {
    start_feeds();
#pragma unroll 1
    for (filling_ = 0; filling_ < stages_ - 1; ++filling_) {
#pragma unroll
      for (int part = 0; part < kCopyParts; ++part) copy_part(part);
      finish_fetch();
    }
    copy_part(0);
  }

  // Ends with a barrier, after which the block can read the results and reuse the ring.
  __device__ __forceinline__ void run() {
    wait_for_stage();
    Operands operands[2];
    load(operands[0], stage_at(0), 0);
#pragma unroll 1
    for (int row = share_.row_begin; row < share_.row_end; row += Tile::kRows) {
      Sums sums = {};
#pragma unroll 1
      for (int column = share_.column_begin; column < share_.column_end; column += kStepColumns) step(sums, operands);
      store(sums, row);
    }
    ptx::wait_copies<0>();
    __syncthreads();
  }

 private:
  static constexpr bool kInteger = kWeights == DType::kInt8;
  static constexpr bool kFloat8 = kWeights == DType::kFloat8E4M3;
  static constexpr int kInputBytes = kInteger ? 1 : 2;
  static constexpr int kWeightBytes = kInteger || kFloat8 ? 1 : 2;
  static constexpr int kStepColumns = Tile::kStepBytes / kInputBytes;
  static constexpr int kSlices = Tile::kStepBytes / (2 * kPiece);  // an mma's depth each
  static constexpr int kCopyParts = kSlices - 1;
  static constexpr int kTokenTiles = Tile::kWarpTokens / 16;
  static constexpr int kLaneTokens = 2 * kTokenTiles;
  static constexpr int kRowTiles = Tile::kWarpRows / 8;
  static constexpr int kWeightsAt = Tile::kTokens * Tile::kStepBytes;
  static constexpr int kScalesAt = kWeightsAt + Tile::kRows * kStepColumns;  // float8 leaves half of the room free

  using InputTile = SharedTile<Tile::kTokens, Tile::kStepBytes, kInputBytes>;
  using WeightTile = std::conditional_t<kAbsorbs, SharedTile<kStepColumns, Tile::kRows * 2, 2>,
                                        SharedTile<Tile::kRows, kStepColumns * kWeightBytes, kWeightBytes>>;
  using InputFeed = typename InputTile::template Feed<false>;
  using WeightFeed = typename WeightTile::template Feed<kAbsorbs>;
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

  // What the stage that is being filled begins with.
  __device__ __forceinline__ Range next_rows() const { return {next_row_, share_.row_end}; }
  __device__ __forceinline__ Range next_columns() const {
    return {next_column_, next_row_ < share_.row_end ? share_.column_end : 0};
  }
  __device__ __forceinline__ Range tokens() const { return {share_.first_token, product_.input.rows}; }

  __device__ __forceinline__ void start_feeds() {
    input_.start(product_.input, share_.head, tokens(), next_columns());
    weights_.start(product_.linear.weight, share_.head, kAbsorbs ? next_columns() : next_rows(),
                   kAbsorbs ? next_rows() : next_columns());
  }

  // Weights come first, as they have the longer way.
  __device__ __forceinline__ void copy_part(int part) const {
    constexpr int kPasses = WeightFeed::kPasses + InputFeed::kPasses;
    const uint32_t stage = ptx::shared_address(stage_at(filling_));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kCopyParts / kPasses != part) continue;
      if (pass < WeightFeed::kPasses) {
        if (aligned_) weights_.copy(stage + kWeightsAt, pass);
      } else if (aligned_) {
        input_.copy(stage, pass - WeightFeed::kPasses);
      }
    }
  }

  __device__ __forceinline__ void finish_fetch() {
    char* stage = stage_at(filling_);
    const Linear& linear = product_.linear;
    if (!aligned_ && next_row_ < share_.row_end) {
      InputTile::gather(stage, product_.input, share_.head, tokens(), next_columns());
      WeightTile::gather(stage + kWeightsAt, linear.weight, share_.head, kAbsorbs ? next_columns() : next_rows(),
                         kAbsorbs ? next_rows() : next_columns());
    }
    if constexpr (kFloat8) {
      static_assert(Tile::kRows == kProductThreads);
      const int row = next_row_ + static_cast<int>(threadIdx.x);
      ptx::copy_async<4>(ptx::shared_address(stage + kScalesAt) + 4 * threadIdx.x, linear.scale_at(row, next_column_),
                         row < share_.row_end && next_column_ < share_.column_end);
    }
    ptx::commit_copies();
    input_.advance();
    weights_.advance();
    next_column_ += kStepColumns;
    if (next_column_ >= share_.column_end) {
      next_column_ = share_.column_begin;
      next_row_ += Tile::kRows;
    }
    if (next_column_ == share_.column_begin || long_strips_) start_feeds();
  }

  __device__ __forceinline__ void wait_for_stage() const {
    if (stages_ == 2) {
      ptx::wait_copies<0>();
    } else {
      ptx::wait_copies<1>();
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

  static __device__ __forceinline__ void multiply(Sums& sums, const Operands& operands, const char* stage) {
#pragma unroll
    for (int j = 0; j < kRowTiles; ++j) {
      const uint32_t low = operands.rows[j / 2][j % 2 * 2];
      const uint32_t high = operands.rows[j / 2][j % 2 * 2 + 1];
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        if constexpr (kInteger) {
          ptx::mma_int8(sums[i][j], operands.tokens[i], low, high);
        } else if constexpr (kFloat8) {
          // The codes are exact in kType, and a scaled weight would not be.
          const float2 scale = reinterpret_cast<const float2*>(stage + kScalesAt)[warp_row() / 2 + 4 * j + lane() % 4];
          float bare[4] = {};
          ptx::mma<kType>(bare, operands.tokens[i], low, high);
#pragma unroll
          for (int k = 0; k < 4; ++k) sums[i][j][k] += bare[k] * (k % 2 ? scale.y : scale.x);
        } else {
          ptx::mma<kType>(sums[i][j], operands.tokens[i], low, high);
        }
      }
    }
  }

  // Each slice's operands are loaded beside the products of the slice before, across stages too, and the refill is
  // spread among them. Float8 reads its scales as it multiplies, and has no registers to load ahead into.
  __device__ __forceinline__ void step(Sums& sums, Operands (&operands)[2]) {
    const char* stage = stage_at(stage_);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if constexpr (kFloat8) multiply(sums, operands[slice % 2], stage);
      const int next = (slice + 1) % kSlices;
      if (next == 0) {
        finish_fetch();
        wait_for_stage();
        filling_ = stage_;
        stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
      }
      load(operands[next % 2], stage_at(stage_), next);
      copy_part(next);
      if constexpr (!kFloat8) multiply(sums, operands[slice % 2], stage);
    }
  }

  // The lane's rows are 2t and 2t + 1 of every 8, and its tokens g of every 8.
  __device__ __forceinline__ void store(const Sums& sums, int tile_row) const {
    const int thread = ptx::thread_index();
    const int first_row = tile_row + thread / 32 % 4 * Tile::kWarpRows;
    const int first_token = share_.first_token + thread / 128 * Tile::kWarpTokens + thread % 32 / 4;
    const int token_end = product_.input.rows;
    const int quad = thread % 4;
    if (!kAbsorbs && product_.out.dtype == DType::kInt32) {
      char* out = product_.out.at(first_token, 0, first_row + 2 * quad, share_.split);
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i, out += 8 * product_.out.stride[0]) {
#pragma unroll
        for (int j = 0; j < kRowTiles; ++j) {
          const Sum* two = &sums[i / 2][j][i % 2 * 2];
          if (first_token + 8 * i < token_end && first_row + 8 * j < share_.row_end) {
            reinterpret_cast<uint2*>(out)[4 * j] = make_uint2(bits_as<uint32_t>(two[0]), bits_as<uint32_t>(two[1]));
          }
        }
      }
      return;
    }

    uint32_t pairs[kLaneTokens][kRowTiles];
    round(sums, pairs, first_row + 2 * quad, first_token);
    char* out[kRowTiles / 4];
#pragma unroll
    for (int j = 0; j < kRowTiles; j += 4) out[j / 4] = row_result(product_, share_, first_row + 8 * (j + quad));
      // The loop shifts the pairs along, as unrolled it would be most of the kernel.
#pragma unroll 1
    for (int token = first_token; token < first_token + Tile::kWarpTokens; token += 16) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < kRowTiles; j += 4) {
          uint32_t run[] = {pairs[i][j], pairs[i][j + 1], pairs[i][j + 2], pairs[i][j + 3]};
          transpose_in_quad(run);
          const int count = share_.row_end - first_row - 8 * (j + quad);
          const int own = token + 8 * i;
          if (own < token_end && count > 0) store_run(out[j / 4] + own * product_.out.stride[0], run, count);
        }
      }
#pragma unroll
      for (int i = 0; i < (kLaneTokens - 2) * kRowTiles; ++i) {
        pairs[i / kRowTiles][i % kRowTiles] = pairs[i / kRowTiles + 2][i % kRowTiles];
      }
    }
  }

  __device__ __forceinline__ void round(const Sums& sums, uint32_t (&pairs)[kLaneTokens][kRowTiles], int first_row,
                                        int first_token) const {
    float scales[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = min_of(first_token + 8 * i, product_.input.rows - 1);
      scales[i] = kInteger && product_.token_scales ? product_.token_scales[token] : 1.F;
    }
#pragma unroll
    for (int first = 0; first < kRowTiles; first += 4) {
      RowFinish finish[8];
      if constexpr (!kAbsorbs) load_finish(finish, first_row + 8 * first);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          const auto result = [&](int k) -> float {
            const Sum sum = sums[i / 2][first + j][i % 2 * 2 + k];
            return kAbsorbs ? static_cast<float>(sum) : finish[2 * j + k](sum, scales[i]);
          };
          pairs[i][first + j] = ptx::make_pair<kType>(result(0), result(1));
        }
      }
    }
  }

  // For `row` and the next, and likewise 8, 16 and 24 rows on.
  __device__ __forceinline__ void load_finish(RowFinish (&finish)[8], int row) const {
    const Linear& linear = product_.linear;
    const auto clamped = [&](int i) { return min_of(row + i / 2 * 8 + i % 2, share_.row_end - 1); };
    // One loop for each source, so that its loads are in flight together.
    if constexpr (kInteger) {
#pragma unroll
      for (int i = 0; i < 8; ++i) finish[i].scale = *linear.scale.at<float>(clamped(i));
    }
    if (kInteger && linear.bias.dtype == DType::kInt32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) finish[i].integer_bias = *linear.bias.at<int32_t>(clamped(i));
    } else if (linear.bias.dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) finish[i].bias = *linear.bias.at<float>(clamped(i));
    } else if (linear.bias) {
#pragma unroll
      for (int i = 0; i < 8; ++i) finish[i].bias = widen(linear.bias.dtype, *linear.bias.at<uint16_t>(clamped(i)));
    }
  }

  // Lane t of each four trades its word k for lane k's word t.
  static __device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const bool upper = threadIdx.x & distance;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (k & distance) continue;
        const uint32_t traded = __shfl_xor_sync(~0U, upper ? words[k] : words[k + distance], distance);
        words[k] = upper ? traded : words[k];
        words[k + distance] = upper ? words[k + distance] : traded;
      }
    }
  }

  __device__ __forceinline__ void store_run(char* to, const uint32_t (&pairs)[kResultRun / 2], int count) const {
    const View& out = product_.out;
    if (kAbsorbs && out.dtype == DType::kInt8) {
      const uint64_t codes = query_codes<kType>(pairs, product_.out_scale.real(share_.head));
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
        if (i < count) *reinterpret_cast<uint16_t*>(to + i * out.stride[2]) = pairs[i / 2] >> 16 * (i % 2);
      }
    }
  }

  const Product& product_;
  const Share share_;
  const int stages_;
  const bool aligned_;
  const bool long_strips_;
  int stage_ = 0;
  int filling_;
  int next_row_;
  int next_column_;
  InputFeed input_;
  WeightFeed weights_;
};

}  // namespace attnkit::cuda
