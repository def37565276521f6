// A matrix's rows lie along the vector lanes and a token's columns are broadcast, so no sum crosses lanes, and one
// token runs as well as many. Tiled weights are read where they lie. Any other layout is first turned into tiles, a
// chunk at a time, in the first-level cache. Meanwhile the next chunk is prefetched at an even pace.
#include "cpu/kernels/projection.h"

#include <type_traits>

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int kTileTokens = 6;
constexpr int kLineBytes = 64;

// Rows and columns of one head's matrix.
struct Chunk {
  int row = 0, rows = 0;
  int column = 0, columns = 0;
};

// A chunk in the tiled layout.
struct Tiles {
  const char* data;
  int64_t tile_stride;
  DType dtype;
};

// Walks over a chunk's memory, as equally spaced segments.
class Prefetcher {
 public:
  Prefetcher(const Matrix& matrix, int head, const Chunk& chunk) {
    if (chunk.rows <= 0) return;
    segment_ = matrix.at(head, chunk.row, chunk.column);
    const int64_t size = size_of(matrix.dtype);
    if (matrix.tiled) {
      cover(ceil_div(chunk.rows, kTileRows), matrix.row.outer, int64_t{chunk.columns} * kTileRows * size);
    } else if (matrix.column.inner == size) {
      cover(matrix.row, chunk.rows, matrix.column, chunk.columns);
    } else if (matrix.row.inner == size) {
      cover(matrix.column, chunk.columns, matrix.row, chunk.rows);
    }
  }

  void spread_over(int calls) { per_call_ = ceil_div(lines_, calls); }

  ATTNKIT_INLINE void advance() {
    const int count = min_of(per_call_, lines_);
    lines_ -= count;
    for (int i = 0; i < count; ++i) {
      prefetch(segment_ + at_);
      at_ += kLineBytes;
      if (at_ >= segment_bytes_) {
        at_ = 0;
        segment_ += stride_;
      }
    }
  }

 private:
  void cover(int segments, int64_t stride, int64_t bytes) {
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(segment_) % kLineBytes);
    segment_ -= skew;
    stride_ = stride;
    segment_bytes_ = bytes + skew;
    lines_ = static_cast<int>(segments * ceil_div(segment_bytes_, kLineBytes));
  }

  void cover(const Axis& across, int lines, const Axis& along, int length) {
    if (along.linear()) return cover(lines, across.inner, length * along.inner);
    if (across.inner == along.inner << along.shift) {
      cover(ceil_div(length, 1 << along.shift), along.outer, lines * across.inner);
    }
  }

  const char* segment_ = nullptr;
  int64_t at_ = 0;
  int64_t segment_bytes_ = 0;
  int64_t stride_ = 0;
  int lines_ = 0;
  int per_call_ = 0;
};

// ---- The inner loop

template <DType kType>
struct Dot {
  static constexpr bool kInteger = kType == DType::kInt8;
  static constexpr bool kPairs = kType == DType::kBFloat16;
  static constexpr int kLaneBytes = tile_columns(kType) * size_of(kType);
  // Without an instruction for a whole lane, a step takes its even columns and then its odd ones.
  static constexpr int kParts = (kInteger && !kHasByteDot) || (kPairs && !kHasPairDot) ? 2 : 1;
  using Sums = std::conditional_t<kInteger, Ints, Floats>;

  static ATTNKIT_INLINE Words weights(const char* from, int part) {
    if constexpr (!kInteger && !kPairs) return bits_as<Words>(load<kType>(from));
    const auto lanes = load_as<Words>(from);
    // dot_bytes takes one side unsigned, which adds 128 times the token's codes to each sum.
    if constexpr (kParts == 1) return kInteger ? lanes ^ 0x80808080 : lanes;
    if constexpr (kPairs) return bits_as<Words>(part == 0 ? low_halves(lanes) : high_halves(lanes));
    return bits_as<Words>(bits_as<Shorts>(part == 0 ? lanes << 8 : lanes) >> 8);
  }

