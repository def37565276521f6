// Whole models in llama.cpp, with and without the plug-in.
#include <filesystem>

#include "../bench/random_models.h"
#include "llama-cpp.h"
#include "trial.h"

namespace attnkit::plugin {
namespace {

constexpr int kSequences = 3;

// Prompts of unequal lengths, steps of all sequences together, a sequence that gives way to a copy, and drafts.
std::vector<float> converse(llama_context* context, bool edits) {
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  std::array<llama_pos, kSequences> positions{};
  std::minstd_rand random;
  std::vector<float> logits;
  const auto step = [&](std::array<int, kSequences> counts) {
    llama_batch_ext_clear(batch.get());
    std::vector<int> outputs;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      for (int left = counts[sequence]; left > 0; --left, ++positions[sequence]) {
        const int index = llama_batch_ext_add_token(batch.get(), sequence, static_cast<int>(random() % kVocabulary));
        llama_batch_ext_set_pos(batch.get(), index, &positions[sequence]);
        llama_batch_ext_set_output_logits(batch.get(), index, left <= 4);
        if (left <= 4) outputs.push_back(index);
      }
    }
    ASSERT_EQ(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()), 0);
    for (const int index : outputs) {
      const float* row = llama_get_logits_ith(context, index);
      logits.insert(logits.end(), row, row + kVocabulary);
    }
  };
  step({290, 140, 9});
  for (int i = 0; i < 5; ++i) step({1, 1, 1});
  if (edits) {
    llama_memory_seq_rm(llama_get_memory(context), 1, -1, -1);
    llama_memory_seq_cp(llama_get_memory(context), 0, 1, -1, -1);
    positions[1] = positions[0];
  }
  step({4, 4, 30});
  step({1, 0, 0});
  return logits;
}

struct Setting {
  const char* name;
  ModelShape shape;
  std::vector<std::string> notes;
  ggml_type cache = GGML_TYPE_F16;
  bool unified = false;
};

const ModelShape kLlama{"llama", 2, 256, 4, 64, 2, 0, 0, 0, {}, GGML_TYPE_F32};
const ModelShape kV2{"deepseek2", 2, 64, 4, 64, 1, 0, 0, 0, {}, GGML_TYPE_F32};
// Only the first layer selects. In a later one, rounding in those before it would tip some choices.
const ModelShape kV32{"deepseek32", 1, 64, 4, 64, 1, 64, 32, 100, {}, GGML_TYPE_F32};
const ModelShape kV4{"deepseek4", 3, 64, 8, 64, 1, 64, 32, 24, {4, 128, 0}, GGML_TYPE_F32};

const Setting kSettings[] = {
    {"llama", kLlama, {"with a plan"}},
    {"llama_unified", kLlama, {"with a plan"}, GGML_TYPE_F16, true},
    {"llama_q8_0", kLlama, {"q8_0/q8_0): in place"}, GGML_TYPE_Q8_0},
    {"llama_fp8", kLlama, {"f8_e4m3/f8_e4m3): in place"}, GGML_TYPE_F8_E4M3},
    {"v2", kV2, {"576/512, f16/f16): in place"}, GGML_TYPE_F16, true},
    {"v32", kV32, {"fused with its top-k", "in place"}},
    {"v32_unified", kV32, {"fused with its top-k", "in place"}, GGML_TYPE_F16, true},
    {"v4", kV4, {"fused with its top-k", "without joining"}},
};

std::string llama_log;

class Models : public testing::TestWithParam<Setting> {
 protected:
  // Before the plug-in is loaded.
  static void SetUpTestSuite() {
    ASSERT_EQ(ggml_backend_reg_by_name("attnkit"), nullptr);
    llama_log_set([](ggml_log_level, const char* text, void*) { llama_log += text; }, nullptr);
    for (const Setting& setting : kSettings) {
      const std::string path = testing::TempDir() + "attnkit-" + std::to_string(getpid()) + setting.name + ".gguf";
      write_model(setting.shape, path);
      auto& [model, context] = stock[setting.name];
      model.reset(llama_model_load_from_file(path.c_str(), llama_model_default_params()));
      std::filesystem::remove(path);
      ASSERT_TRUE(model) << llama_log;
      context = new_context(*model, setting);
    }
  }

  static void TearDownTestSuite() { stock.clear(); }

  static llama_context_ptr new_context(llama_model& model, const Setting& setting) {
    llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = kSequences * 512;
    parameters.n_ubatch = 128;
    parameters.n_seq_max = kSequences;
    parameters.n_threads = parameters.n_threads_batch = 2;
    parameters.type_k = parameters.type_v = setting.cache;
    parameters.kv_unified = setting.unified;
    return llama_context_ptr(llama_init_from_model(&model, parameters));
  }

  static inline std::map<std::string, std::pair<llama_model_ptr, llama_context_ptr>> stock;
};

TEST_P(Models, GiveStocksLogits) {
  const Setting& setting = GetParam();
  const auto& [model, stock_context] = stock.at(setting.name);
  const bool edits = setting.shape.ratios.empty();
  const std::vector<float> expected = converse(stock_context.get(), edits);

  load_plugin();
  llama_log.clear();
  testing::internal::CaptureStderr();
  const std::vector<float> actual = converse(new_context(*model, setting).get(), edits);
  const std::string log = testing::internal::GetCapturedStderr();
  for (const std::string& note : setting.notes) EXPECT_THAT(log, HasSubstr(note));
  EXPECT_THAT(llama_log, HasSubstr("splits = 1,"));
  EXPECT_THAT(llama_log, Not(HasSubstr("disabled")));

  // The logits have a variance of 1. Stock rounds queries to the keys' type, and both round the next layer's keys.
  const float tolerance = ggml_is_quantized(setting.cache) ? 3e-2F : 1e-3F;
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_NEAR(actual[i], expected[i], tolerance) << "token " << i / kVocabulary;
  }
}

INSTANTIATE_TEST_SUITE_P(, Models, testing::ValuesIn(kSettings), [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace attnkit::plugin
