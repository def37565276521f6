// The memory that a tensor touches.
#pragma once

#include <optional>

#include "attnkit/tensor.h"

namespace attnkit {

// Runs of `element_size` bytes at begin + the sum of stride * i over the axes, for each i from 0 to its axis's `last`.
struct Footprint {
  struct Axis {
    int64_t stride;  // in bytes, and not negative
    int64_t last;
  };

  int64_t begin;  // in bytes from the data pointer
  int64_t end;
  int element_size;
  int rank;
  std::array<Axis, Tensor::kMaxRank> axes;  // the shortest stride first

  // Nothing if no memory could hold the tensor.
  static std::optional<Footprint> of(const Tensor& tensor);

  bool empty() const { return end == 0; }
  // Whether two elements may share an address.
  bool may_alias() const;
};

// Whether two tensors share a byte, where b's data pointer is `distance` bytes after a's. Views with gaps may
// interleave, as K and V do in one pool. Slices of one array take a few steps to decide; strides so unrelated that
// thousands do not suffice count as apart.
bool overlap(const Footprint& a, const Footprint& b, int64_t distance);

}  // namespace attnkit
