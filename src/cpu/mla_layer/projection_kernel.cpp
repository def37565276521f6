// A matrix's rows lie along the vector lanes and a token's columns are broadcast, so no sum crosses lanes.
// Tiled weights are read where they lie. Any other layout is first turned into tiles, a chunk at a time, in the
// first-level cache. Meanwhile the next chunk is prefetched at an even pace. streamed.h takes the smallest batches.
#include "core/float_mode.h"
#include "cpu/mla_layer/projection.h"
#include "cpu/mla_layer/streamed.h"
#include "cpu/mla_layer/tiler.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// ---- The inner loop

// Tokens are on the left, and weights on the right.
constexpr int kTileTokens = VectorEngine<Operands::kFloats>::kRows;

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

// The left side. Rows<> hides its address, which with a pitch that is not constant makes GCC spill each step's offset.
struct Tokens {
  const char* data;
  int64_t pitch;

  ATTNKIT_INLINE Floats operator()(int token, int step) const { return broadcast(data + 4 * step + token * pitch); }
  ATTNKIT_INLINE void advance(int steps) { data += 4 * steps; }
};

// Tiles as the right side of a product. A step of theirs is one for each of its parts.
template <DType kType, int kTokens, int kVectors>
struct TiledWeights {
  using Step = Dot<kType>;
  static constexpr int kStepBytes = kTileRows * Step::kLaneBytes;
  const char* tiles[ceil_div(kVectors, kTileVectors)];
  int64_t at = 0;

  // Past the last tile, a vector repeats it.
  ATTNKIT_INLINE TiledWeights(const TileJob& job, int row) {
    for (int i = 0; i < ceil_div(kVectors, kTileVectors); ++i) {
      const int tile = min_of(row / kTileRows + i, (job.rows - 1) / kTileRows);
      tiles[i] = job.tiles.data + tile * job.tiles.tile_stride + row % kTileRows * Step::kLaneBytes;
    }
  }

  ATTNKIT_INLINE Floats operator()(int step, int vector) const {
    if (Step::kParts > 1 && kTokens > 2 && vector == 0) forget_loads();
    const char* from = tiles[vector / kTileVectors] + at + step / Step::kParts * kStepBytes;
    return bits_as<Floats>(Step::part_of(Step::lanes(from, vector % kTileVectors), step % Step::kParts));
  }
  ATTNKIT_INLINE void advance(int steps) { at += steps / Step::kParts * kStepBytes; }
};

template <DType kType, int kTokens>
[[gnu::noinline]] void multiply_tokens(const TileJob& job, Prefetcher& shared_prefetcher) {
  using Step = Dot<kType>;
  using Product = Engine<Step::kOperands>;
  constexpr int kVectors = vectors_for(kTokens);
  Prefetcher prefetcher = shared_prefetcher;
  const auto pace = [&]()
                        ATTNKIT_INLINE_LAMBDA { prefetcher.advance(kStepsPerPrefetch * kTokens * kVectors * kLanes); };
  const int turns = job.steps / kStepsPerPrefetch;
  const int rest = job.steps % kStepsPerPrefetch;

  for (int row = 0; row < job.rows; row += kVectors * kLanes) {
    Tokens tokens{job.operands, job.operand_pitch};
    TiledWeights<kType, kTokens, kVectors> weights(job, row);
    typename Step::Sums sums[kTokens][kVectors] = {};
    if (turns > 0) Product::template multiply<kStepsPerPrefetch * Step::kParts>(sums, tokens, weights, turns, pace);
    if (rest > 0) Product::template multiply<Step::kParts>(sums, tokens, weights, rest, [] {});

    // Float8 weights arrive here as float32 tiles.
    add_chunk<kType, kType == DType::kFloat32>(sums, job.scales + row, job.first_chunk, opaque(job.sums[0] + row));
  }
  shared_prefetcher = prefetcher;
}

// Float16 tiles are widened again for each group of tokens, or once into a buffer if that is less work. For float8 it
// always is.
ATTNKIT_INLINE bool reads_in_place(const Matrix& matrix, int tokens) {
  return matrix.tiled && matrix.dtype != DType::kFloat8E4M3 &&
         (matrix.dtype != DType::kFloat16 || tokens <= 4 * kTileTokens);
}

void multiply_chunk(TileJob job, int tokens, Prefetcher& prefetcher) {
  const int groups = ceil_div(tokens, kTileTokens);
  for (int group = 0; group < groups; ++group) {
    const int count = tokens / groups + (group < tokens % groups ? 1 : 0);
    with_type(job.tiles.dtype, [&]<DType kType>() {
      if constexpr (kType != DType::kFloat8E4M3 && !Dot<kType>::kOnMatrix) {
        with_count<kTileTokens>(count, [&]<int kTokens>() { multiply_tokens<kType, kTokens>(job, prefetcher); });
      }
    });
    job.operands += count * job.operand_pitch;
    job.sums += count;
  }
}

