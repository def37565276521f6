// Tiles that the tensor memory accelerator copies into shared memory, in the swizzle that wgmma reads.
#pragma once

#include <cuda.h>

#include "core/projection.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/sm90_ptx.cuh"

namespace attnkit::cuda::ptx {

constexpr int kTileRowBytes = 128;

// It must reach the kernel as a __grid_constant__ parameter.
using TileMap = CUtensorMap;

// For tiles of `tile_rows` rows of a matrix with adjacent columns, whose address and strides are positive multiples of
// 16. What lies outside the matrix reads as zeros.
inline TileMap map_tiles(const Gpu& gpu, const Matrix& matrix, int tile_rows) {
  static const auto kEncode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  if (!kEncode) gpu.check(cudaErrorSymbolNotFound);
  const auto widen = [](int64_t x) { return static_cast<cuuint64_t>(x); };
  const cuuint64_t extents[] = {widen(matrix.columns * matrix.column.inner), widen(matrix.rows), widen(matrix.heads)};
  const cuuint64_t strides[] = {widen(matrix.row.inner),
                                widen(matrix.heads > 1 ? matrix.head_stride : matrix.row.inner)};
  const cuuint32_t tile[] = {kTileRowBytes, static_cast<cuuint32_t>(tile_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  TileMap map;
  const CUresult status = kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, matrix.data, extents, strides, tile, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) gpu.check(cudaErrorInvalidValue);
  return map;
}

// Starts a copy to an address that is a multiple of 1024. `landed` counts its bytes.
__device__ __forceinline__ void load_tile(uint32_t to, const TileMap& map, int head, int row, int byte,
                                          Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(head), "r"(shared_address(&landed))
      : "memory");
}

// An arrival that also holds the round open until so many bytes of tiles have landed.
__device__ __forceinline__ void arrive_with_tiles(Barrier& landed, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
               : "memory");
}

}  // namespace attnkit::cuda::ptx
