// Listed rows, the indexer, and DeepSeek-V4's joined caches.
#include <set>
#include <utility>

#include "trial.h"

namespace attnkit::plugin {
namespace {

// Three sequences in one cache, each with a shuffled list that ends in padding.
ggml_tensor* listed_attention(Trial& trial, ggml_type type, ggml_tensor* mask, ggml_tensor* rows) {
  const auto cache = [&](ggml_type own) { return trial.by_head(trial.random(own, {64, 2, 1024, 1})); };
  return ggml_flash_attn_ext_rows(trial, trial.by_head(trial.exact({64, 6, 4, 3})), cache(type), cache(GGML_TYPE_F32),
                                  mask, rows, 0.3F, 0, 0);
}

int listed(int sequence) { return 512 - 150 * sequence; }

ggml_tensor* lists(Trial& trial) {
  ggml_tensor* rows = ggml_new_tensor_2d(trial, GGML_TYPE_I32, 512, 3);
  for (int i = 0; i < 3 * 512; ++i) {
    static_cast<int32_t*>(rows->data)[i] = i % 512 < listed(i / 512) && i % 512 != 7 ? i * 389 % 1024 : -1;
  }
  return rows;
}

ggml_tensor* lists_mask(Trial& trial) {
  return trial.mask(512, 4, 3, [](int sequence, int token, int key) {
    return key != 7 && key <= listed(sequence) - 4 + token ? 0 : kHidden;
  });
}

TEST(ListedRows, AgreeWithGgml) {
  Trial trial;
  ggml_tensor *mask = lists_mask(trial), *rows = lists(trial);
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q5_0}) {
    trial.check(listed_attention(trial, type, mask, rows));
  }
  EXPECT_THAT(trial.compare(), AllOf(HasSubstr("with a plan"), HasSubstr("widened"), Not(HasSubstr("declined"))));
}

TEST(ListedRows, BeyondTheCacheFailTheComputation) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q5_0}) {
    Trial trial;
    ggml_tensor* rows = lists(trial);
    trial.check(listed_attention(trial, type, lists_mask(trial), rows));
    const ggml_backend_ptr backend = new_backend(2);
    const int32_t row = std::exchange(*static_cast<int32_t*>(rows->data), 1024);
    EXPECT_EQ(ggml_backend_graph_compute(backend.get(), trial.graph()), GGML_STATUS_FAILED);
    *static_cast<int32_t*>(rows->data) = row;
    trial.compare_on(backend.get());
  }
}

struct IndexShape {
  int keys = 2500, tokens = 19, sequences = 2, heads = 4;
  ggml_type type = GGML_TYPE_F16;
};

ggml_tensor* indexer(Trial& trial, const IndexShape& shape, ggml_tensor* mask) {
  return ggml_lightning_indexer(trial, trial.exact({128, shape.heads, shape.tokens, shape.sequences}),
                                trial.random(shape.type, {128, 1, shape.keys, shape.sequences}),
                                trial.random(GGML_TYPE_F32, {shape.heads, shape.tokens, 1, shape.sequences}), mask);
}

// With holes, terms, and a different start for each sequence.
float ragged(int sequence, int token, int key) {
  return key < 100 * sequence || key > 2400 + token || key % 7 == token % 7 ? kHidden : key % 5 == 0 ? 0.5F : 0;
}

TEST(Indexer, IsFusedWithItsTopK) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_F8_E4M3}) {
    Trial trial;
    const IndexShape shape{.tokens = 3, .heads = 32, .type = type};
    trial.check(ggml_top_k(trial, indexer(trial, shape, trial.mask(2500, 3, 2, ragged)), 64));
    EXPECT_THAT(trial.compare(), HasSubstr("fused with its top-k"));
  }
}

// Which hidden keys complete a list is open, so the mask that it makes is compared.
TEST(Indexer, CompletesShortListsWithDistinctKeys) {
  Trial trial;
  ggml_tensor* mask =
      trial.mask(2500, 19, 1, [](int, int token, int key) { return key % 3 == 1 && key < 16 * token ? 0 : kHidden; });
  ggml_tensor* top = ggml_top_k(trial, indexer(trial, {.heads = 32}, mask), 64);
  trial.check(ggml_top_k_mask(trial, mask, top, nullptr, nullptr, nullptr));
  EXPECT_THAT(trial.compare(), HasSubstr("fused with its top-k"));
  for (int query = 0; query < 2 * 19; ++query) {
    const int32_t* list = static_cast<const int32_t*>(top->data) + 64 * query;
    const std::set<int32_t> keys(list, list + 64);
    EXPECT_TRUE(keys.size() == 64 && *keys.begin() >= 0 && *keys.rbegin() < 2500) << query;
  }
}

TEST(Indexer, GivesAllScoresToAnotherReader) {
  Trial trial;
  ggml_tensor* scores = indexer(trial, {}, trial.mask(2500, 19, 2, ragged));
  trial.check(ggml_top_k(trial, scores, 8));
  trial.check(ggml_cont(trial, scores));
  EXPECT_THAT(trial.compare(), HasSubstr("with all its scores"));
}

