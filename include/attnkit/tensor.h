#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace attnkit {

enum class DType : uint8_t {
  kNone,  ///< marks a tensor that was left out
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat8E4M3,  ///< e4m3fn: no infinities, at most 448
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kNone:
      return 0;
    case DType::kInt16:
    case DType::kUInt16:
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kInt32:
    case DType::kUInt32:
    case DType::kFloat32:
      return 4;
    case DType::kInt64:
    case DType::kUInt64:
    case DType::kFloat64:
      return 8;
    default:
      return 1;
  }
}

/// The type's name as NumPy and PyTorch spell it.
const char* name_of(DType dtype);

enum class DeviceType : uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A strided view of memory that the caller owns. A default-constructed Tensor stands for an argument left out.
struct Tensor {
  static constexpr int kMaxRank = 6;
  using Extents = std::initializer_list<int64_t>;

  void* data = nullptr;
  DType dtype = DType::kNone;
  Device device;
  bool read_only = false;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  ///< in elements; zero and negative strides are allowed

  Tensor() = default;
  /// A contiguous, row-major tensor.
  Tensor(void* memory, DType type, Extents extents, Device where = {});
  /// The same, for memory that no operator may write.
  Tensor(const void* memory, DType type, Extents extents, Device where = {});

  /// This tensor with other strides, one per axis.
  Tensor strided(Extents element_strides) const;

  /// The extent of an axis. Negative axes count from the end.
  int64_t size(int axis) const { return shape.at(axis < 0 ? axis + rank : axis); }
  int64_t elements() const;
  explicit operator bool() const { return dtype != DType::kNone; }
};

}  // namespace attnkit
