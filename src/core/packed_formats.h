// The one description of each packed format. Checks, sizes, loaders, writers and Python all follow it.
#pragma once

#include <array>

#include "attnkit/cache.h"
#include "core/cache_format.h"

namespace attnkit {

enum class ScalePlace : uint8_t {
  kBeforeGroup,  // each scale, and then its group's codes
  kAfterCodes,   // a row's codes, its scales, and then its rotary channels
  kAfterPage,    // all of a page's rows, and then all their scales
};

struct PackedFormat {
  int channels;  // that are quantised; 0 for any number of groups, and then of heads
  Encoding encoding;
  DType scale_type;  // float32, float16, float8 or an exponent byte
  ScalePlace scale_place;
  int rope_channels = 0;  // bfloat16, after the others
  int spare_bytes = 0;    // after a row's scales

  constexpr int group() const { return 1 << encoding.group_shift; }
  constexpr int code_bytes(int width) const { return encoding.nibbles == Nibbles::kNone ? width : width / 2; }
  constexpr int scale_bytes(int width) const { return width / group() * size_of(scale_type) + spare_bytes; }

  // The smallest row. Any other is several of these.
  constexpr int block_channels() const { return channels != 0 ? channels + rope_channels : group(); }
  constexpr int block_bytes() const {
    const int width = block_channels() - rope_channels;
    return code_bytes(width) + scale_bytes(width) + rope_channels * size_of(DType::kBFloat16);
  }
};

// In the order of Format, from its second on.
constexpr std::array kPackedFormats = [] {
  using enum ScalePlace;
  constexpr Encoding kFloat8By64{DType::kFloat8E4M3, 6, Scaling::kPowerOfTwo};
  constexpr Encoding kFloat8By128{DType::kFloat8E4M3, 7, Scaling::kPowerOfTwo};
  constexpr Encoding kGgml8{DType::kInt8, 5, Scaling::kGgml, Nibbles::kNone, true};
  constexpr Encoding kGgml4{DType::kUInt8, 5, Scaling::kGgml, Nibbles::kInt4Halves, true};
  constexpr Encoding kFloat8By32{DType::kFloat8E4M3, 5, Scaling::kPowerOfTwo, Nibbles::kNone, true};
  constexpr Encoding kFloat4By16{DType::kUInt8, 4, Scaling::kFloat8, Nibbles::kFloat4Pairs, true};
  constexpr Encoding kFloat4By32{DType::kUInt8, 5, Scaling::kPowerOfTwo, Nibbles::kFloat4Pairs, true};
  return std::to_array<PackedFormat>({
      {512, kFloat8By128, DType::kFloat32, kAfterCodes, 64},  // kFp8V32
      {448, kFloat8By64, kExponentByte, kAfterPage, 64, 1},   // kFp8V4
      {128, kFloat8By128, DType::kFloat32, kAfterPage},       // kFp8Indexer
      {0, kGgml8, DType::kFloat16, kBeforeGroup},             // kQ8_0
      {0, kGgml4, DType::kFloat16, kBeforeGroup},             // kQ4_0
      {512, kFloat8By32, kExponentByte, kAfterCodes},         // kFp8V41
      {512, kFloat8By32, kExponentByte, kAfterPage},          // kFp8V41Split
      {512, kFloat4By16, DType::kFloat8E4M3, kAfterCodes},    // kFp4V41
      {512, kFloat4By16, DType::kFloat8E4M3, kAfterPage},     // kFp4V41Split
      {128, kFloat4By32, kExponentByte, kAfterPage},          // kMxfp4Indexer
  });
}();

constexpr auto kLastFormat = static_cast<Format>(kPackedFormats.size());

constexpr const PackedFormat& packed_format(Format format) {
  return kPackedFormats.at(static_cast<size_t>(format) - 1);
}

}  // namespace attnkit
