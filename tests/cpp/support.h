// Arrays against guard pages, a plain softmax, and a fixture for each CPU kernel set.
#pragma once

#include <attnkit/context.h>
#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace attnkit::test {

// Contiguous memory that ends at a page which may not be touched. Every bit starts set: NaN, or -1.
class Array : public Tensor {
 public:
  Array(DType type, Extents extents);
  // Values between -2 and 2 that every float type holds exactly, or int8 codes.
  static Array random(DType type, Extents extents);
  static Array ints(const std::vector<int>& values, Extents extents);
  static Array ints(const std::vector<int>& values) { return ints(values, {std::ssize(values)}); }

  // Elements by their flat index.
  double get(int64_t index) const;
  std::vector<double> row(int64_t index) const;
  std::string bytes() const;

 private:
  std::shared_ptr<void> mapping_;
};

// One head's attention, in double precision, over the rows that it is given.
class Softmax {
 public:
  Softmax(std::vector<double> query, double scale) : query_(std::move(query)), scale_(scale) {}
  void add(const std::vector<double>& key, std::vector<double> value);
  void add_sink(double logit) { terms_.push_back({logit, {}}); }
  // Compares row `row` of `out`, and element `row` of `lse`.
  void expect(const Array& out, const Array& lse, int64_t row) const;

 private:
  struct Term {
    double score;
    std::vector<double> value;
  };
  std::vector<double> query_;
  double scale_;
  std::vector<Term> terms_;
};

// The calls of operator new so far, in any of its forms.
int allocations();
// While this is set, operator new throws.
void refuse_allocations(bool refuse);

// Starts a thread for each task. ThreadSanitizer understands these, as it does not OpenMP's.
struct ThreadedExecutor : Executor {
  int threads() const override { return 4; }
  void run(int workers, const std::function<void(int)>& task) override;
};

class OnKernelSet : public testing::TestWithParam<std::string> {
 protected:
  static Context context(Stage stage = Stage::kRun) { return {.stage = stage, .threads = 3, .kernel_set = GetParam()}; }
};

#define ATTNKIT_ON_EVERY_KERNEL_SET(Suite)                                            \
  using Suite = OnKernelSet; /* NOLINT(bugprone-macro-parentheses) */                 \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(devices().front().kernel_sets), \
                           [](const auto& set) { return set.param; })

}  // namespace attnkit::test