TEST(Indexer, GivesAllScoresToTheCaller) {
  for (const int keys : {300, 2048}) {
    Trial trial;
    ggml_tensor* scores = indexer(trial, {.keys = keys, .type = GGML_TYPE_Q8_0}, trial.mask(keys, 19, 1, ragged));
    trial.check(ggml_top_k(trial, trial.check(scores), 8));
    EXPECT_THAT(trial.compare(), HasSubstr("with all its scores"));
  }
}

struct Joined {
  explicit Joined(Trial& trial, ggml_type type = GGML_TYPE_F16)
      : window(trial.random(type, {128, 1, 256, 2})), compressed(trial.random(type, {128, 1, 512, 2})) {
    ggml_tensor* recent = trial.mask(256, 3, 2, causal(3, 128));
    ggml_tensor* selected = trial.mask(
        512, 3, 2, [](int sequence, int token, int key) { return key % 5 == token + sequence ? 0 : kHidden; });
    Trial::poison(*window, *recent);
    Trial::poison(*compressed, *selected);
    join = trial.append(ggml_concat(trial, window, compressed, 2));
    node = ggml_flash_attn_ext(trial, trial.by_head(trial.exact({128, 16, 3, 2})), trial.by_head(join),
                               trial.by_head(join), ggml_concat(trial, recent, selected, 0), 0.2F, 0, 0);
    ggml_flash_attn_ext_add_sinks(node, trial.random(GGML_TYPE_F32, {16, 1, 1, 1}));
  }

  ggml_tensor *window, *compressed, *join, *node;
};

const auto kWithoutCopy = HasSubstr("without joining");
const auto kWithCopy = HasSubstr("): in place\n");

TEST(JoinedCaches, AreNotCopied) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
    Trial trial;
    const Joined joined(trial, type);
    trial.check(joined.node);
    EXPECT_THAT(trial.compare(), kWithoutCopy);
    const std::string_view copy(static_cast<const char*>(joined.join->data), ggml_nbytes(joined.join));
    EXPECT_EQ(copy.find_first_not_of('\xff'), std::string_view::npos);
  }
}

TEST(JoinedCaches, AreCopiedForAnotherReader) {
  for (const bool through_view : {false, true}) {
    Trial trial;
    const Joined joined(trial);
    trial.check(joined.node);
    trial.check(ggml_cont(trial, ggml_view_1d(trial, through_view ? joined.node->src[1] : joined.join, 128, 0)));
    EXPECT_THAT(trial.compare(), kWithCopy);
  }
}

TEST(JoinedCaches, AreCopiedIfASourceChangesFirst) {
  Trial trial;
  const Joined joined(trial);
  trial.append(ggml_cpy(trial, trial.exact({128, 1, 1, 1}), ggml_view_1d(trial, joined.compressed, 128, 0)));
  trial.check(joined.node);
  EXPECT_THAT(trial.compare(), kWithCopy);
}

// As ggml's allocator may arrange, once the copy is a source's last reader.
TEST(JoinedCaches, AreCopiedIfTheResultTakesASourcesPlace) {
  Trial trial;
  const Joined joined(trial);
  joined.node->data = joined.window->data;
  joined.node->view_src = joined.window;
  trial.check(joined.node);
  EXPECT_THAT(trial.compare(), kWithCopy);
}

// The scheduler stops after each node that an evaluation callback asks for.
TEST(Fusions, YieldToAnEvaluationCallback) {
  Trial trial;
  const Joined joined(trial);
  trial.check(joined.node);
  ggml_tensor* scores = indexer(trial, {}, trial.mask(2500, 19, 2, ragged));
  trial.check(ggml_top_k(trial, scores, 8));
  ggml_set_name(joined.join, "watched");
  ggml_set_name(scores, "watched");

  testing::internal::CaptureStderr();
  const ggml_backend_ptr backend = new_backend(2);
  const ggml_backend_buffer_ptr buffer(
      ggml_backend_cpu_buffer_from_ptr(ggml_get_mem_buffer(trial), ggml_get_mem_size(trial)));
  for (ggml_tensor* tensor = ggml_get_first_tensor(trial); tensor; tensor = ggml_get_next_tensor(trial, tensor)) {
    tensor->buffer = buffer.get();
  }
  ggml_backend_t backends[] = {backend.get()};
  const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(backends, nullptr, 1, 256, false, false));
  const auto watch = [](ggml_tensor* node, bool asking, void*) {
    return !asking || node->name == std::string("watched");
  };
  ggml_backend_sched_set_eval_callback(scheduler.get(), watch, nullptr);
  EXPECT_EQ(ggml_backend_sched_graph_compute(scheduler.get(), trial.graph()), GGML_STATUS_SUCCESS);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), AllOf(kWithCopy, HasSubstr("with all its scores")));
}

}  // namespace
}  // namespace attnkit::plugin
