// Turns a fuzzer's bytes into arguments. A caller asks for valid ones, and the first bytes name a few of them to spoil,
// so that every check is reached by a call that passes all the others. Zeros choose the plainest of everything.
#pragma once

#include <functional>
#include <optional>

#include "elements.h"

namespace attnkit::fuzz {

// Which strides a valid tensor may have.
enum class Strides : uint8_t { kAny, kAdjacentChannels, kContiguous };

enum class Mistakes : uint8_t { kSome, kNone };

class Draw {
 public:
  Draw(std::span<const uint8_t> bytes, Mistakes mistakes);

  // If not, the call must be accepted.
  bool spoilt() const { return spoilt_; }
  // For a mistake that the caller makes itself. Never true unless the first bytes asked for mistakes.
  bool spoils();

  int below(int count);
  bool one_in(int count) { return below(count) == count - 1; }
  bool flag() { return one_in(2); }
  // Favours small sizes, and those around the multiples of vectors and tiles.
  int size(int least, int most);
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }
  DType float_type() { return pick({DType::kBFloat16, DType::kFloat32, DType::kFloat16}); }

  // A valid option, unless it is spoilt.
  int64_t number(int64_t valid) { return spoils() ? hostile_integer(valid) : valid; }
  float real(float valid) { return spoils() ? pick({0.F, -valid, INFINITY, -INFINITY, NAN}) : valid; }

  // Bulk data comes from a generator that the bytes seed.
  uint64_t noise();
  int noise(int least, int most) { return least + static_cast<int>(noise() % (most - least + 1)); }
  std::vector<int64_t> shuffled(int64_t count);

  // Filled with noise: floats from 1/16 to 2 of either sign, any int8, or small integers.
  Tensor input(DType type, const Index& shape, Strides strides = Strides::kAny);
  Tensor output(DType type, const Index& shape, Strides strides = Strides::kAny);
  Tensor floats(const Index& shape) { return input(float_type(), shape); }
  Tensor filled(DType type, const Index& shape, const std::function<double()>& next, bool written = false);
  // Between `typical` and twice that.
  Tensor scales(DType type, const Index& shape, double typical, bool written = false);
  Tensor integers(const Index& shape, const std::function<int64_t()>& next);
  Tensor integers(const Index& shape, const std::vector<int64_t>& values);
  Tensor integers(const std::vector<int64_t>& values) { return integers({std::ssize(values)}, values); }

  // Changes one element of some length, table or list.
  void spoil_an_integer();

 private:
  enum class Mistake : uint8_t {
    kValue,
    kExtent,
    kRank,
    kType,
    kLeftOut,
    kStrides,
    kOverlap,
    kVastExtent,
    kVastStride,
    kPointer,
    kReadOnly,
    kNone
  };
  struct Made {
    Tensor tensor;
    bool written;
  };
  using Fill = std::function<void(Element)>;

  int byte();
  int64_t hostile_integer(int64_t valid);
  void spoil_element(const Tensor& tensor);
  Element some_element(const Tensor& tensor);
  Tensor make(DType type, Index shape, Strides strides, bool written, const Fill& fill = {});
  Tensor lay_out(DType type, const Index& shape, Strides strides, bool may_broadcast);
  void fill_with_noise(char* data, int64_t count, DType type);
  void overlap_another(Tensor& tensor, bool written);
  void spoil_view(Tensor& tensor, Mistake mistake);

  std::span<const uint8_t> bytes_;
  uint64_t state_ = 0;
  std::vector<int> spoilt_turns_;
  int turn_ = 0;
  bool spoilt_ = false;
  std::vector<Made> made_;
};

}  // namespace attnkit::fuzz
