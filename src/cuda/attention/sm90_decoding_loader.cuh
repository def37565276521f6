// Fills tiles from float8 caches through registers, so that the codes never cross shared memory, which wgmma keeps
// busy.
#pragma once

#include "cuda/attention/decode.cuh"
#include "cuda/attention/sm90_pipeline.cuh"

namespace attnkit::cuda::sm90 {

// One lane's eighth of each row of a stream: 16 codes of every 128, and the scale of the block that has its number.
template <DType kType, int kWidth, int kBlockBytes>
class RowDecoder {
 public:
  static constexpr int kLoads = ceil_div(kWidth, 128);

  struct Row {
    uint4 codes[kLoads];
    uint32_t scale;
  };

  __device__ __forceinline__ RowDecoder(const Launch& launch, int stream, int kv_head)
      : RowDecoder(launch.chunks[stream][kKeyMain], launch.problem.streams[stream].keys.main, kv_head,
                   thread_in_group() % 8) {}

  // What decoding needs to know of a stream.
  struct Format {
    int chunks;
    DType scales;
  };
  __device__ __forceinline__ Format format() const { return format_; }

  // Starts the loads. Nothing here waits for them.
  __device__ __forceinline__ void fetch(Slot slot, Row& row) const {
    const uint4* codes = codes_.row(slot);
#pragma unroll
    for (int j = 0; j < kLoads; ++j)
      row.codes[j] = slot && holds(format_, j) ? __ldg(codes + 8 * j) : make_uint4(0, 0, 0, 0);
    const char* scale = scales_ + slot_place(slot, scale_page_stride_, scale_slot_stride_);
    row.scale = slot ? uniform_scale_ : 0;
    if (slot && format_.scales == DType::kUInt8) row.scale = __ldg(reinterpret_cast<const uint8_t*>(scale));
    if (slot && format_.scales == DType::kFloat32) row.scale = __ldg(reinterpret_cast<const uint32_t*>(scale));
  }

  __device__ __forceinline__ static void store(Format format, const Row& row, char* tile, int tile_row) {
    const float own_scale = format.scales == DType::kUInt8 ? from_exponent_byte(static_cast<uint8_t>(row.scale))
                                                           : bits_as<float>(row.scale);
    const auto lane = static_cast<int>(threadIdx.x % 8);
    const bool backwards = decodes_backwards(lane);
    const uint32_t first = lane / 4 * kBlockBytes + swizzled(tile_row, lane % 4 * 2 + (backwards ? 1 : 0));
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (128 * j >= kWidth - 64 && 8 * j >= format.chunks) break;
      const float scale = __shfl_sync(kWholeWarp, own_scale, min_of(2 * j + lane / 4, 7), 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float x[8];
        widen_codes(half_of(row.codes[j], (half == 1) != backwards), false, x);
        const uint4 channels = narrow<kType>(x, scale);
        if (holds(format, j)) *reinterpret_cast<uint4*>(tile + (first ^ 16 * half) + 2 * j * kBlockBytes) = channels;
      }
    }
  }

 private:
  __device__ __forceinline__ RowDecoder(const PartChunks& chunks, const RowPart& part, int kv_head, int lane)
      : codes_(chunks, kv_head, lane),
        scales_(part.scales.at(0, 0, kv_head, min_of(64 * lane, part.width - 1) >> part.group_shift)),
        scale_page_stride_(static_cast<int>(part.scales.stride[0])),
        scale_slot_stride_(static_cast<int>(part.scales.stride[1])),
        uniform_scale_(bits_as<uint32_t>(part.uniform_scale)),
        format_{chunks.count, part.scales.dtype} {}

  // Whether this lane's chunk j is codes. Only the last block can be a rotary part.
  __device__ __forceinline__ static bool holds(Format format, int j) {
    return 128 * (j + 1) <= kWidth - 64 || 8 * j + static_cast<int>(threadIdx.x % 8) < format.chunks;
  }

  ChunkSource codes_;
  const char* scales_;
  int scale_page_stride_;
  int scale_slot_stride_;
  uint32_t uniform_scale_;
  Format format_;
};

}  // namespace attnkit::cuda::sm90
