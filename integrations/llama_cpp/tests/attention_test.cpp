// The masks that models really make, which ggml's own tests lack, in each form of attention.
#include "trial.h"

namespace attnkit::plugin {
namespace {

constexpr int kKeys = 768, kLength = 601;  // llama.cpp pads its caches

struct MaskKind {
  const char* name;
  // For a query at a position, which is kLength - 1 for the last.
  float (*term)(int sequence, int position, int key);
  float max_bias = 0;
};

float shown(bool visible) { return visible ? 0 : kHidden; }

const MaskKind kMasks[] = {
    {"causal", [](int sequence, int p, int key) { return shown(key <= p - 200 * sequence); }},
    {"window", [](int, int p, int key) { return shown(key <= p && key > p - 128); }},
    {"chunks", [](int, int p, int key) { return shown(key <= p && key / 299 == p / 299); }},
    {"wrapped_window", [](int, int p, int key) { return shown((p + 230 + kKeys - key) % kKeys < 300); }},
    {"unified_slots",
     [](int, int p, int key) { return shown(key <= p && (key < 40 || (key < 500 ? key / 70 : key) % 4 == p % 4)); }},
    {"draft_tree", [](int, int p, int key) { return shown(key < 590 || (key <= p && key % 3 == p % 3)); }},
    {"top_k", [](int, int p, int key) { return shown(key <= p && (key * 2654435761U + p * 40503U * key) % 97 < 24); }},
    {"some_rows_empty", [](int, int p, int key) { return shown(p % 3 != 1 && key <= p); }},
    {"alibi", [](int, int p, int key) { return key <= p ? static_cast<float>(key - p) : kHidden; }, 8},
};

struct Form {
  const char* name;
  AttentionShape shape;
  const char* note = "in place";
};

const Form kForms[] = {
    {"decode", {.tokens = 1, .heads = 12}},
    {"drafts", {.sinks = true}},
    {"prompt", {.tokens = 70, .softcap = 5}},
    {"sequences", {.tokens = 3, .sequences = 3, .key_type = GGML_TYPE_Q8_0, .value_type = GGML_TYPE_Q4_0}},
    {"mla", {.tokens = 2, .heads = 16, .kv_heads = 1, .key_width = 576, .value_width = 512, .latent = true}},
    // Long enough for two spans.
    {"widened",
     {.sequences = 2,
      .heads = 8,
      .kv_heads = 8,
      .key_width = 128,
      .value_width = 128,
      .key_type = GGML_TYPE_Q5_0,
      .value_type = GGML_TYPE_IQ4_NL,
      .sinks = true},
     "widened"},
};

class Masks : public testing::TestWithParam<std::tuple<MaskKind, Form>> {};

TEST_P(Masks, AgreeWithGgml) {
  const MaskKind& kind = std::get<0>(GetParam());
  const Form& form = std::get<1>(GetParam());
  AttentionShape shape = form.shape;
  shape.keys = kKeys;
  shape.max_bias = kind.max_bias;
  const auto terms = [&](int sequence, int token, int key) {
    return kind.term(sequence, kLength - shape.tokens + token, key);
  };
  Trial trial;
  trial.check(attention(trial, shape, trial.mask(kKeys, shape.tokens, shape.sequences, terms)));
  EXPECT_THAT(trial.compare(), HasSubstr(std::string("): ") + form.note + "\n"));
}

INSTANTIATE_TEST_SUITE_P(, Masks, testing::Combine(testing::ValuesIn(kMasks), testing::ValuesIn(kForms)),
                         [](const auto& info) {
                           return std::string(std::get<0>(info.param).name) + "_" + std::get<1>(info.param).name;
                         });

ggml_type type_named(std::string_view name) {
  int type = 0;
  while (type < GGML_TYPE_COUNT && ggml_type_name(static_cast<ggml_type>(type)) != name) ++type;
  return static_cast<ggml_type>(type);
}

// ggml rounds the sums of a query's blocks to float16 for the types that have offsets.
float tolerance(ggml_type keys) { return keys == GGML_TYPE_Q4_1 || keys == GGML_TYPE_Q5_1 ? 1e-3F : 2e-5F; }

const auto kTypes = testing::Values("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl");

class Types : public testing::TestWithParam<const char*> {};

TEST_P(Types, AgreeWithGgmlAloneAndMixed) {
  const ggml_type type = type_named(GetParam());
  for (const AttentionShape& shape : {
           AttentionShape{.key_type = type, .value_type = type},
           AttentionShape{.sequences = 2, .key_type = type, .value_type = GGML_TYPE_Q8_0},
           AttentionShape{.sequences = 2, .value_width = 96, .key_type = GGML_TYPE_BF16, .value_type = type},
           AttentionShape{.kv_heads = 1, .key_width = 96, .key_type = type, .latent = true},
       }) {
    Trial trial;
    trial.check(attention(trial, shape, trial.mask(shape.keys, shape.tokens, 1, causal(shape.tokens, 400))));
    EXPECT_THAT(trial.compare(tolerance(shape.key_type)), HasSubstr("took"));
  }
}

INSTANTIATE_TEST_SUITE_P(, Types, kTypes, [](const auto& info) { return info.param; });

TEST(Attention, NeedsNoMask) {
  Trial trial;
  trial.check(attention(trial, {.tokens = 40, .key_width = 72, .value_type = GGML_TYPE_F32}, nullptr));
  EXPECT_THAT(trial.compare(), HasSubstr("took"));
}

TEST(Attention, HeadsTakeMasksInTurn) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q5_0}) {
    Trial trial;
    const auto terms = [](int head, int token, int key) { return key % 3 == head ? 0.25F * token : kHidden; };
    ggml_tensor* mask = ggml_reshape_4d(trial, trial.mask(512, 5, 3, terms), 512, 5, 3, 1);
    trial.check(attention(trial, {.key_type = type}, mask));
    EXPECT_THAT(trial.compare(), HasSubstr("took"));
  }
}

