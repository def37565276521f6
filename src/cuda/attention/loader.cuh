// Gathers a unit's keys and values into tiles of 16-bit channels in shared memory, whatever the cache's format.
//
// A tile row is the key, then the value unless it is part of the key, then 16 spare bytes, which keep ldmatrix free of
// bank conflicts and hold the row's scales. Eight lanes serve a row. 8-bit codes are copied to the front of their
// channels' place and decoded there by the same lanes, so a format costs no memory and no barrier of its own.
#pragma once

#include "cuda/attention/decode.cuh"
#include "cuda/attention/gather.cuh"

namespace attnkit::cuda {

template <DType kType, class Tiling>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const Launch& launch, int stream, int kv_head, const Slot* slots, char* tile,
                                        int thread = ptx::thread_index())
      : launch_(launch),
        stream_(stream),
        kv_head_(kv_head),
        slots_(slots + thread / 8),
        rows_(tile + thread / 8 * Tiling::kPitch),
        lane_(thread % 8) {}

  // Starts the asynchronous copies. A key without a slot becomes zeros.
  __device__ __forceinline__ void start() const {
    start_part<kKeyMain, Tiling::kKeyWidth>();
    start_part<kKeyRope, 0>();
    if constexpr (Tiling::kOwnValues) start_part<kValues, Tiling::kValueWidth>();
  }

  // Once this thread's copies have landed, does what they could not.
  __device__ __forceinline__ void finish() const {
#pragma unroll 1
    for (int which = 0; which < kUsedParts; ++which) {
      const Fetch fetch = launch_.fetch[stream_][which];
      if (fetch == Fetch::kDecode) decode(launch_.part(stream_, which), which);
      if (fetch == Fetch::kElements) load_elements(launch_.part(stream_, which), which);
    }
  }

 private:
  static constexpr int kUsedParts = Tiling::kOwnValues ? kParts : kValues;
  static constexpr int kRowStep = Tiling::kThreads / 8;
  static constexpr int kRowsEach = Tiling::kKeys / kRowStep;
  static constexpr int kRowStepBytes = kRowStep * Tiling::kPitch;

  // Bytes from the start of a tile row.
  __device__ __forceinline__ int place(int which) const {
    return 2 * (which == kKeyMain ? 0 : which == kKeyRope ? launch_.part(stream_, kKeyMain).width : Tiling::kKeyWidth);
  }
  __device__ __forceinline__ static int scale_place(int which) { return Tiling::kPitch - (which == kValues ? 4 : 16); }

  template <Part kWhich, int kUsualWidth>
  __device__ __forceinline__ void start_part() const {
    const Fetch fetch = launch_.fetch[stream_][kWhich];
    if (fetch != Fetch::kCopy && fetch != Fetch::kDecode) return;
    const RowPart& part = launch_.part(stream_, kWhich);
    const uint32_t to = ptx::shared_address(rows_) + place(kWhich) + 16 * lane_;
    copy_rows<kRowsEach, kRowStep, kRowStepBytes, 128, 2 * kUsualWidth>(part, kv_head_, slots_, lane_, to);
    if (kWhich != kKeyRope && part.writer_picks_scales()) copy_scales(part, kWhich);
  }

  __device__ __forceinline__ void copy_scales(const RowPart& part, int which) const {
    const int groups = ((part.width - 1) >> part.group_shift) + 1;
    if (4 * lane_ >= (part.scales.dtype == DType::kUInt8 ? groups : 4 * groups)) return;
#pragma unroll 1
    for (int i = 0; i < kRowsEach; ++i) {
      const Slot slot = slots_[i * kRowStep];
      ptx::copy_async<4>(ptx::shared_address(rows_) + i * kRowStepBytes + scale_place(which) + 4 * lane_,
                         part.scales.at(max_of(slot.page, 0), slot.offset, kv_head_) + 4 * lane_, bool{slot});
    }
  }

  // From the last 64 channels to the first, so that no code is overwritten before it is read.
  __device__ __forceinline__ void decode(const RowPart& part, int which) const {
    constexpr int kTogether = kRowsEach > 1 ? 2 : 1;
    const bool int8 = part.codes.dtype == DType::kInt8;
    const bool stored_scales = part.writer_picks_scales();
    const bool by_channel = part.scaled_by_channel();
    const float fixed_scale = stored_scales || by_channel ? 1.F : part.scale({0, 0}, kv_head_, 0);
    const int start = place(which);
    __syncwarp();
#pragma unroll 1
    for (char* rows = rows_; rows < rows_ + kRowsEach * kRowStepBytes; rows += kTogether * kRowStepBytes) {
#pragma unroll 1
      for (int c = (part.width - 1) / 64 * 64 + 8 * lane_; c >= 0; c -= 64) {
        const bool inside = c < part.width;
        uint2 codes[kTogether] = {};
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (inside) codes[i] = *reinterpret_cast<const uint2*>(rows + i * kRowStepBytes + start + c);
        }
        __syncwarp();
        if (!inside) continue;
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          char* row = rows + i * kRowStepBytes;
          float x[8];
          widen_codes(codes[i], int8, x);
          if (by_channel) scale_channels(part, c, x);
          const float scale = stored_scales ? stored_scale(part, row + scale_place(which), c) : fixed_scale;
          *reinterpret_cast<uint4*>(row + start + 2 * c) = narrow<kType>(x, scale);
        }
      }
    }
  }

  __device__ __forceinline__ static float stored_scale(const RowPart& part, const char* scales, int c) {
    const int group = c >> part.group_shift;
    if (part.scales.dtype == DType::kUInt8) return from_exponent_byte(static_cast<uint8_t>(scales[group]));
    return reinterpret_cast<const float*>(scales)[group];
  }

  __device__ __forceinline__ void scale_channels(const RowPart& part, int c, float (&x)[8]) const {
    if (part.offsets) {
      const char* offset = part.offsets.at(kv_head_, c);
      const bool whole = part.offsets.dtype == DType::kInt32;
#pragma unroll
      for (int i = 0; i < 8; ++i, offset += part.offsets.stride[1]) {
        const int32_t bits = *reinterpret_cast<const int32_t*>(offset);
        x[i] += whole ? static_cast<float>(bits) : bits_as<float>(bits);
      }
    }
    const char* scale = part.scales.at(0, 0, kv_head_, c);
#pragma unroll
    for (int i = 0; i < 8; ++i, scale += part.scales.stride[3]) {
      x[i] *= part.scales ? *reinterpret_cast<const float*>(scale) : part.uniform_scale;
    }
  }

  __device__ __forceinline__ void load_elements(const RowPart& part, int which) const {
#pragma unroll 1
    for (int i = 0; i < kRowsEach; ++i) {
      const Slot slot = slots_[i * kRowStep];
      auto* to = reinterpret_cast<uint16_t*>(rows_ + i * kRowStepBytes + place(which));
#pragma unroll 1
      for (int c = lane_; c < part.width; c += 8) {
        to[c] = static_cast<uint16_t>(ptx::make_pair<kType>(slot ? part.load(slot, kv_head_, c) : 0.F, 0));
      }
    }
  }

  const Launch& launch_;
  int stream_;
  int kv_head_;
  const Slot* slots_;
  char* rows_;
  int lane_;
};

}  // namespace attnkit::cuda
