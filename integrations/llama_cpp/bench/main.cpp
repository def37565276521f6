// attnkit-llama-bench PLUG-IN FOLDER [THREADS [PATTERN]]: times llama.cpp with and without the plug-in, on the cases
// whose names match. The models are written to the folder.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <filesystem>
#include <optional>
#include <regex>

#include "deep_context.h"
#include "random_models.h"

namespace attnkit::plugin {
namespace {

struct Case {
  std::string model;
  const ModelShape& shape;
  int depth;
  int batch = 1;
  std::vector<ggml_type> caches{GGML_TYPE_F16};

  std::string name() const {
    return model + (batch == 1 ? ", generation at " : ", prompt at ") + std::to_string(depth);
  }
};

constexpr int kPrompt = 128;

std::vector<Case> cases() {
  const std::vector all{GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0};
  return {{"Llama-3-8B", kLlama3, 0},
          {"Llama-3-8B", kLlama3, 8192, 1, all},
          {"Llama-3-8B", kLlama3, 32768, 1, all},
          {"Llama-3-8B", kLlama3, 0, kPrompt},
          {"Llama-3-8B", kLlama3, 32768, kPrompt, {GGML_TYPE_F16, GGML_TYPE_Q8_0}},
          {"Llama-2-7B", kLlama2, 0},
          {"Llama-2-7B",
           kLlama2,
           4096,
           1,
           {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_IQ4_NL}},
          {"Llama-2-7B", kLlama2, 32768},
          {"SmolLM2-135M", kSmolLm2, 0},
          {"DeepSeek-V2-Lite", kDeepSeekV2Lite, 0},
          {"DeepSeek-V2-Lite", kDeepSeekV2Lite, 8192},
          {"DeepSeek-V2-Lite", kDeepSeekV2Lite, 32768},
          {"DeepSeek-V2-Lite", kDeepSeekV2Lite, 32768, kPrompt},
          {"DeepSeek-V3.2", kDeepSeekV32, 0},
          {"DeepSeek-V3.2", kDeepSeekV32, 32768},
          {"DeepSeek-V4", kDeepSeekV4, 0},
          {"DeepSeek-V4", kDeepSeekV4, 32768}};
}

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

// llama-bench generates 128 tokens. A slow case gets fewer turns, but always one.
constexpr int kGenerationTurns = 128, kPromptTurns = 9;
constexpr Milliseconds kPatience = std::chrono::seconds(15);

// One setting of llama.cpp.
class Contestant {
 public:
  Contestant(llama_model& model, const Case& test, ggml_type cache, llama_flash_attn_type flash, int threads)
      : test_(test), context_(model, parameters(test, cache, flash, threads), test.depth) {
    if (test.batch == 1 || test.depth == 0) context_.add(test.batch);  // to warm up
    if (test.depth == 0) context_.clear();
  }

  void take_turn() {
    if (test_.depth == 0 && test_.batch > 1) context_.clear();
    const auto start = Clock::now();
    context_.add(test_.batch);
    times_.push_back(Milliseconds(Clock::now() - start).count() / test_.batch);
  }

  double median() {
    std::ranges::sort(times_);
    return (times_[times_.size() / 2] + times_[(times_.size() - 1) / 2]) / 2;
  }

 private:
  static llama_context_params parameters(const Case& test, ggml_type cache, llama_flash_attn_type flash, int threads) {
    llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = test.depth + 1 + (test.batch == 1 ? kGenerationTurns : kPromptTurns * test.batch);
    parameters.n_threads = parameters.n_threads_batch = threads;
    parameters.type_k = parameters.type_v = cache;
    parameters.flash_attn_type = flash;
    parameters.swa_full = false;  // as in llama.cpp's tools
    return parameters;
  }