  static ATTNKIT_INLINE Sums add(Words weight, Words token, Sums sums) {
    if constexpr (kInteger) {
      return kParts == 1 ? dot_bytes(weight, token, sums) : dot_shorts(weight, token, sums);
    } else if constexpr (kPairs && kParts == 1) {
      return dot_pairs(weight, token, sums);
    } else {
      return multiply_add(bits_as<Floats>(weight), bits_as<Floats>(token), sums);
    }
  }
};

// Enough sums to hide their latency, within the registers.
constexpr int vectors_for(int tokens) {
  return min_of(kPanelRows / kLanes, tokens == 1 ? 8 : tokens == 2 || kRegisters == 32 ? 4 : 2);
}

constexpr int kStepsPerPrefetch = 4;

struct TileJob {
  Tiles tiles;
  int rows;
  int steps;
  const char* operands;  // of the first token, at the chunk's first column
  int64_t operand_pitch;
  uint32_t (*sums)[kPanelRows];
  bool first_chunk;
  const float* scales;  // [row], for float8
};

template <DType kType, int kTokens>
void multiply_tokens(const TileJob& job, Prefetcher& shared_prefetcher) {
  using Step = Dot<kType>;
  using Sums = typename Step::Sums;
  constexpr int kVectors = vectors_for(kTokens);
  constexpr int kGroupTiles = ceil_div(kVectors * kLanes, kTileRows);
  constexpr int kStepBytes = kTileRows * Step::kLaneBytes;
  Prefetcher prefetcher = shared_prefetcher;
  const int64_t pitch = job.operand_pitch;

  for (int row = 0; row < job.rows; row += kVectors * kLanes) {
    // Past the last tile, a vector repeats it.
    const char* tiles[kGroupTiles];
    for (int i = 0; i < kGroupTiles; ++i) {
      const int tile = min_of(row / kTileRows + i, (job.rows - 1) / kTileRows);
      tiles[i] = job.tiles.data + tile * job.tiles.tile_stride + row % kTileRows * Step::kLaneBytes;
    }
    Sums sums[kTokens][kVectors] = {};
    const char* operands = job.operands;
    const int64_t end = int64_t{job.steps} * kStepBytes;
    for (int64_t at = 0; at < end; at += kStepBytes) {
      if (at % (kStepsPerPrefetch * kStepBytes) == 0) prefetcher.advance();
      ATTNKIT_UNROLL
      for (int part = 0; part < Step::kParts; ++part, operands += 4) {
        Words weights[kVectors];
        ATTNKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int lane = v * kLanes;
          weights[v] = Step::weights(tiles[lane / kTileRows] + at + lane % kTileRows * Step::kLaneBytes, part);
        }
        ATTNKIT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Words token = splat(load_as<uint32_t>(operands + t * pitch));
          ATTNKIT_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[t][v] = Step::add(weights[v], token, sums[t][v]);
        }
        // Or the compiler keeps the lanes for the second part, in registers that the sums need.
        if constexpr (Step::kParts > 1 && kTokens > 2) asm volatile("" ::: "memory");
      }
    }

    uint32_t(*totals)[kPanelRows] = job.sums;
    const float* scales = job.scales;
    const bool first_chunk = job.first_chunk;
    ATTNKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      ATTNKIT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        uint32_t* total = &totals[t][row + v * kLanes];
        Sums sum = sums[t][v];
        if constexpr (!Step::kInteger && !Step::kPairs) sum *= load(scales + row + v * kLanes);
        store_as(total, first_chunk ? sum : sum + load_as<Sums>(total));
      }
    }
  }
  shared_prefetcher = prefetcher;
}

// Types that must be widened are read in place only for so few tokens that widening them once gains nothing.
constexpr int kMostTokensForNarrowTiles = 2;

template <DType kType, int kTokens>
void multiply_up_to(int tokens, const TileJob& job, Prefetcher& prefetcher) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_up_to<kType, kTokens - 1>(tokens, job, prefetcher);
  }
  multiply_tokens<kType, kTokens>(job, prefetcher);
}

