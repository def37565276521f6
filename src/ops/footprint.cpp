#include "ops/footprint.h"

#include <algorithm>
#include <cstdlib>

namespace attnkit {
namespace {

// Far above any memory, and low enough that sums of a few offsets cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 56;
constexpr int kMaxSearchSteps = 1 << 14;

using Axis = Footprint::Axis;

void insert_by_stride(Axis* axes, int& count, Axis axis) {
  int place = count++;
  for (; place > 0 && axes[place - 1].stride > axis.stride; --place) axes[place] = axes[place - 1];
  axes[place] = axis;
}

// Which distances can be covered by steps along some axes.
class Walk {
 public:
  void add(Axis axis) {
    if (axis.stride == 0) return;
    reach_ += axis.stride * axis.last;
    for (int i = 0; i < count_; ++i) {
      if (axes_[i].stride != axis.stride) continue;
      axes_[i].last += axis.last;
      return;
    }
    insert_by_stride(axes_.data(), count_, axis);
  }

  bool covers(int64_t distance) { return covers(distance, count_, reach_); }

 private:
  // With the first `count` axes, which reach no further than `reach`.
  bool covers(int64_t distance, int count, int64_t reach) {
    if (count == 0) return distance == 0;
    const auto [stride, last] = axes_[count - 1];
    const int64_t rest = reach - stride * last;
    for (int64_t i = std::min(last, distance / stride); i >= 0 && distance - i * stride <= rest; --i) {
      if (++steps_ > kMaxSearchSteps) return false;
      if (covers(distance - i * stride, count - 1, rest)) return true;
    }
    return false;
  }

  std::array<Axis, 2 * Tensor::kMaxRank + 1> axes_{};
  int count_ = 0;
  int64_t reach_ = 0;
  int steps_ = 0;
};

}  // namespace

std::optional<Footprint> Footprint::of(const Tensor& tensor) {
  const int size = size_of(tensor.dtype);
  Footprint result{.end = size, .element_size = size};
  int64_t bytes = size;
  bool empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t extent = tensor.shape[axis];
    const int64_t stride = tensor.strides[axis];
    empty |= extent == 0;
    if (extent == 0 || extent == 1) continue;
    int64_t reach = 0;
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes) || bytes > kMaxBytes ||
        __builtin_mul_overflow(stride, (extent - 1) * size, &reach) || reach > kMaxBytes || reach < -kMaxBytes) {
      return {};
    }
    (reach < 0 ? result.begin : result.end) += reach;
    insert_by_stride(result.axes.data(), result.rank, {std::abs(stride) * size, extent - 1});
  }
  return empty ? Footprint{} : result;
}

bool Footprint::may_alias() const {
  int64_t covered = element_size;
  for (int i = 0; i < rank; covered += axes[i].stride * axes[i].last, ++i) {
    if (axes[i].stride < covered) return true;
  }
  return false;
}

// They meet if steps up from a's first byte and steps down from b's last add up to the distance between the two.
bool overlap(const Footprint& a, const Footprint& b, int64_t distance) {
  if (distance >= a.end - b.begin || distance <= a.begin - b.end) return false;
  Walk walk;
  walk.add({1, a.element_size + b.element_size - 2});
  for (const Footprint* tensor : {&a, &b}) {
    for (int i = 0; i < tensor->rank; ++i) walk.add(tensor->axes[i]);
  }
  return walk.covers(distance + b.end - 1 - a.begin);
}

}  // namespace attnkit
