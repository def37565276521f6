// The piece of a matrix that a product takes at once, and the prefetches for the next.
#pragma once

#include "cpu/mla_layer/dot.h"

namespace attnkit::cpu::ATTNKIT_ISA {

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
    start_ = matrix.at(head, chunk.row, chunk.column);
    const int64_t size = size_of(matrix.dtype);
    if (matrix.tiled) {
      cover(ceil_div(chunk.rows, kTileRows), matrix.row.outer, int64_t{chunk.columns} * kTileRows * size);
    } else if (matrix.column.inner == size) {
      cover(matrix.row, chunk.rows, matrix.column, chunk.columns);
    } else if (matrix.row.inner == size) {
      cover(matrix.column, chunk.columns, matrix.row, chunk.rows);
    }
  }

  // Work is counted in products of one token with one step of one row.
  void spread_over(int work) { rate_ = ceil_div(segments_ * ceil_div(bytes_, kLineBytes) << kFractionBits, work); }

  ATTNKIT_INLINE void advance(int work) {
    for (due_ += work * rate_; due_ >= 1 << kFractionBits; due_ -= 1 << kFractionBits) {
      prefetch(start_ + at_);  // two chunks and their tokens would overflow the first-level cache
      if ((at_ += kLineBytes) < bytes_) continue;
      at_ = 0;
      start_ += stride_;
      if (--segments_ == 0) due_ = rate_ = 0;
    }
  }

 private:
  static constexpr int kFractionBits = 20;

  void cover(int segments, int64_t stride, int64_t bytes) {
    segments_ = segments;
    stride_ = stride;
    bytes_ = static_cast<int>(bytes + static_cast<int64_t>(reinterpret_cast<uintptr_t>(start_) % kLineBytes));
  }

  void cover(const Axis& across, int lines, const Axis& along, int length) {
    if (along.linear()) return cover(lines, across.inner, length * along.inner);
    if (across.inner == along.inner << along.shift) {
      cover(ceil_div(length, 1 << along.shift), along.outer, lines * across.inner);
    }
  }

  const char* start_ = nullptr;
  int64_t stride_ = 0;
  int at_ = 0;
  int bytes_ = 0;
  int segments_ = 0;
  int rate_ = 0;
  int due_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
