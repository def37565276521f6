#include "draw.h"

#include <cstring>
#include <limits>
#include <numeric>

namespace attnkit::fuzz {
namespace {

bool holds_indices(DType type) { return type == DType::kInt32 || type == DType::kInt64; }

// The offsets, in elements, of a tensor's lowest and highest address.
std::pair<int64_t, int64_t> reach_of(const Tensor& tensor) {
  int64_t low = 0, high = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    (tensor.strides[axis] < 0 ? low : high) += tensor.strides[axis] * (tensor.shape[axis] - 1);
  }
  return {low, high};
}

}  // namespace

Draw::Draw(std::span<const uint8_t> bytes, Mistakes mistakes) : bytes_(bytes) {
  for (int count = pick({0, 1, 1, 2, 0, 1, 3}); count > 0; --count) spoilt_turns_.push_back(size(0, 48));
  if (mistakes == Mistakes::kNone) spoilt_turns_.clear();
  state_ = byte();
}

int Draw::byte() {
  if (bytes_.empty()) return 0;
  const int first = bytes_.front();
  bytes_ = bytes_.subspan(1);
  return first;
}

bool Draw::spoils() {
  const bool now = std::count(spoilt_turns_.begin(), spoilt_turns_.end(), turn_++) > 0;
  spoilt_ |= now;
  return now;
}

int Draw::below(int count) {
  const int low = byte();
  return (count > 256 ? byte() << 8 | low : low) % count;
}

int Draw::size(int least, int most) {
  if (most <= least) return least;
  const int kind = below(4), any = least + below(most - least + 1);
  if (kind == 0) return least + (any - least) % 5;
  if (kind == 1) return any;
  const int unit = pick({16, 4, 64, 32});
  const int near = any / unit * unit + (kind == 2 ? 0 : pick({1, -1}));
  return near <= least || near > most ? any : near;
}

int64_t Draw::hostile_integer(int64_t valid) {
  using Int = std::numeric_limits<int32_t>;
  using Long = std::numeric_limits<int64_t>;
  const int64_t small = valid % (1 << 20);
  return pick<int64_t>({-1, 0, small + 1, small - 1, -2, 2 * small + 3, below(256), (1 << 30) - 1, 1 << 30, Int::max(),
                        Int::min(), small + (int64_t{1} << 32), small - (int64_t{1} << 32), Long::max(), Long::min()});
}

uint64_t Draw::noise() {  // SplitMix64
  uint64_t x = state_ += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

std::vector<int64_t> Draw::shuffled(int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[noise() % (i + 1)]);
  return order;
}

Tensor Draw::input(DType type, const Index& shape, Strides strides) { return make(type, shape, strides, false); }
Tensor Draw::output(DType type, const Index& shape, Strides strides) { return make(type, shape, strides, true); }

Tensor Draw::filled(DType type, const Index& shape, const std::function<double()>& next, bool written) {
  return make(type, shape, Strides::kAny, written, [&](Element element) { element.set(next()); });
}

Tensor Draw::scales(DType type, const Index& shape, double typical, bool written) {
  return filled(
      type, shape, [&] { return typical * noise(8, 15) / 8; }, written);
}

Tensor Draw::integers(const Index& shape, const std::function<int64_t()>& next) {
  const DType type = pick({DType::kInt32, DType::kInt64});
  return make(type, shape, Strides::kAny, false, [&](Element element) { element.set_integer(next()); });
}

Tensor Draw::integers(const Index& shape, const std::vector<int64_t>& values) {
  size_t next = 0;
  return integers(shape, [&] { return values.empty() ? 0 : values[next++ % values.size()]; });
}

Element Draw::some_element(const Tensor& tensor) {
  Index index;
  for (const int64_t extent : shape_of(tensor)) index = index + below(static_cast<int>(extent));
  return at(tensor, index);
}

void Draw::spoil_element(const Tensor& tensor) {
  const Element element = some_element(tensor);
  int32_t valid = 0;
  std::memcpy(&valid, element.address, sizeof valid);
  element.set_integer(hostile_integer(valid));
}

void Draw::spoil_an_integer() {
  std::vector<Tensor> candidates;
  for (const Made& made : made_) {
    if (holds_indices(made.tensor.dtype)) candidates.push_back(made.tensor);
  }
  if (!candidates.empty()) spoil_element(candidates[below(static_cast<int>(candidates.size()))]);
}

void Draw::fill_with_noise(char* data, int64_t count, DType type) {
  // A float is a sign, then one of five binades with any fraction.
  const auto fill = [&]<class Word>(Word first, Word choices, bool has_sign) {
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t bits = noise();
      const auto sign = static_cast<Word>(has_sign ? (bits & 1) << (8 * sizeof(Word) - 1) : 0);
      reinterpret_cast<Word*>(data)[i] = sign | (first + static_cast<Word>((bits >> 32) * choices >> 32));
    }
  };
  if (type == DType::kFloat32) return fill(123U << 23, 5U << 23, true);
  if (type == DType::kBFloat16) return fill(uint16_t{123 << 7}, uint16_t{5 << 7}, true);
  if (size_of(type) == 2) return fill(uint16_t{11 << 10}, uint16_t{5 << 10}, true);
  if (type == DType::kInt8) return fill(uint8_t{0}, uint8_t{128}, true);
  if (type == DType::kBool) return fill(uint8_t{0}, uint8_t{2}, false);
  if (size_of(type) == 1) return fill(uint8_t{3 << 3}, uint8_t{5 << 3}, true);
  if (size_of(type) == 4) return fill(0U, 4U, false);
  fill(uint64_t{0}, uint64_t{4}, false);
}

