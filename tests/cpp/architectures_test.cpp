#include "cuda/runtime/architectures.h"

#include <gtest/gtest.h>

namespace attnkit::cuda {
namespace {

std::vector<int> served_by(std::string_view architectures) {
  std::vector<int> served;
  for (const int capability : {75, 80, 86, 89, 90, 100, 103, 120}) {
    if (has_code_for(architectures, capability)) served.push_back(capability);
  }
  return served;
}

TEST(Architectures, ServeOnlyTheCardsThatCanLoadThem) {
  EXPECT_EQ(served_by("80"), (std::vector{80, 86, 89, 90, 100, 103, 120}));
  EXPECT_EQ(served_by("86-real"), (std::vector{86, 89}));
  EXPECT_EQ(served_by("90a-real"), (std::vector{90}));
  EXPECT_EQ(served_by("100f"), (std::vector{100, 103}));
  EXPECT_EQ(served_by("89-real,100a,120-virtual"), (std::vector{89, 100, 120}));
}

}  // namespace
}  // namespace attnkit::cuda
