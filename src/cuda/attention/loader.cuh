// Gathers a unit's keys and values into tiles of 16-bit channels in shared memory, whatever the cache's format.
//
// A tile row is the key, then the value unless it is part of the key, then 16 spare bytes, which keep ldmatrix free of
// bank conflicts and hold the row's scales. Eight lanes serve a row. Codes are copied into their own channels'
// place and decoded there by the same lane, so a format costs no memory and no barrier of its own. Nibbles leave room
// there for their scales too.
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
    start_part<kKeyRope, 64>();
    if constexpr (Tiling::kOwnValues) start_part<kValues, Tiling::kValueWidth>();
  }

  // Once this thread's copies have landed, does what they could not.
  __device__ __forceinline__ void finish() const {
#pragma unroll 1
    for (int which = 0; which < kUsedParts; ++which) {
      const Fetch fetch = launch_.chunks[stream_][which].fetch;
      if (fetch < Fetch::kDecode) continue;
      const RowPart& part = launch_.part(stream_, which);
      if (fetch == Fetch::kElements) {
        load_elements(part, which);
      } else if (fetch == Fetch::kNibbles) {
        decode_nibbles(part, which);
      } else if (part.scaled_by_channel()) {
        decode_by_channel(part, which);
      } else if (part.codes.dtype == DType::kInt8) {
        decode<true>(part, which);
      } else {
        decode<false>(part, which);
      }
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

  // Where this lane's first chunk of codes lies, which is where the channels that it decodes first will go.
  __device__ __forceinline__ int code_place() const { return 32 * lane_ + (decodes_backwards(lane_) ? 16 : 0); }

  // Contiguous parts of up to kUsualWidth channels get unrolled code.
  template <Part kWhich, int kUsualWidth>
  __device__ __forceinline__ void start_part() const {
    const PartChunks& part = launch_.chunks[stream_][kWhich];
    if (part.count == 0) return;
    if (kWhich != kKeyRope && part.fetch == Fetch::kNibbles) return start_nibbles(kWhich);
    const bool codes = kWhich != kKeyRope && part.fetch == Fetch::kDecode;
    const uint32_t to = ptx::shared_address(rows_) + place(kWhich) + (codes ? code_place() : 16 * lane_);
    const int to_step = codes ? 256 : 128;
    const ChunkSource source(part, kv_head_, lane_);
    const uint4* from[kRowsEach];
    bool present[kRowsEach];
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const Slot slot = slots_[i * kRowStep];
      from[i] = source.row(slot);
      present[i] = bool{slot};
    }
    const auto copy = [&](int j, int64_t step) {
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i)
        ptx::copy_async(to + i * kRowStepBytes + j * to_step, from[i] + j * step, present[i]);
    };
    const int own_chunks = part.count - lane_;
    if (part.contiguous() && 8 * part.count <= kUsualWidth) {
#pragma unroll
      for (int j = 0; j < kUsualWidth / 64; ++j) {
        if (8 * j < own_chunks) copy(j, 8);
      }
    } else {
#pragma unroll 1
      for (int j = 0; 8 * j < own_chunks; ++j) copy(j, source.step());
    }
    if (codes && launch_.part(stream_, kWhich).writer_picks_scales())
      copy_scales(launch_.part(stream_, kWhich), kWhich);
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

  // With each chunk goes the word that holds its scales, which are bytes.
  __device__ __forceinline__ void start_nibbles(int which) const {
    const RowPart& part = launch_.part(stream_, which);
#pragma unroll 1
    for (int i = 0; i < kRowsEach; ++i) {
      const Slot slot = slots_[i * kRowStep];
      const char* codes = part.codes.at(max_of(slot.page, 0), slot.offset, kv_head_);
      const char* scales = part.scales.at(max_of(slot.page, 0), slot.offset, kv_head_);
#pragma unroll 1
      for (int c = 32 * lane_; c < part.width; c += 256) {
        const uint32_t to = ptx::shared_address(rows_) + i * kRowStepBytes + place(which) + 2 * c;
        ptx::copy_async(to + 16 * nth_quarter(lane_, 0), codes + c / 2, bool{slot});
        ptx::copy_async<4>(to + 16 * nth_quarter(lane_, 1), scales + (c >> part.group_shift & ~3), bool{slot});
      }
    }
  }

  __device__ __forceinline__ void decode_nibbles(const RowPart& part, int which) const {
    const bool exponents = part.scales.dtype == kExponentByte;
#pragma unroll 1
    for (char* row = rows_; row < rows_ + kRowsEach * kRowStepBytes; row += kRowStepBytes) {
#pragma unroll 1
      for (int c = 32 * lane_; c < part.width; c += 256) {
        auto* quarters = reinterpret_cast<uint4*>(row + place(which) + 2 * c);
        const uint4 codes = quarters[nth_quarter(lane_, 0)];
        const auto scale_from = [&, word = quarters[nth_quarter(lane_, 1)].x](int channel) {
          const auto bits = static_cast<uint8_t>(word >> (channel >> part.group_shift) % 4 * 8);
          return exponents ? from_exponent_byte(bits) : from_float8(bits);
        };
        const float low = scale_from(c);
        const float high = scale_from(c + 16);
#pragma unroll 1  // or the widest tiling spills
        for (int i = 0; i < 4; ++i) {
          const int quarter = nth_quarter(lane_, i);
          float x[8];
          widen_nibbles(quarter_of(codes, quarter), x);
          quarters[quarter] = narrow<kType>(x, quarter < 2 ? low : high);
        }
      }
    }
  }

  template <bool kInt8>
  __device__ __forceinline__ void decode(const RowPart& part, int which) const {
    constexpr int kTogether = kRowsEach > 1 ? 2 : 1;
    const bool stored = part.writer_picks_scales();
    const bool exponents = part.scales.dtype == DType::kUInt8;
    const float fixed_scale = stored ? 1.F : part.scale({0, 0}, kv_head_, 0);
    const bool backwards = decodes_backwards(lane_);
    const int start = place(which) + code_place() - 32 * lane_;
    __syncwarp();  // other lanes copied the scales
#pragma unroll 1
    for (char* rows = rows_; rows < rows_ + kRowsEach * kRowStepBytes; rows += kTogether * kRowStepBytes) {
#pragma unroll 1
      for (int c = 16 * lane_; c < part.width; c += 128) {
        const int group = c >> part.group_shift;
        uint4 codes[kTogether];
        float scales[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const char* row = rows + i * kRowStepBytes;
          codes[i] = *reinterpret_cast<const uint4*>(row + start + 2 * c);
          const uint32_t word =
              reinterpret_cast<const uint32_t*>(row + scale_place(which))[exponents ? group / 4 : group];
          scales[i] = !stored     ? fixed_scale
                      : exponents ? from_exponent_byte(word >> group % 4 * 8)
                                  : bits_as<float>(word);
        }
#pragma unroll
        for (int i = 0; i < 2 * kTogether; ++i) {
          float x[8];
          widen_codes(half_of(codes[i / 2], (i % 2 == 1) != backwards), kInt8, x);
          char* to = rows + i / 2 * kRowStepBytes + start + 2 * c;
          *reinterpret_cast<uint4*>(i % 2 == 0 ? to : backwards ? to - 16 : to + 16) = narrow<kType>(x, scales[i / 2]);
        }
      }
    }
  }

  // A channel's scale and offset are read once for all of the lane's rows.
  __device__ __forceinline__ void decode_by_channel(const RowPart& part, int which) const {
    const bool int8 = part.codes.dtype == DType::kInt8;
    const bool backwards = decodes_backwards(lane_);
#pragma unroll 1
    for (int first = 16 * lane_; first < part.width; first += 128) {
      char* chunks = rows_ + place(which) + 2 * first;
      // The half that holds the codes is written last.
#pragma unroll 1
      for (int round = 0; round < 2; ++round) {
        const bool second = (round == 0) != backwards;
        float x[kRowsEach][8];
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          const char* codes = chunks + i * kRowStepBytes + (backwards ? 16 : 0) + (second ? 8 : 0);
          widen_codes(*reinterpret_cast<const uint2*>(codes), int8, x[i]);
        }
        scale_channels(part, first + (second ? 8 : 0), x);
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          *reinterpret_cast<uint4*>(chunks + i * kRowStepBytes + (second ? 16 : 0)) = narrow<kType>(x[i], 1);
        }
      }
    }
  }

  __device__ __forceinline__ void scale_channels(const RowPart& part, int first, float (&x)[kRowsEach][8]) const {
    if (part.offsets) {
      const char* offset = part.offsets.at(kv_head_, first);
      const bool whole = part.offsets.dtype == DType::kInt32;
#pragma unroll
      for (int c = 0; c < 8; ++c, offset += part.offsets.stride[1]) {
        const int32_t bits = __ldg(reinterpret_cast<const int32_t*>(offset));
#pragma unroll
        for (auto& row : x) row[c] += whole ? static_cast<float>(bits) : bits_as<float>(bits);
      }
    }
    const char* scale = part.scales.at(0, 0, kv_head_, first);
#pragma unroll
    for (int c = 0; c < 8; ++c, scale += part.scales.stride[3]) {
      const float factor = part.scales ? __ldg(reinterpret_cast<const float*>(scale)) : part.uniform_scale;
#pragma unroll
      for (auto& row : x) row[c] *= factor;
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
