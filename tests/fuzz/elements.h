// How references reach tensors. Every index is checked, so a call that should have been refused is a Fault.
#pragma once

#include <attnkit/tensor.h>

#include <algorithm>

#include "memory.h"
#include "real.h"

namespace attnkit::fuzz {

// A place in a tensor, or a shape.
class Index {
 public:
  Index(std::initializer_list<int64_t> numbers = {}) {  // NOLINT(google-explicit-constructor)
    for (const int64_t number : numbers) numbers_.at(rank_++) = number;
  }

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return numbers_[axis]; }
  int64_t& operator[](int axis) { return numbers_[axis]; }
  const int64_t* begin() const { return numbers_.data(); }
  const int64_t* end() const { return numbers_.data() + rank_; }

  Index operator+(int64_t last) const {
    Index longer = *this;
    longer.numbers_.at(longer.rank_++) = last;
    return longer;
  }
  Index operator+(const Index& rest) const {
    Index longer = *this;
    for (const int64_t number : rest) longer = longer + number;
    return longer;
  }
  // Axes `first` to `last` - 1. A negative `last` counts from the end.
  Index slice(int first, int last = Tensor::kMaxRank) const {
    Index part;
    for (int axis = first; axis < (last < 0 ? rank_ + last : std::min(last, rank_)); ++axis)
      part = part + numbers_[axis];
    return part;
  }

 private:
  std::array<int64_t, Tensor::kMaxRank + 2> numbers_{};
  int rank_ = 0;
};

Index shape_of(const Tensor& tensor);

// Calls body(index) for each place in a shape, in row-major order.
template <class Body>
void for_each_index(const Index& shape, const Body& body) {
  if (std::any_of(shape.begin(), shape.end(), [](int64_t extent) { return extent <= 0; })) return;
  Index index = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) index[axis] = 0;
  for (int axis = 0; axis >= 0;) {
    body(index);
    for (axis = shape.rank() - 1; axis >= 0 && ++index[axis] == shape[axis]; --axis) index[axis] = 0;
  }
}

// The nearest number of a float type, with ties to even. Its range is taken to be unlimited.
double nearest(double x, DType type);
// The same of any number within x's error.
Real rounded(Real x, DType type);
// x, which a kernel may or may not round to that type.
Real perhaps_rounded(Real x, DType type);

struct Element {
  char* address = nullptr;
  DType type = DType::kNone;

  // From before the call.
  double real() const;
  int64_t integer() const;
  // From after it.
  double result() const;

  void set(double x) const;
  void set_integer(int64_t x) const;

  // The call must have stored x, rounded to the element's type. int8 and float8 saturate.
  void expect(Real x) const;
  void expect_integer(int64_t x) const;
  void expect_copy_of(Element source) const;
  void expect_anything() const;
};

Element at(const Tensor& tensor, const Index& index);
// Axes of size 1 take any index.
Element broadcast_at(const Tensor& tensor, Index index);
// A float32 element, which may be the low half of an int64.
inline Element as_scale(Element element) { return {element.address, DType::kFloat32}; }

// Along the last axis. A tensor that was left out has empty rows.
Row read_row(const Tensor& tensor, const Index& index = {});
void expect_row(const Tensor& tensor, const Index& index, std::span<const Real> row);

}  // namespace attnkit::fuzz