TEST(Plans, ServeTheLayersThatShareAMask) {
  Trial trial;
  ggml_tensor* full = trial.mask(512, 5, 1, causal(5, 400));
  ggml_tensor* window = trial.mask(512, 5, 1, [](int, int token, int key) { return shown((key - token) / 128 == 2); });
  for (int layer = 0; layer < 6; ++layer) {
    // The last two differ in their heads, and so in their plans.
    trial.check(attention(trial, {.kv_heads = layer < 4 ? 2 : 3}, layer % 2 == 0 ? full : window));
  }
  EXPECT_THAT(trial.compare(),
              HasSubstr("4 times took FLASH_ATTN_EXT (6/2 heads of 64/64, f16/f16): in place, with a plan"));
}

// attnkit itself would notice only a change to the last token's row.
TEST(Plans, EndWhenTheGraphChangesTheMask) {
  Trial trial;
  ggml_tensor* mask = trial.mask(512, 5, 1, causal(5, 400));
  trial.check(attention(trial, {}, mask));
  trial.append(ggml_cpy(trial, trial.mask(512, 1, 1, causal(1, 100)), ggml_view_1d(trial, mask, 512, 0)));
  trial.check(attention(trial, {}, mask));
  EXPECT_THAT(trial.compare(), HasSubstr("with a plan"));
}

TEST(Plans, EndWithTheComputation) {
  Trial trial;
  ggml_tensor* mask = trial.mask(512, 5, 1, causal(5, 400));
  for (int layer = 0; layer < 2; ++layer) trial.check(attention(trial, {}, mask));
  const ggml_backend_ptr backend = new_backend(2);
  trial.compare_on(backend.get());
  Trial::set_mask(*mask, [](int, int token, int key) { return shown(key < (token == 4 ? 400 : 100)); });
  trial.compare_on(backend.get());
}

}  // namespace
}  // namespace attnkit::plugin