void multiply_chunk(TileJob job, int tokens, Prefetcher prefetcher) {
  const int groups = ceil_div(tokens, kTileTokens);
  const int row_groups = ceil_div(job.rows, vectors_for(tokens / groups) * kLanes);
  prefetcher.spread_over(groups * row_groups * ceil_div(job.steps, kStepsPerPrefetch));
  for (int group = 0; group < groups; ++group) {
    const int count = tokens / groups + (group < tokens % groups ? 1 : 0);
    with_type(job.tiles.dtype, [&]<DType kType>() {
      multiply_up_to<kType, Dot<kType>::kLaneBytes == 4 ? kTileTokens : kMostTokensForNarrowTiles>(count, job,
                                                                                                   prefetcher);
    });
    job.operands += count * job.operand_pitch;
    job.sums += count;
  }
}

// ---- From any layout to tiles of 32-bit lanes

void transpose_lines(const char* const* lines, int steps, uint32_t* tile) {
  for (int step = 0; step < steps; step += kLanes) {
    for (int lane = 0; lane < kTileRows; lane += kLanes) {
      Words square[kLanes];
      ATTNKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_as<Words>(lines[lane + i] + 4 * step);
      transpose(square);
      ATTNKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) store_as(tile + (step + i) * kTileRows + lane, square[i]);
    }
  }
}

template <DType kType>
class Tiler {
 public:
  static constexpr int kGroup = tile_columns(kType);
  static constexpr int kSize = size_of(kType);
  static constexpr int64_t kTileWords = int64_t{kTileRows} * kChunkSteps / (kGroup > 1 ? 2 : 1);

  static Tiles run(const Matrix& matrix, int head, const Chunk& chunk, ProductScratch& scratch) {
    for (int row = 0; row < chunk.rows; row += kTileRows) {
      const Chunk part{chunk.row + row, min_of(kTileRows, chunk.rows - row), chunk.column, chunk.columns};
      uint32_t* tile = scratch.panel + row / kTileRows * kTileWords;
      const bool adjacent = runs_of_sixteen(matrix.row, kSize) && (matrix.row.linear() || part.row % kTileRows == 0);
      if (kType != DType::kInt8 && adjacent && part.rows == kTileRows && part.columns % kGroup == 0) {
        from_adjacent_rows(matrix, head, part, tile);
      } else {
        from_lines(matrix, head, part, scratch, tile);
      }
    }
    return {reinterpret_cast<const char*>(scratch.panel), 4 * kTileWords, kGroup > 1 ? kType : DType::kFloat32};
  }

 private:
  static void from_adjacent_rows(const Matrix& matrix, int head, const Chunk& part, uint32_t* tile) {
    const char* first = matrix.at(head, part.row, 0);
    const Axis axis = matrix.column;
    for (int c = part.column; c < part.column + part.columns; c += kGroup, tile += kTileRows) {
      const char* low = first + axis.offset(c);
      const char* high = first + axis.offset(c + kGroup - 1);
      for (int lane = 0; lane < kTileRows; lane += kLanes) {
        if constexpr (kGroup > 1) {
          store_as(tile + lane, load_uint16(low + lane * kSize) | load_uint16(high + lane * kSize) << 16);
        } else {
          store(tile + lane, load<kType>(low + lane * kSize));
        }
      }
    }
  }

  // One row's lanes, in order.
  static ATTNKIT_INLINE void copy_line(const char* from, const Axis& axis, const Chunk& part, uint32_t* line) {
    constexpr int kStoredSize = 4 / kGroup;
    char* to = reinterpret_cast<char*>(line);
    int c = 0;
    const auto copy_runs = [&]<int kRun>() {
      for (; c + kRun <= part.columns; c += kRun) {
        const char* run = from + axis.offset(part.column + c);
        if constexpr (kGroup > 1) {
          memcpy(to + c * kSize, run, size_t{kRun} * kSize);
        } else {
          for (int i = 0; i < kRun; i += kLanes) store(line + c + i, load<kType>(run + i * kSize));
        }
      }
    };
    if (runs_of_sixteen(axis, kSize)) {
      if (kType == DType::kInt8 && axis.shift >= 5) copy_runs.template operator()<32>();
      copy_runs.template operator()<16>();
    }
    if (c < part.columns) memset(to + c * kStoredSize, 0, sizeof(uint32_t) * kChunkSteps - c * kStoredSize);
    for (; c < part.columns; ++c) {
      const char* element = from + axis.offset(part.column + c);
      if constexpr (kGroup > 1) {
        memcpy(to + c * kSize, element, kSize);
      } else {
        store_as(line + c, load_float(element, kType));
      }
    }
  }

