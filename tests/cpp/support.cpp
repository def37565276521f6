#include "support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

namespace attnkit::test {
namespace {

template <class T>
T& element(const Tensor& tensor, int64_t index) {
  return static_cast<T*>(tensor.data)[index];
}

double from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? NAN : exponent ? std::ldexp(1024 + fraction, exponent - 25) : fraction * 0x1p-24;
  return bits >> 15 ? -size : size;
}

}  // namespace

Array::Array(DType type, Extents extents) : Tensor(static_cast<void*>(this), type, extents) {
  const size_t page = sysconf(_SC_PAGESIZE), size = elements() * size_of(type);
  const size_t usable = (size + page - 1) / page * page, mapped = usable + 2 * page;
  auto* memory = static_cast<char*>(mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED || mprotect(memory + page, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  mapping_.reset(memory, [mapped](void* start) { munmap(start, mapped); });
  data = std::memset(memory + page + usable - size, 0xFF, size);
}

Array Array::random(DType type, Extents extents) {
  Array array(type, extents);
  static std::mt19937 generator;
  for (int64_t i = 0; i < array.elements(); ++i) {
    const int code = static_cast<int>(generator() % 255) - 127;
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(code) / 64);
    if (type == DType::kInt8) element<int8_t>(array, i) = static_cast<int8_t>(code);
    if (type == DType::kFloat32) element<uint32_t>(array, i) = bits;
    if (type == DType::kBFloat16) element<uint16_t>(array, i) = bits >> 16;
    if (type == DType::kFloat16)
      element<uint16_t>(array, i) = code ? (bits >> 16 & 0x8000) | ((bits >> 13 & 0x3FFFF) - (112 << 10)) : 0;
  }
  return array;
}

Array Array::ints(const std::vector<int>& values, Extents extents) {
  Array array(DType::kInt32, extents);
  for (int64_t i = 0; i < array.elements(); ++i) element<int32_t>(array, i) = values.at(i);
  return array;
}

double Array::get(int64_t index) const {
  switch (dtype) {
    case DType::kInt8:
      return element<int8_t>(*this, index);
    case DType::kInt32:
      return element<int32_t>(*this, index);
    case DType::kFloat16:
      return from_float16(element<uint16_t>(*this, index));
    case DType::kBFloat16:
      return std::bit_cast<float>(uint32_t{element<uint16_t>(*this, index)} << 16);
    case DType::kFloat32:
      return element<float>(*this, index);
    default:
      throw std::invalid_argument(name_of(dtype));
  }
}

std::vector<double> Array::row(int64_t index) const {
  std::vector<double> values(size(-1));
  for (int64_t c = 0; c < size(-1); ++c) values[c] = get(index * size(-1) + c);
  return values;
}

std::string Array::bytes() const {
  return {static_cast<char*>(data), static_cast<size_t>(elements() * size_of(dtype))};
}

void ThreadedExecutor::run(int workers, const std::function<void(int)>& task) {
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) threads.emplace_back(task, worker);
}

void Softmax::add(const std::vector<double>& key, std::vector<double> value) {
  terms_.push_back({scale_ * std::inner_product(query_.begin(), query_.end(), key.begin(), 0.), std::move(value)});
}

void Softmax::expect(const Array& out, const Array& lse, int64_t row) const {
  // The weights and the output may each be rounded once to the output's type.
  const double roundoff = out.dtype == DType::kBFloat16 ? 0x1p-8 : out.dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-17;
  const std::vector<double> actual = out.row(row);
  std::vector<double> sums(actual.size()), magnitudes(actual.size());
  double total = 0;
  for (const Term& term : terms_) {
    const double weight = std::exp(term.score);
    total += weight;
    for (size_t c = 0; c < std::min(sums.size(), term.value.size()); ++c) {
      sums[c] += weight * term.value[c];
      magnitudes[c] += weight * std::abs(term.value[c]);
    }
  }
  if (total == 0) {
    ASSERT_EQ(lse.get(row), -INFINITY) << "row " << row;
    total = 1;
  } else {
    ASSERT_NEAR(lse.get(row), std::log(total), roundoff) << "row " << row;
  }
  for (size_t c = 0; c < sums.size(); ++c) {
    ASSERT_NEAR(actual[c], sums[c] / total, roundoff * (std::abs(sums[c]) + magnitudes[c]) / total)
        << "row " << row << ", channel " << c;
  }
}

}  // namespace attnkit::test
