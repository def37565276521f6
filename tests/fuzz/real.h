// Double-precision numbers that carry how far a float32 kernel may be from them. References compute with these, so a
// tolerance follows from the formula and its inputs.
#pragma once

#include <cmath>
#include <span>
#include <vector>

namespace attnkit::fuzz {

// Two float32 roundings, which leaves room for a reciprocal in place of a division.
constexpr double kStep = 0x1p-23;
// Kernels may flush anything this small to zero.
constexpr double kTiny = 0x1p-120;

struct Real {
  double value = 0;
  double error = 0;

  Real(double exact = 0, double bound = 0) : value(exact), error(bound) {}  // NOLINT(google-explicit-constructor)
  double size() const { return std::abs(value); }
};

using Row = std::vector<Real>;

inline Real operator-(Real a) { return {-a.value, a.error}; }
inline Real operator+(Real a, Real b) { return {a.value + b.value, a.error + b.error + kStep * (a.size() + b.size())}; }
inline Real operator-(Real a, Real b) { return a + -b; }

inline Real operator*(Real a, Real b) {
  const double product = a.value * b.value;
  return {product, a.size() * b.error + (b.size() + b.error) * a.error + kStep * std::abs(product) + kTiny};
}

inline Real operator/(Real a, Real b) {
  const double quotient = a.value / b.value;
  if (!(b.size() > b.error)) return {quotient, INFINITY};
  return {quotient, (a.error + std::abs(quotient) * b.error) / (b.size() - b.error) + kStep * std::abs(quotient)};
}

// f(x), for a function that never falls.
template <class Function>
Real through(Real x, const Function& f) {
  const double low = f(x.value - x.error), high = f(x.value + x.error);
  return low == high ? Real(low) : Real((low + high) / 2, (high - low) / 2);
}

inline Real exp(Real x) {
  if (x.value == -INFINITY) return 0;
  const double power = std::exp(x.value);
  return {power, std::exp(x.value + x.error + 4 * kStep * (1 + x.size())) - power + kTiny};
}

inline Real log(Real x) {
  const Real result = through(x, [](double y) { return std::log(y); });
  return {result.value, result.error + 4 * kStep * (1 + result.size())};
}

inline Real tanh(Real x) { return {std::tanh(x.value), x.error + 4 * kStep}; }
inline Real sqrt(Real x) {
  return through(x, [](double y) { return std::sqrt(std::max(y, 0.)); }) * 1;
}
inline Real abs(Real x) { return {x.size(), x.error}; }

inline Real max(Real a, Real b) {
  if (std::isnan(a.value + b.value)) return NAN;
  return {std::max(a.value, b.value), std::max(a.error, b.error)};
}

// A float32 sum, in any order. Unrelated roundings partly cancel, and grow as the root of their number. Those of a term
// that repeats, as with broadcast inputs, all fall the same way, and each counts in full.
class Sum {
 public:
  void add(Real term) {
    total_.value += term.value;
    total_.error += term.error;
    magnitude_ += term.size();
    ++terms_;
    repeats_ += term.value != 0 && term.value == last_;
    last_ = term.value;
  }
  Real total() const {
    return {total_.value, total_.error + kStep * (2 + std::sqrt(terms_) + repeats_ / 2.) * magnitude_};
  }

 private:
  Real total_;
  double magnitude_ = 0;
  double last_ = 0;
  int terms_ = 0;
  int repeats_ = 0;
};

inline Real dot(std::span<const Real> a, std::span<const Real> b) {
  Sum sum;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) sum.add(a[i] * b[i]);
  return sum.total();
}

inline Real largest_magnitude(std::span<const Real> row) {
  Real largest;
  for (const Real x : row) largest = max(largest, abs(x));
  return largest;
}

inline Row joined(Row first, const Row& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace attnkit::fuzz
