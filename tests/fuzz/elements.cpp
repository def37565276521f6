#include "elements.h"

#include <bit>
#include <cstring>
#include <sstream>

namespace attnkit::fuzz {
namespace {

struct FloatFormat {
  int fraction_bits;
  int least_exponent;
  double largest;
};

FloatFormat format_of(DType type) {
  if (type == DType::kFloat8E4M3) return {3, -6, 448};
  if (type == DType::kFloat16) return {10, -14, 65504};
  if (type == DType::kBFloat16) return {7, -126, 0x1.FEp127};
  require(type == DType::kFloat32, "accepted a type that is no supported float");
  return {23, -126, 0x1.FFFFFEp127};
}

double two_to(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

// The distance between neighbouring numbers of x's size.
double spacing(double x, DType type) {
  const FloatFormat format = format_of(type);
  const int exponent = static_cast<int>(std::bit_cast<uint64_t>(x) >> 52 & 0x7FF) - 1023;
  return two_to(std::max(exponent, format.least_exponent) - format.fraction_bits);
}

int64_t load_integer(const char* bytes, DType type) {
  const int unused_bits = 64 - 8 * size_of(type);
  int64_t word = 0;
  std::memcpy(&word, bytes, size_of(type));
  return word << unused_bits >> unused_bits;
}

double load(const char* bytes, DType type) {
  const int64_t word = load_integer(bytes, type);
  if (type == DType::kBool || type == DType::kInt8 || type == DType::kInt32) return static_cast<double>(word);
  if (type == DType::kFloat32) return std::bit_cast<float>(static_cast<uint32_t>(word));
  if (type == DType::kBFloat16) return std::bit_cast<float>(static_cast<uint32_t>(word << 16));
  const FloatFormat format = format_of(type);
  const int64_t bits = word & (type == DType::kFloat16 ? 0x7FFF : 0x7F), unit = int64_t{1} << format.fraction_bits;
  const int field = std::max(static_cast<int>(bits >> format.fraction_bits), 1);
  double size =
      static_cast<double>(bits - (field - 1) * unit) * two_to(field - 1 + format.least_exponent - format.fraction_bits);
  if (size > format.largest) size = type == DType::kFloat16 && size == 0x1p16 ? INFINITY : NAN;
  return word < 0 ? -size : size;
}

[[noreturn]] void mismatch(Element element, double actual, Real expected) {
  std::ostringstream text;
  text.precision(9);
  text << "stored the " << name_of(element.type) << " " << actual << ", expected " << expected.value << " +- "
       << expected.error;
  throw Fault(text.str());
}

}  // namespace

Index shape_of(const Tensor& tensor) {
  Index shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape = shape + tensor.shape.at(axis);
  return shape;
}

double nearest(double x, DType type) {
  return std::isfinite(x) ? std::nearbyint(x / spacing(x, type)) * spacing(x, type) : x;
}

Real rounded(Real x, DType type) {
  if (!(x.size() + x.error <= format_of(type).largest)) return NAN;
  return through(x, [&](double y) { return nearest(y, type); });
}

Real perhaps_rounded(Real x, DType type) {
  if (!(x.size() + x.error <= format_of(type).largest)) return NAN;
  return {x.value, x.error + spacing(x.size() + x.error, type) / 2};
}

double Element::real() const { return load(Memory::get().read(address, size_of(type)), type); }
int64_t Element::integer() const { return load_integer(Memory::get().read(address, size_of(type)), type); }
double Element::result() const { return load(address, type); }

void Element::set_integer(int64_t x) const { std::memcpy(address, &x, size_of(type)); }

void Element::set(double x) const {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(x));
  if (type == DType::kFloat32 || type == DType::kInt64) return set_integer(bits);
  if (type == DType::kBFloat16) return set_integer(bits >> 16);
  if (type != DType::kFloat16) return set_integer(std::isfinite(x) ? std::llround(x) : 0);
  const int64_t size = std::clamp<int64_t>(int64_t{bits >> 13 & 0x3FFFF} - (112 << 10), 0, 0x7C00);
  set_integer((bits >> 16 & 0x8000) | size);
}

void Element::expect(Real x) const {
  const double actual = result();
  if (x.value == -INFINITY && x.error == 0) {
    if (actual != x.value) mismatch(*this, actual, x);
    return Memory::get().account_for(address, size_of(type));
  }
  if (type == DType::kInt8) {
    x = through(x, [](double y) { return std::nearbyint(std::clamp(y, -128., 127.)); });
  } else {
    if (type == DType::kFloat8E4M3) x = through(x, [](double y) { return std::clamp(y, -448., 448.); });
    x = rounded(x, type);
  }
  // Only a spoilt call holds NaN or overflows, and then any result will do.
  const bool known = std::isfinite(x.value) && std::isfinite(x.error);
  if (known && !(std::abs(actual - x.value) <= x.error * (1 + 1e-6))) mismatch(*this, actual, x);
  Memory::get().account_for(address, size_of(type), known);
}

void Element::expect_integer(int64_t x) const {
  const int64_t actual = load_integer(address, type);
  if (actual != x) mismatch(*this, static_cast<double>(actual), static_cast<double>(x));
  Memory::get().account_for(address, size_of(type));
}

void Element::expect_copy_of(Element source) const {
  require(source.type == type, "accepted a copy between two types");
  expect_integer(source.integer());
}

void Element::expect_anything() const { Memory::get().account_for(address, size_of(type), false); }

Element at(const Tensor& tensor, const Index& index) {
  require(tensor && tensor.data, "accepted a call that lacks a tensor");
  require(index.rank() == tensor.rank, "accepted a tensor of the wrong rank");
  int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(index[axis] >= 0 && index[axis] < tensor.shape[axis], "accepted a call that reaches outside a tensor");
    offset += index[axis] * tensor.strides[axis];
  }
  return {static_cast<char*>(tensor.data) + offset * size_of(tensor.dtype), tensor.dtype};
}

Element broadcast_at(const Tensor& tensor, Index index) {
  for (int axis = 0; axis < std::min(index.rank(), tensor.rank); ++axis) {
    if (tensor.shape[axis] == 1) index[axis] = 0;
  }
  return at(tensor, index);
}

Row read_row(const Tensor& tensor, const Index& index) {
  Row row(tensor ? tensor.size(-1) : 0);
  Index place = index + 0;
  for (int64_t& c = place[index.rank()]; c < std::ssize(row); ++c) row[c] = at(tensor, place).real();
  return row;
}

void expect_row(const Tensor& tensor, const Index& index, std::span<const Real> row) {
  require(tensor.rank > 0 && tensor.size(-1) == std::ssize(row), "accepted an output of the wrong width");
  Index place = index + 0;
  for (int64_t& c = place[index.rank()]; c < std::ssize(row); ++c) at(tensor, place).expect(row[c]);
}

}  // namespace attnkit::fuzz
