// Fills tiles from 8-bit caches through registers, so that the codes never cross shared memory, which wgmma keeps busy.
#pragma once

#include "cuda/attention/decode.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace attnkit::cuda::sm90 {

// One lane's eighth of a row on its way to a tile: 8 channels of each block.
template <DType kType, int kWidth, int kBlockBytes>
class RowInFlight {
 public:
  // Starts the loads. Nothing here waits for them.
  __device__ __forceinline__ void fetch(const CacheRows& keys, Slot slot, int kv_head, int lane) {
    const RowPart& main = keys.main;
    present_ = bool{slot};
    if (!present_) return;
    const auto* codes = reinterpret_cast<const uint2*>(main.row(slot, kv_head)) + lane;
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) codes_[block] = __ldg(codes + 8 * block);
    if (keys.rope.width > 0) {
      last_ = __ldg(reinterpret_cast<const uint4*>(keys.rope.row(slot, kv_head)) + lane);
    } else {
      const uint2 last = __ldg(codes + 8 * (kBlocks - 1));
      last_.x = last.x;
      last_.y = last.y;
    }
    // Lane j brings the scale of block j.
    const char* scale =
        main.scales.at(slot.page, slot.offset, kv_head, min_of(64 * lane, main.width - 1) >> main.group_shift);
    scale_ = bits_as<uint32_t>(main.uniform_scale);
    if (main.scales.dtype == DType::kUInt8) scale_ = __ldg(reinterpret_cast<const uint8_t*>(scale));
    if (main.scales.dtype == DType::kFloat32) scale_ = __ldg(reinterpret_cast<const uint32_t*>(scale));
  }

  __device__ __forceinline__ void store(const CacheRows& keys, char* to) {
    if (!present_) *this = {};
    const bool exponent = keys.main.scales.dtype == DType::kUInt8;
    const float own_scale = exponent ? from_exponent_byte(static_cast<uint8_t>(scale_)) : bits_as<float>(scale_);
    const auto decode = [&](uint2 codes, int block) {
      float x[8];
      widen_codes(codes, false, x);
      return narrow<kType>(x, __shfl_sync(kWholeWarp, own_scale, min_of(block, 7), 8));
    };
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) {
      *reinterpret_cast<uint4*>(to + block * kBlockBytes) = decode(codes_[block], block);
    }
    if (keys.rope.width == 0) last_ = decode({last_.x, last_.y}, kBlocks - 1);
    *reinterpret_cast<uint4*>(to + (kBlocks - 1) * kBlockBytes) = last_;
  }

 private:
  static constexpr int kBlocks = kWidth / 64;

  uint2 codes_[kBlocks - 1];
  uint4 last_;  // the rotary part, or the last block's codes
  uint32_t scale_;
  bool present_;
};

}  // namespace attnkit::cuda::sm90