  const Case& test_;
  DeepContext context_;
  std::vector<double> times_;
};

struct Row {
  std::optional<Contestant> on, off, ours;
};

void run(const Case& test, const char* plugin, const std::filesystem::path& folder, int threads) {
  const std::string path = folder / (test.model + ".gguf");
  if (!std::filesystem::exists(path)) {
    write_model(test.shape, path + ".part");
    std::filesystem::rename(path + ".part", path);
  }
  const llama_model_ptr model(llama_model_load_from_file(path.c_str(), llama_model_default_params()));
  if (!model) throw std::runtime_error("cannot load " + path);

  // A context that is made before the plug-in is loaded runs without it.
  std::deque<Row> rows(test.caches.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].on.emplace(*model, test, test.caches[i], LLAMA_FLASH_ATTN_TYPE_ENABLED, threads);
    if (ggml_is_quantized(test.caches[i])) continue;  // which llama.cpp allows only with flash attention
    rows[i].off.emplace(*model, test, test.caches[i], LLAMA_FLASH_ATTN_TYPE_DISABLED, threads);
  }
  if (!ggml_backend_load(plugin)) throw std::runtime_error("the plug-in did not load");
  std::vector<Contestant*> order;
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].ours.emplace(*model, test, test.caches[i], LLAMA_FLASH_ATTN_TYPE_AUTO, threads);
    for (auto* contestant : {&rows[i].on, &rows[i].off, &rows[i].ours}) {
      if (*contestant) order.push_back(&**contestant);
    }
  }

  std::minstd_rand random;
  const auto start = Clock::now();
  const int turns = test.batch == 1 ? kGenerationTurns : kPromptTurns;
  for (int turn = 0; turn < turns && Clock::now() - start < kPatience; ++turn) {
    std::ranges::shuffle(order, random);
    for (Contestant* contestant : order) contestant->take_turn();
  }

  for (size_t i = 0; i < rows.size(); ++i) {
    auto& [on, off, ours] = rows[i];
    const double best = off ? std::min(on->median(), off->median()) : on->median();
    printf("| %-38s | %-5s | %8.1f | ", test.name().c_str(), ggml_type_name(test.caches[i]), on->median());
    off ? printf("%9.1f", off->median()) : printf("%9s", "");
    printf(" | %7.1f | %8.2f |\n", ours->median(), best / ours->median());
  }
}

// Each case needs a process that has not loaded the plug-in yet.
template <class Work>
bool succeeds_in_child(const Work& work) {
  fflush(stdout);
  if (const pid_t child = fork(); child != 0) {
    int status = -1;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
  }
  try {
    work();
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    exit(1);
  }
  exit(0);
}

}  // namespace
}  // namespace attnkit::plugin

int main(int count, char** arguments) try {
  using namespace attnkit::plugin;  // NOLINT(google-build-using-namespace)
  const int threads = count > 3 ? atoi(arguments[3]) : 2;
  if (count < 3 || count > 5 || threads < 1) throw std::runtime_error("expected PLUG-IN FOLDER [THREADS [PATTERN]]");
  const std::regex pattern(count > 4 ? arguments[4] : "");
  const std::vector<Case> all = cases();
  const auto is_chosen = [&](const Case& test) { return std::regex_search(test.name(), pattern); };
  if (std::ranges::none_of(all, is_chosen)) throw std::runtime_error("no case's name matches the pattern");
  std::filesystem::create_directories(arguments[2]);
  const auto print_errors = [](ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
  };
  llama_log_set(print_errors, nullptr);

  printf("Milliseconds a token on %d threads. The speed-up is over the better of the first two.\n\n", threads);
  printf("| %-38s | Cache | `-fa on` | `-fa off` | attnkit | Speed-up |\n|---|---|--:|--:|--:|--:|\n", "Case");
  bool sound = true;
  for (const Case& test : all) {
    if (is_chosen(test)) sound &= succeeds_in_child([&] { run(test, arguments[1], arguments[2], threads); });
  }
  return sound ? 0 : 1;
} catch (const std::exception& error) {
  fprintf(stderr, "attnkit-llama-bench: %s\n", error.what());
  return 2;
}