  static void from_lines(const Matrix& matrix, int head, const Chunk& part, ProductScratch& scratch, uint32_t* tile) {
    const char* lines[kTileRows];
    const Axis axis = matrix.column;
    const bool in_place =
        kGroup * kSize == 4 && axis.linear() && axis.inner == kSize && part.columns % (kGroup * kLanes) == 0;
    for (int r = 0; r < kTileRows; ++r) {
      // Past the last row, a lane repeats it.
      const char* from = matrix.at(head, part.row + min_of(r, part.rows - 1), 0);
      if (!in_place) copy_line(from, axis, part, scratch.lines[r]);
      lines[r] = in_place ? from + part.column * kSize : reinterpret_cast<const char*>(scratch.lines[r]);
    }
    transpose_lines(lines, ceil_div(part.columns, kGroup), tile);
  }
};

// The type's tiles, or float32 ones if its lanes are narrower than that.
Tiles to_tiles(const Matrix& matrix, int head, const Chunk& chunk, int tokens, ProductScratch& scratch) {
  const bool whole_lanes = tile_columns(matrix.dtype) * size_of(matrix.dtype) == 4;
  if (matrix.tiled && (whole_lanes || tokens <= kMostTokensForNarrowTiles)) {
    return {matrix.at(head, chunk.row, chunk.column), matrix.row.outer, matrix.dtype};
  }
  return with_type(matrix.dtype, [&]<DType kType>() { return Tiler<kType>::run(matrix, head, chunk, scratch); });
}

// ---- Before and after a product

template <DType kType>
ATTNKIT_INLINE Floats rounded(Floats x) {
  if constexpr (kType == DType::kBFloat16) return low_halves(round_to_bfloat16(x));
  uint16_t halves[kLanes];
  store<DType::kFloat16>(halves, x);
  return load<DType::kFloat16>(halves);
}

ATTNKIT_INLINE Floats rounded(DType type, Floats x) {
  if (type == DType::kFloat32) return x;
  return type == DType::kBFloat16 ? rounded<DType::kBFloat16>(x) : rounded<DType::kFloat16>(x);
}

// Columns 0, 2, 1, 3 of every four: the order of Dot's two parts.
constexpr int even_then_odd(int i) { return (i & ~3) | (i & 1) << 1 | (i >> 1 & 1); }

void quantise(const float* row, int width, const InputQuantizer& quantizer, const Operands& operands, int token) {
  Floats largest = {};
  for (int c = 0; !quantizer.scale && c < width; c += kLanes) largest = max(largest, abs(load(row + c)));
  const Quantization quantization = quantizer.for_token(max_lanes(largest));
  char* to = operands.row(token);
  Ints sum = {};
  for (int c = 0; c < width; c += kLanes) {
    Floats x = rounded<DType::kFloat16>(load(row + c) * quantization.multiplier + quantization.offset);
    x = (x == x) & (lane_indices() < width - c) ? min(max(x, splat(-128.F)), splat(127.F)) : Floats{};
    const Ints codes = round_to_ints(x);
    if constexpr (kHasByteDot) {
      sum += codes;
      store_uint8(to + c, bits_as<Words>(codes) & 0xFF);
    } else {
      store_uint16(to + 2 * c, bits_as<Words>(shuffle<even_then_odd>(codes, codes)) & 0xFFFF);
    }
  }
  operands.header(token) = {quantization.token_scale, sum_lanes(sum)};
}

