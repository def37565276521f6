// The plug-in stays out of ggml's way.
#include <malloc.h>

#include <cstring>
#include <thread>

#include "ggml-cpu.h"
#include "trial.h"

namespace attnkit::plugin {
namespace {

constexpr AttentionShape kShape{.tokens = 9, .keys = 2048, .value_type = GGML_TYPE_F32};

ggml_tensor* layer(Trial& trial, const AttentionShape& shape = kShape) {
  return trial.check(attention(trial, shape, trial.mask(shape.keys, shape.tokens, 1, causal(shape.tokens, 2000))));
}

std::string bytes(const ggml_tensor* node) { return {static_cast<const char*>(node->data), ggml_nbytes(node)}; }

TEST(Declines, AnUnknownParameter) {
  Trial trial;
  layer(trial)->op_params[7] = 1;
  EXPECT_THAT(trial.compare(),
              HasSubstr("declined FLASH_ATTN_EXT (6/2 heads of 64/64, f16/f32): it has an unknown op"));
}

TEST(Declines, AnUnknownOperand) {
  Trial trial;
  layer(trial)->src[6] = trial.exact({1, 1, 1, 1});
  EXPECT_THAT(trial.compare(), HasSubstr("it has an unknown operand"));
}

TEST(Declines, AnUnknownType) {
  Trial trial;
  layer(trial, {.keys = 2048, .value_width = 256, .value_type = GGML_TYPE_Q6_K});
  EXPECT_THAT(trial.compare(), HasSubstr("its cache has an unknown type"));
}

TEST(Declines, WideningForOneQuery) {
  Trial trial;
  layer(trial, {.tokens = 1, .keys = 2048, .heads = 2, .key_type = GGML_TYPE_Q5_0});
  EXPECT_THAT(trial.compare(), HasSubstr("ggml is faster"));
}

TEST(Declines, WhatAttnkitRefuses) {
  Trial trial;
  layer(trial, {.keys = 2048, .key_width = 640, .value_type = GGML_TYPE_F32});
  EXPECT_THAT(trial.compare(), AllOf(HasSubstr("declined"), HasSubstr("576")));
}

TEST(Declines, NodesThatGgmlLeavesOut) {
  Trial trial;
  layer(trial);
  ggml_tensor* unused = trial.append(attention(trial, {}, nullptr));
  unused->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
  EXPECT_THAT(trial.compare(), Not(HasSubstr("f16/f16")));
  EXPECT_EQ(bytes(unused), std::string(ggml_nbytes(unused), '\xff'));
}

TEST(Declines, AllWhenAskedForTheReference) {
  Trial trial;
  layer(trial);
  const ggml_backend_ptr backend = new_backend(1);
  ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend.get()));
  void* use_reference = ggml_backend_reg_get_proc_address(cpu, "ggml_backend_cpu_set_use_ref");
  reinterpret_cast<decltype(&ggml_backend_cpu_set_use_ref)>(use_reference)(backend.get(), true);
  trial.compare_on(backend.get(), 0);
}

TEST(Session, LeavesTheGraphAsItWas) {
  Trial trial;
  ggml_tensor* node = layer(trial);
  const std::string before(reinterpret_cast<const char*>(node), sizeof *node);
  EXPECT_THAT(trial.compare(), HasSubstr("took"));
  EXPECT_EQ(ggml_graph_node(trial.graph(), -1), node);
  EXPECT_EQ(before, std::string(reinterpret_cast<const char*>(node), sizeof *node));
}

TEST(Session, GivesTheSameBitsOnAnyNumberOfThreads) {
  Trial trial;
  const ggml_tensor* node = layer(trial);
  trial.compare_on(new_backend(1).get());
  const std::string alone = bytes(node);
  for (const int threads : {2, 3, 16}) {
    trial.compare_on(new_backend(threads).get());
    EXPECT_EQ(bytes(node), alone) << threads;
  }
}

TEST(Session, ComputesBesideOthers) {
  std::vector<Trial> trials(3);
  std::vector<std::jthread> threads;
  threads.reserve(trials.size());
  for (int i = 0; i < 3; ++i) {
    layer(trials[i], {.tokens = 2 + i, .keys = 2048, .key_type = i == 0 ? GGML_TYPE_Q5_0 : GGML_TYPE_F16});
    trials[i].compare();
  }
  for (Trial& trial : trials) {
    threads.emplace_back([&] {
      const ggml_tensor* node = ggml_graph_node(trial.graph(), -1);
      const std::string expected = bytes(node);
      for (int round = 0; round < 4; ++round) {
        const ggml_backend_ptr backend = new_backend(2);
        for (int repeat = 0; repeat < 5; ++repeat) {
          memset(node->data, 0, ggml_nbytes(node));
          EXPECT_EQ(ggml_backend_graph_compute(backend.get(), trial.graph()), GGML_STATUS_SUCCESS);
          EXPECT_EQ(bytes(node), expected);
        }
      }
    });
  }
}

TEST(Session, StopsWhenTheAbortCallbackSaysSo) {
  Trial trial;
  const ggml_tensor *first = layer(trial), *second = layer(trial);
  memset(second->data, 0, ggml_nbytes(second));
  const ggml_backend_ptr backend = new_backend(2);
  ggml_backend_cpu_set_abort_callback(
      backend.get(), [](void*) { return true; }, nullptr);
  EXPECT_EQ(ggml_backend_graph_compute(backend.get(), trial.graph()), GGML_STATUS_ABORTED);
  EXPECT_NE(bytes(first), bytes(second));
  EXPECT_EQ(bytes(second), std::string(ggml_nbytes(second), 0));
  ggml_backend_cpu_set_abort_callback(backend.get(), nullptr, nullptr);
  trial.compare_on(backend.get());
}

TEST(Session, KeepsItsMemoryFromTokenToTokenAndReturnsIt) {
  const auto allocated = [] { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  constexpr int64_t kSlack = 1 << 16;  // for the allocator's own caches
  Trial trial;
  ggml_tensor* mask = trial.mask(512, 5, 1, causal(5, 400));
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_F16, GGML_TYPE_Q5_0}) {
    trial.check(attention(trial, {.key_type = type}, mask));
  }
  trial.compare();
  const int64_t before = allocated();
  ggml_backend_ptr backend = new_backend(1);
  ggml_backend_graph_compute(backend.get(), trial.graph());
  const int64_t working = allocated();
  EXPECT_GT(working, before + kSlack);
  for (int token = 0; token < 300; ++token) ggml_backend_graph_compute(backend.get(), trial.graph());
  EXPECT_LT(allocated(), working + kSlack);
  backend.reset();
  EXPECT_LT(allocated(), before + kSlack);
}

TEST(Loading, CanBeRepeatedAndUndone) {
  load_plugin();
  ggml_backend_reg_t registry = ggml_backend_load(ATTNKIT_PLUGIN);
  ASSERT_EQ(registry, ggml_backend_reg_by_name("attnkit"));
  EXPECT_EQ(ggml_backend_reg_dev_count(registry), 0);
  ggml_backend_unload(registry);
  Trial trial;
  layer(trial);
  EXPECT_THAT(trial.compare(), HasSubstr("1 times took"));
}

}  // namespace
}  // namespace attnkit::plugin
