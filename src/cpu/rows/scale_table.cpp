#include "cpu/rows/scale_table.h"

#include <array>

#include "core/cache_format.h"
#include "core/float_mode.h"

namespace attnkit::cpu {
namespace {

// Filled on first use.
template <DType kType, int kUnit = 1>
const float* table() {
  static std::array<float, size_t{1} << 8 * size_of(kType)> values;
  static const float* const kFilled = [] {
    const FloatMode mode;
    for (uint32_t bits = 0; bits < values.size(); ++bits) {
      const auto stored = static_cast<uint16_t>(bits);  // its low byte comes first
      const float value = load_scale(&stored, kType) * kUnit;
      values[bits] = value == value ? value : bits_as<float>(kNanBits);
    }
    return values.data();
  }();
  return kFilled;
}

}  // namespace

const float* scale_table(DType type, float unit) {
  if (type == kExponentByte) return unit == 1 ? table<kExponentByte>() : table<kExponentByte, 256>();
  if (type == DType::kFloat8E4M3) return unit == 1 ? table<DType::kFloat8E4M3>() : table<DType::kFloat8E4M3, 256>();
  return type == DType::kFloat16 ? table<DType::kFloat16>() : nullptr;
}

}  // namespace attnkit::cpu
