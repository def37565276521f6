// The fuzzer's trials on seeded bytes, so that every build and processor runs some.
#include <random>
#include <thread>

#include "fuzz/trial.h"
#include "support.h"

namespace attnkit::fuzz {
namespace {

std::vector<uint8_t> seeded_bytes(int seed) {
  std::mt19937 generator(seed);
  std::vector<uint8_t> bytes(300);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
  return bytes;
}

// Returns whether the call was accepted.
bool try_seed(const Operator& op, int seed, Executor& executor, Mistakes mistakes) {
  const std::vector<uint8_t> bytes = seeded_bytes(seed);
  Trial trial(bytes, executor, mistakes);
  try {
    op.fuzz(trial);
  } catch (const TooLarge&) {
    return false;
  } catch (const Fault& fault) {
    ADD_FAILURE() << "seed " << seed << " on " << trial.context().kernel_set << ": " << op.name << " " << fault.what();
  }
  return trial.accepted();
}

class Trials : public testing::TestWithParam<Operator> {};
INSTANTIATE_TEST_SUITE_P(, Trials, testing::ValuesIn(operators()), [](const auto& op) { return op.param.name; });

TEST_P(Trials, AreRefusedCleanlyOrMatchTheReference) {
  constexpr int kTrials = 150;
  SerialExecutor executor;
  int accepted = 0;
  for (int seed = 0; seed < kTrials; ++seed) accepted += try_seed(GetParam(), seed, executor, Mistakes::kSome);
  EXPECT_GT(accepted, kTrials / 4);
  EXPECT_LT(accepted, kTrials);
}

TEST_P(Trials, RunConcurrentlyOnOneExecutor) {
  constexpr int kCallers = 3, kTrials = 12;
  test::ThreadedExecutor executor;
  std::vector<std::jthread> callers;
  callers.reserve(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    callers.emplace_back([&, caller] {
      for (int i = 0; i < kTrials; ++i)
        EXPECT_TRUE(try_seed(GetParam(), caller * kTrials + i, executor, Mistakes::kNone));
    });
  }
}

// Broadcast inputs make 52 products in runs of 16 equal ones, whose roundings do not cancel.
TEST(FoundByFuzzing, ASumOfRepeatedTerms) {
  const std::vector<uint8_t> bytes = {28,  130, 47,  175, 190, 233, 67,  133, 191, 61, 249, 62, 86,  63,  191,
                                      61,  121, 63,  176, 63,  35,  190, 252, 62,  71, 190, 1,  190, 217, 61,
                                      255, 189, 224, 61,  122, 63,  189, 62,  192, 98, 63,  63, 31};
  SerialExecutor executor;
  Trial trial(bytes, executor);
  EXPECT_NO_THROW(fuzz_mla_project_values(trial));
  EXPECT_TRUE(trial.accepted());
}

// A spoilt call reads a Q4_0 block whose scale is NaN, and only some of the request's queries see it.
TEST(FoundByFuzzing, ANaNThatAnotherQuerySees) {
  SerialExecutor executor;
  EXPECT_TRUE(try_seed({"paged_attention", fuzz_paged_attention}, 2661, executor, Mistakes::kSome));
}

}  // namespace
}  // namespace attnkit::fuzz