// Turns the sums of a panel's rows from `skip` to `rows` into results.
void finish_panel(const Linear& linear, int first_row, int skip, int rows, const Operands& operands, int tokens,
                  const Results& results, ProductScratch& scratch) {
  float scales[kPanelRows] = {};
  float biases[kPanelRows] = {};
  uint32_t integer_biases[kPanelRows] = {};
  const bool finishes = linear.integer() || linear.bias;
  for (int r = skip; finishes && r < rows; ++r) {
    const RowFinish finish = linear.finish(first_row + r);
    scales[r] = finish.scale;
    biases[r] = finish.bias;
    integer_biases[r] = static_cast<uint32_t>(finish.integer_bias);
  }
  for (int token = 0; token < tokens; ++token) {
    uint32_t* sums = scratch.sums[token];
    for (int r = 0; (finishes || results.int8) && r < rows; r += kLanes) {
      Floats x = load(sums + r);
      if (linear.integer()) {
        const Operands::Header& header = operands.header(token);
        const Words sum = bits_as<Words>(x) + load_as<Words>(integer_biases + r) - 128U * header.code_sum;
        x = to_floats(bits_as<Ints>(sum)) * load(scales + r) * header.scale;
      }
      x += load(biases + r);
      if (results.int8) x = rounded<DType::kFloat16>(rounded(results.type, x) * results.int8_scale);
      store(sums + r, x);
    }
    store_floats(results.data + token * results.token_stride, results.int8 ? DType::kInt8 : results.type,
                 results.row_stride, rows - skip, reinterpret_cast<const float*>(sums) + skip);
  }
}

}  // namespace

void stage_operands(float* row, int width, DType type, DType weights, const InputQuantizer& quantizer,
                    const Operands& operands, int token) {
  for (int c = width; c % kLanes != 0; ++c) row[c] = 0;
  if (weights == DType::kInt8) return quantise(row, width, quantizer, operands, token);
  char* to = operands.row(token);
  if (weights == DType::kBFloat16 && kHasPairDot) {
    for (int c = 0; c < width; c += kLanes) store<DType::kBFloat16>(to + 2 * c, load(row + c));
  } else {
    for (int c = 0; c < width; c += kLanes) store(to + 4 * c, rounded(type, load(row + c)));
  }
}

void project(const Linear& linear, int head, int row_begin, int row_end, const Operands& operands, int tokens,
             const Results& results, ProductScratch& scratch) {
  const Matrix& matrix = linear.weight;
  const int group = tile_columns(matrix.dtype);
  const int step_bytes = 4 * with_type(matrix.dtype, []<DType kType>() { return Dot<kType>::kParts; });
  // A float8 chunk is one block of scales.
  static_assert(kChunkSteps == 1 << kScaleBlockShift);
  const int chunk_columns = group == 1 ? kChunkSteps : kChunkSteps / 2 * group;
  const auto chunk_at = [&](int row, int column) {
    return Chunk{row, min_of(kPanelRows, row_end - row), column, min_of(chunk_columns, matrix.columns - column)};
  };
  float scales[kPanelRows];
  for (float& scale : scales) scale = 1;

  const int first_row = matrix.tiled ? row_begin / kTileRows * kTileRows : row_begin;
  Prefetcher first(matrix, head, chunk_at(first_row, 0));
  first.spread_over(1);
  first.advance();
  for (int row = first_row; row < row_end; row += kPanelRows) {
    for (int column = 0; column < matrix.columns; column += chunk_columns) {
      const Chunk chunk = chunk_at(row, column);
      const bool last = column + chunk_columns >= matrix.columns;
      for (int r = 0; matrix.dtype == DType::kFloat8E4M3 && r < chunk.rows; ++r)
        scales[r] = *linear.scale_at(row + r, column);
      multiply_chunk({to_tiles(matrix, head, chunk, tokens, scratch), chunk.rows, ceil_div(chunk.columns, group),
                      operands.row(0) + column / group * step_bytes, operands.pitch, scratch.sums, column == 0, scales},
                     tokens,
                     {matrix, head, last ? chunk_at(row + kPanelRows, 0) : chunk_at(row, column + chunk_columns)});
    }
    const int skip = max_of(row_begin - row, 0);
    Results panel = results;
    panel.data += (row + skip - row_begin) * results.row_stride;
    finish_panel(linear, row, skip, min_of(kPanelRows, row_end - row), operands, tokens, panel, scratch);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