Tensor Draw::lay_out(DType type, const Index& shape, Strides strides, bool may_broadcast) {
  Tensor tensor;
  tensor.dtype = type;
  tensor.rank = shape.rank();
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());

  // Every other tensor is contiguous. The rest have one or two oddities.
  std::array<int, Tensor::kMaxRank> order{0, 1, 2, 3, 4, 5}, gaps{}, steps{1, 1, 1, 1, 1, 1};
  const int free_axes = strides == Strides::kContiguous ? 0 : tensor.rank - (strides == Strides::kAny ? 0 : 1);
  for (int oddities = free_axes > 0 ? pick({0, 0, 1, 2}) : 0; oddities > 0; --oddities) {
    const int axis = below(free_axes), kind = below(4);
    if (kind == 0) gaps.at(axis) = axis == tensor.rank - 1 ? 1 : pick({1, 4, 16});
    if (kind == 1) std::swap(order.at(axis), order.at(below(free_axes)));
    if (kind == 2) steps.at(axis) = -1;
    if (kind == 3 && may_broadcast) steps.at(axis) = 0;
  }
  int64_t stride = 1;
  for (int place = tensor.rank - 1; place >= 0; --place) {
    const int axis = order.at(place);
    stride += gaps.at(place);
    tensor.strides.at(axis) = stride * steps.at(axis);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  if (tensor.elements() == 0 && flag()) return tensor;

  const auto [low, high] = reach_of(tensor);
  const int64_t count = tensor.elements() == 0 ? 0 : high - low + 1;
  char* data = Memory::get().allocate(count * size_of(type), one_in(4), !holds_indices(type));
  fill_with_noise(data, count, type);
  tensor.data = count == 0 ? data : data - low * size_of(type);
  return tensor;
}

// Moves a tensor so that it shares an element with an earlier one, if either is written and there is room.
void Draw::overlap_another(Tensor& tensor, bool written) {
  const auto [low, high] = reach_of(tensor);
  const int size = size_of(tensor.dtype), count = static_cast<int>(made_.size());
  const int first = count > 0 ? below(count) : 0;
  for (int i = 0; i < count; ++i) {
    const Made& other = made_[(first + i) % count];
    if (other.tensor.dtype != tensor.dtype || !(written || other.written)) continue;
    char* data = some_element(other.tensor).address - (some_element(tensor).address - static_cast<char*>(tensor.data));
    if (!Memory::get().holds(data + low * size, (high - low + 1) * size)) continue;
    tensor.data = data;
    return;
  }
}

// These leave a tensor that no operator may touch, or whose elements repeat.
void Draw::spoil_view(Tensor& tensor, Mistake mistake) {
  constexpr int64_t kOne = 1, kLeast = std::numeric_limits<int64_t>::min();
  const int axis = below(std::max(tensor.rank, 1));
  if (mistake == Mistake::kReadOnly) tensor.read_only = true;
  if (mistake == Mistake::kPointer) {
    tensor.data = flag() || size_of(tensor.dtype) == 1 || !tensor.data ? nullptr : static_cast<char*>(tensor.data) + 1;
  }
  if (mistake == Mistake::kVastStride) tensor.strides.at(axis) = pick({kOne << 60, kOne << 62, kLeast, ~kLeast});
  if (mistake == Mistake::kVastExtent && tensor.elements() > 0) {
    tensor.shape.at(axis) =
        pick({kOne << 31, (kOne << 32) + tensor.shape.at(axis), kOne << 61, -kOne, kLeast, ~kLeast});
    tensor.strides.at(axis) = 0;
  }
}

Tensor Draw::make(DType type, Index shape, Strides strides, bool written, const Fill& fill) {
  const Mistake mistake = spoils() ? static_cast<Mistake>(below(static_cast<int>(Mistake::kNone))) : Mistake::kNone;
  if (mistake == Mistake::kLeftOut) return {};
  if (mistake == Mistake::kType) type = static_cast<DType>(1 + below(static_cast<int>(DType::kFloat64)));
  if (mistake == Mistake::kExtent && shape.rank() > 0) {
    int64_t& extent = shape[below(shape.rank())];
    extent = pick<int64_t>({extent + 1, std::max<int64_t>(extent - 1, 0), 0, 1, 2 * extent});
  }
  if (mistake == Mistake::kRank) {
    const int axis = below(shape.rank() + 1);
    const bool grows = flag() && shape.rank() < Tensor::kMaxRank;
    shape = grows ? shape.slice(0, axis) + 1 + shape.slice(axis) : shape.slice(0, axis) + shape.slice(axis + 1);
  }

  const bool any_strides = mistake == Mistake::kStrides;
  Tensor tensor = lay_out(type, shape, any_strides ? Strides::kAny : strides, any_strides || (!written && !fill));
  if (tensor.elements() > 0) {
    if (mistake == Mistake::kOverlap) overlap_another(tensor, written);
    if (fill) for_each_index(shape, [&](const Index& index) { fill(at(tensor, index)); });
    if (mistake == Mistake::kValue && holds_indices(type)) spoil_element(tensor);
    made_.push_back({tensor, written});
  }
  if (mistake != Mistake::kNone) spoil_view(tensor, mistake);
  return tensor;
}

}  // namespace attnkit::fuzz
