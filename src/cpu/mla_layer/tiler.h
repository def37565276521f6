// Turns a chunk of any layout into tiles of 32-bit lanes.
#pragma once

#include "cpu/mla_layer/chunk.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// What tiling a step of a row costs, as Prefetcher counts work.
constexpr int kTilingWork = 3;
constexpr int kTileWords = kTileRows * kChunkSteps;

// Turns a vector from each of kLanes rows into as many steps of a tile.
template <class LoadLine>
ATTNKIT_INLINE void transpose_square(LoadLine load_line, uint32_t* to, Prefetcher& prefetcher) {
  prefetcher.advance(kLanes * kLanes * kTilingWork);
  pack_panel(load_line, to, kTileRows);
}

// Sixteen rows whose lanes lie along `axis`, from `column` on, in runs of at least half a vector.
inline void transpose_lines(const char* const* lines, Axis axis, int column, int group, int steps, uint32_t* tile,
                            Prefetcher& prefetcher) {
  for (int step = 0; step < steps; step += kLanes) {
    const int64_t low = axis.offset(column + step * group);
    const int64_t high = axis.offset(column + (step + kLanes / 2) * group);
    for (int lane = 0; lane < kTileRows; lane += kLanes) {
      const auto load_line = [&](int r) { return load_halves(lines[lane + r] + low, lines[lane + r] + high); };
      transpose_square(load_line, tile + step * kTileRows + lane, prefetcher);
    }
  }
}

// Makes the type's own tiles, or float32 ones if its lanes are narrower than that.
template <DType kType>
class Tiler {
 public:
  static Tiles run(const Matrix& matrix, int head, const Chunk& chunk, ProductScratch& scratch,
                   Prefetcher& prefetcher) {
    const bool adjacent = runs_of_sixteen(matrix.row, kSize) && (matrix.row.linear() || chunk.row % kTileRows == 0);
    const int whole_tiles =
        kType != DType::kInt8 && adjacent && chunk.columns % kGroup == 0 ? chunk.rows / kTileRows : 0;
    if (whole_tiles > 0) from_adjacent_rows(matrix, head, chunk, whole_tiles, scratch.panel, prefetcher);
    for (int tile = whole_tiles; tile * kTileRows < chunk.rows; ++tile)
      from_lines(matrix, head, chunk, tile, scratch, prefetcher);
    return {reinterpret_cast<const char*>(scratch.panel), 4 * kTileWords, kGroup > 1 ? kType : DType::kFloat32};
  }

 private:
  static constexpr int kGroup = tile_columns(kType);
  static constexpr int kSize = size_of(kType);

  static void from_adjacent_rows(const Matrix& matrix, int head, const Chunk& chunk, int tiles, uint32_t* to,
                                 Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    const char* starts[kPanelRows / kTileRows];
    for (int tile = 0; tile < tiles; ++tile) starts[tile] = matrix.at(head, chunk.row + tile * kTileRows, 0);
    const Axis axis = matrix.column;
    const int end = chunk.column + chunk.columns;
    for (int c = chunk.column; c < end; c += kGroup, to += kTileRows) {
      prefetcher.advance(tiles * kTileRows * kTilingWork);
      const int64_t first = axis.offset(c);
      const int64_t last = axis.offset(c + kGroup - 1);
      for (int tile = 0; tile < tiles; ++tile) {
        const char* low = starts[tile] + first;
        const char* high = starts[tile] + last;
        ATTNKIT_UNROLL
        for (int lane = 0; lane < kTileRows; lane += kLanes) {
          uint32_t* lanes = to + tile * kTileWords + lane;
          if constexpr (kGroup > 1) {
            store_as(lanes, load_uint16(low + lane * kSize) | load_uint16(high + lane * kSize) << 16);
          } else {
            store_as(lanes, Dot<kType>::lanes(low, lane / kLanes));
          }
        }
      }
    }
    shared_prefetcher = prefetcher;
  }

  // One row's lanes, in order.
  static ATTNKIT_INLINE void copy_line(const char* from, Axis axis, int column, int columns, uint32_t* line) {
    constexpr int kStoredSize = 4 / kGroup;
    constexpr int kRun = 16;
    char* to = reinterpret_cast<char*>(line);
    int c = 0;
    for (; runs_of_sixteen(axis, kSize) && c + kRun <= columns; c += kRun) {
      const char* run = from + axis.offset(column + c);
      if constexpr (kGroup > 1) {
        memcpy(to + c * kSize, run, size_t{kRun} * kSize);
      } else {
        ATTNKIT_UNROLL
        for (int v = 0; v < kRun / kLanes; ++v) store_as(line + c + v * kLanes, Dot<kType>::lanes(run, v));
      }
    }
    if (c < columns) memset(to + c * kStoredSize, 0, sizeof(uint32_t) * kChunkSteps - c * kStoredSize);
    for (; c < columns; ++c) {
      const char* element = from + axis.offset(column + c);
      if constexpr (kGroup > 1) {
        memcpy(to + c * kSize, element, kSize);
      } else {
        store_as(line + c, load_float(element, kType) / Dot<kType>::kUnit);
      }
    }
  }

  // Sixteen rows of narrow lanes, which are widened as they are read.
  static void widen_lines(const char* const* lines, Axis axis, const Chunk& chunk, uint32_t* tile,
                          Prefetcher& prefetcher) {
    for (int c = 0; c < chunk.columns; c += kTileRows) {
      const int64_t offset = axis.offset(chunk.column + c);
      ATTNKIT_UNROLL
      for (int i = 0; i < kTileVectors * kTileVectors; ++i) {
        const int vector = i % kTileVectors;
        const int lane = i / kTileVectors * kLanes;
        const auto load_line = [&](int r) { return Dot<kType>::lanes(lines[lane + r] + offset, vector); };
        transpose_square(load_line, tile + (c + vector * kLanes) * kTileRows + lane, prefetcher);
      }
    }
  }

  static void from_lines(const Matrix& matrix, int head, const Chunk& chunk, int tile, ProductScratch& scratch,
                         Prefetcher& prefetcher) {
    const char* lines[kTileRows];
    const Axis axis = matrix.column;
    uint32_t* const to = scratch.panel + tile * kTileWords;
    // Past the last row, a lane repeats it.
    for (int r = 0; r < kTileRows; ++r) {
      lines[r] = matrix.at(head, chunk.row + min_of(tile * kTileRows + r, chunk.rows - 1), 0);
    }
    const int steps = ceil_div(chunk.columns, kGroup);
    if constexpr (kGroup * kSize < 4) {
      if (runs_of_sixteen(axis, kSize) && steps % kTileRows == 0)
        return widen_lines(lines, axis, chunk, to, prefetcher);
    } else if (axis.inner == kSize && 1 << axis.shift >= kGroup * kLanes / 2 &&
               chunk.columns % (kGroup * kLanes) == 0) {
      return transpose_lines(lines, axis, chunk.column, kGroup, steps, to, prefetcher);
    }
    for (int r = 0; r < kTileRows; ++r) {
      copy_line(lines[r], axis, chunk.column, chunk.columns, scratch.lines[r]);
      lines[r] = reinterpret_cast<const char*>(scratch.lines[r]);
    }
    transpose_lines(lines, Axis{4 / kGroup}, 0, kGroup, steps, to, prefetcher);
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