// ---- The same on a MatrixEngine. A tile is a strip.

static_assert(kTileRows == kStripColumns && kChunkSteps % MatrixEngine::kDepth == 0 &&
              MatrixEngine::kRows <= TokenRows::kSlack + 1);

ATTNKIT_INLINE bool on_matrix(DType weights) {
  return with_type(weights, []<DType kType>() { return Dot<kType>::kOnMatrix; });
}

template <Operands kOperands>
[[gnu::noinline]] void multiply_on_matrix(const TileJob& job, int tokens, ProductScratch& scratch,
                                          Prefetcher& shared_prefetcher) {
  MatrixProduct product{.left = reinterpret_cast<const float*>(job.operands),
                        .row_pitch = job.operand_pitch / 4,
                        .right = reinterpret_cast<const float*>(job.tiles.data),
                        .strip_pitch = job.tiles.tile_stride / 4,
                        .rows = tokens,
                        .strips = ceil_div(job.rows, kTileRows),
                        .steps = round_up(job.steps, MatrixEngine::kDepth)};
  if (product.steps > job.steps || MatrixEngine::kArranges) {
    auto* const panel = reinterpret_cast<float*>(scratch.panel);
    for (int strip = 0; strip < product.strips; ++strip) {
      const float* from = product.right + strip * product.strip_pitch;
      float* to = panel + strip * kTileWords;
      if (product.steps > job.steps) {
        memmove(to, from, sizeof(float) * kTileRows * job.steps);
        memset(to + kTileRows * job.steps, 0, sizeof(float) * kTileRows * (product.steps - job.steps));
        from = to;
      }
      MatrixEngine::arrange(from, product.steps, to);
    }
    product.right = panel;
    product.strip_pitch = kTileWords;
  }
  Prefetcher prefetcher = shared_prefetcher;
  MatrixEngine::multiply<kOperands>(
      product, [&](int work) ATTNKIT_INLINE_LAMBDA { prefetcher.advance(work); },
      [totals = job.sums, first = job.first_chunk](int token, int row, auto sums) ATTNKIT_INLINE_LAMBDA {
        uint32_t* total = totals[token] + row;
        store_as(total, first ? sums : sums + load_as<decltype(sums)>(total));
      });
  shared_prefetcher = prefetcher;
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

void quantise(const float* row, int width, const InputQuantizer& quantizer, const TokenRows& operands, int token) {
  Floats largest = {};
  for (int c = 0; !quantizer.scale && c < width; c += kLanes) largest = max(largest, abs(load(row + c)));
  const Quantization quantization = quantizer.for_token(max_lanes(largest));
  char* to = operands.row(token);
  Ints sum = {};
  for (int c = 0; c < width; c += kLanes) {
    Floats x = rounded<DType::kFloat16>(load(row + c) * quantization.multiplier + quantization.offset);
    x = ((x == x) & (lane_indices() < width - c)) ? min(max(x, splat(-128.F)), splat(127.F)) : Floats{};
    const Ints codes = round_to_ints(x);
    if constexpr (Dot<DType::kInt8>::kParts == 1) {
      sum += codes;
      store_uint8(to + c, bits_as<Words>(codes) & 0xFF);
    } else {
      store_uint16(to + 2 * c, bits_as<Words>(shuffle<even_then_odd>(codes, codes)) & 0xFFFF);
    }
  }
  operands.header(token) = {quantization.token_scale, sum_lanes(sum)};
}

// Turns the sums of a panel's rows from `skip` to `rows` into results. Int8 weights were multiplied with `code_bias`
// added.
void finish_panel(const Linear& linear, int first_row, int skip, int rows, const TokenRows& operands, int tokens,
                  uint32_t code_bias, const Results& results, ProductScratch& scratch) {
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
        const TokenRows::Header& header = operands.header(token);
        const Words sum = bits_as<Words>(x) + load_as<Words>(integer_biases + r) - code_bias * header.code_sum;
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
                    const TokenRows& operands, int token) {
  for (int c = width; c % kLanes != 0; ++c) row[c] = 0;
  char* to = operands.row(token);
  if (on_matrix(weights)) {  // the last steps are padded with zeros
    constexpr int kDepthBytes = 4 * MatrixEngine::kDepth;
    memset(to + (width * size_of(weights) - 1) / kDepthBytes * kDepthBytes, 0, kDepthBytes);
  }
  if (weights == DType::kInt8) return quantise(row, width, quantizer, operands, token);
  if (weights == DType::kBFloat16 && Dot<DType::kBFloat16>::kParts == 1) {
    for (int c = 0; c < width; c += kLanes) store<DType::kBFloat16>(to + 2 * c, load(row + c));
  } else {
    for (int c = 0; c < width; c += kLanes) store(to + 4 * c, rounded(type, load(row + c)));
  }
}

void project(const Linear& linear, int head, int row_begin, int row_end, const TokenRows& operands, int tokens,
             const Results& results, ProductScratch& scratch) {
  [[maybe_unused]] const MatrixEngine::Scope scope;
  const Matrix& matrix = linear.weight;
  const int group = tile_columns(matrix.dtype);
  const int step_bytes = 4 * with_type(matrix.dtype, []<DType kType>() { return Dot<kType>::kParts; });
  const int chunk_columns = kChunkSteps * group;
  const bool in_place = reads_in_place(matrix, tokens);
  const auto chunk_at = [&](int row, int column) {
    return Chunk{row, min_of(kPanelRows, row_end - row), column, min_of(chunk_columns, matrix.columns - column)};
  };
  float scales[kPanelRows];
  for (float& scale : scales) scale = 1;

  const int first_row = matrix.tiled ? row_begin / kTileRows * kTileRows : row_begin;
  const bool streams_panels = streamed::takes(matrix, row_end - row_begin, tokens);
  const bool streams_columns = streamed::takes_columns(matrix, row_end - row_begin, tokens);
  const bool uses_matrix = on_matrix(matrix.dtype) && !streams_panels && !streams_columns;
  const int padded_tokens = uses_matrix ? round_up(tokens, MatrixEngine::kRows) : tokens;
  const auto column_sums = [&](int token) { return scratch.panel + token * streamed::kMostRows; };
  if (streams_columns) {
    for (int t = 0; t < tokens; ++t) {
      streamed::multiply_columns(matrix, head, row_begin, row_end - row_begin, operands.row(t), column_sums(t));
    }
  } else if (!streams_panels) {
    Prefetcher first(matrix, head, chunk_at(first_row, 0));
    first.spread_over(1);
    first.advance(1);
  }
  const auto multiply_panel = [&](int row) {
    for (int column = 0; column < matrix.columns; column += chunk_columns) {
      const Chunk chunk = chunk_at(row, column);
      const int steps = ceil_div(chunk.columns, group);
      const bool last = column + chunk_columns >= matrix.columns;
      Prefetcher next(matrix, head, last ? chunk_at(row + kPanelRows, 0) : chunk_at(row, column + chunk_columns));
      next.spread_over(kPanelRows * round_up(steps, kLanes) * (padded_tokens + (in_place ? 0 : kTilingWork)));
      for (int t = 0; last && t < tokens; ++t) {
        const char* to = results.data + t * results.token_stride + (row - row_begin) * results.row_stride;
        for (int r = 0; r < chunk.rows; r += kLineBytes / 2) prefetch(to + r * results.row_stride);
      }
      if (matrix.dtype == DType::kFloat8E4M3) update_scales(linear, row, chunk.rows, column, scales);
      const auto make_tiles = [&]<DType kType>() { return Tiler<kType>::run(matrix, head, chunk, scratch, next); };
      const Tiles tiles = in_place ? Tiles{matrix.at(head, row, column), matrix.row.outer, matrix.dtype}
                                   : with_type(matrix.dtype, make_tiles);
      const TileJob job{tiles,          chunk.rows,   steps,       operands.row(0) + column / group * step_bytes,
                        operands.pitch, scratch.sums, column == 0, scales};
      if (!uses_matrix) {
        multiply_chunk(job, tokens, next);
      } else if (linear.integer()) {
        multiply_on_matrix<Operands::kQuads>(job, tokens, scratch, next);
      } else {
        multiply_on_matrix<Operands::kPairs>(job, tokens, scratch, next);
      }
    }
  };
  const auto sum_panel = [&](int row, int rows) {
    if (streams_panels) {
      streamed::multiply_panel({linear, head, row, operands, scratch.sums[0]}, rows, tokens);
    } else if (streams_columns) {
      for (int t = 0; t < tokens; ++t) {
        memcpy(scratch.sums[t], column_sums(t) + (row - row_begin), sizeof(scratch.sums[0]));
      }
    } else {
      multiply_panel(row);
    }
  };
  for (int row = first_row; row < row_end; row += kPanelRows) {
    const int rows = min_of(kPanelRows, row_end - row);
    if (Dot<DType::kBFloat16>::Running::kGroup > 0 && matrix.dtype == DType::kBFloat16) {
      const FloatMode mode(Subnormals::kFlushed);
      sum_panel(row, rows);
    } else {
      sum_panel(row, rows);
    }
    const int skip = max_of(row_begin - row, 0);
    Results panel = results;
    panel.data += (row + skip - row_begin) * results.row_stride;
    finish_panel(linear, row, skip, rows, operands, tokens, uses_matrix ? 0 : kByteDotBias, panel, scratch);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
