// The host twin of src/cuda/mla_layer/sm90_tma.cuh, which documents these functions. A tile lands at once.
#pragma once

#include "core/projection.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/sm90_ptx.cuh"

namespace attnkit::cuda::ptx {

constexpr int kTileRowBytes = 128;

struct TileMap {
  Matrix matrix;
  int tile_rows = 0;
};

inline TileMap map_tiles(const Gpu& gpu, const Matrix& matrix, int tile_rows) {
  const int64_t head_stride = matrix.heads > 1 ? matrix.head_stride : matrix.row.inner;
  if ((reinterpret_cast<intptr_t>(matrix.data) | matrix.row.inner | head_stride) % 16 != 0 || matrix.row.inner <= 0 ||
      head_stride <= 0 || tile_rows > 256 || !matrix.column.linear()) {
    gpu.check(cudaErrorInvalidValue);
  }
  return {matrix, tile_rows};
}

inline void load_tile(uint32_t to, const TileMap& map, int head, int row, int byte, Barrier& landed, EMULATOR_SITE) {
  if (to % 1024 != 0 || byte % 16 != 0) emulator::fault(site, "misaligned tile");
  const Matrix& matrix = map.matrix;
  for (int r = 0; r < map.tile_rows; ++r) {
    for (int at = 0; at < kTileRowBytes; at += 16) {
      void* piece = emulator::shared_pointer(to + r * kTileRowBytes + (at ^ r % 8 * 16), 16, site);
      memset(piece, 0, 16);
      const int64_t left = matrix.columns * matrix.column.inner - byte - at;
      if (head >= matrix.heads || row + r >= matrix.rows || left <= 0) continue;
      memcpy(piece, matrix.at(head, row + r, 0) + byte + at, min_of<int64_t>(left, 16));
    }
  }
  landed.state.land(map.tile_rows * kTileRowBytes, site);  // the zeros count too
  emulator::counters.tile_rows.insert(map.tile_rows);
}

inline void arrive_with_tiles(Barrier& landed, int bytes, EMULATOR_SITE) { landed.state.arrive(bytes, site); }

}  // namespace attnkit::cuda::ptx
