#include <attnkit/attention.h>
#include <attnkit/error.h>
#include <attnkit/merge.h>
#include <attnkit/sparse_mla.h>

#include <numeric>
#include <thread>

#include "support.h"

namespace attnkit::test {
namespace {

constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr float kScale = 0.07F;

// A long request, one without keys, and one that fills the cache's last slot, which lies against a guard page.
constexpr int kRequests = 3, kPageSize = 13, kColumns = 90, kPages = kRequests * kColumns;
constexpr int kLengths[kRequests] = {1100, 0, 39};

struct Paging {
  Paging() : lens(Array::ints({std::begin(kLengths), std::end(kLengths)})), table(make_table()) {}

  static Array make_table() {
    std::vector<int> pages(kPages, -1);
    for (int column = 0; column < kColumns; ++column) pages[column] = column * 7 % kColumns;
    std::iota(&pages[2 * kColumns], &pages[2 * kColumns + 3], kPages - 3);
    return Array::ints(pages, {kRequests, kColumns});
  }

  int64_t slot(int request, int position) const {
    return static_cast<int64_t>(table.get(request * kColumns + position / kPageSize)) * kPageSize +
           position % kPageSize;
  }

  Array lens, table;
};

// Causal attention with `tokens` queries for each request.
struct PagedCall : Paging {
  PagedCall(DType type, int tokens, int heads, int kv_heads, int key_width, int value_width, DType cache_type = {})
      : q(Array::random(type, {kRequests, tokens, heads, key_width})),
        k(Array::random(cache_type == DType::kNone ? type : cache_type, {kPages, kPageSize, kv_heads, key_width})),
        v(Array::random(k.dtype, {kPages, kPageSize, kv_heads, value_width})),
        out(type, {kRequests, tokens, heads, value_width}),
        lse(DType::kFloat32, {kRequests, tokens, heads}),
        step(k.dtype == DType::kInt8 ? 1.F / 64 : 1) {}

  CallInfo run(const Context& context) const {
    Cache keys(k), values(v);
    if (k.dtype == DType::kInt8) keys.scale = values.scale = Tensor(&step, DType::kFloat32, {});
    return paged_attention(q, keys, values, table, lens, out, options, context);
  }

  void expect(const Array& values) const {
    const int64_t tokens = q.size(1), heads = q.size(2), kv_heads = k.size(2);
    for (int64_t row = 0; row < lse.elements(); ++row) {
      const int request = static_cast<int>(row / heads / tokens);
      Softmax softmax(q.row(row), kScale * step);
      for (int key = 0; key <= kLengths[request] - tokens + row / heads % tokens; ++key) {
        const int64_t at = slot(request, key) * kv_heads + row % heads / (heads / kv_heads);
        std::vector<double> value = values.row(at);
        for (double& channel : value) channel *= step;
        softmax.add(k.row(at), value);
      }
      ASSERT_NO_FATAL_FAILURE(softmax.expect(out, lse, row));
    }
  }

  Array q, k, v, out, lse;
  float step;
  AttentionOptions options{.scale = kScale, .causal = true, .lse = lse};
};

ATTNKIT_ON_EVERY_KERNEL_SET(Attention);

TEST_P(Attention, PagedMatchesTheReference) {
  for (const DType type : kFloatTypes) {
    for (const auto& [tokens, heads, kv_heads, key_width, value_width] : {std::array{1, 8, 2, 128, 128},
                                                                          {1, 3, 3, 37, 5},
                                                                          {1, 6, 6, 80, 48},
                                                                          {1, 24, 2, 100, 40},
                                                                          {11, 3, 1, 72, 43},
                                                                          {4, 16, 1, 128, 128}}) {
      SCOPED_TRACE(testing::Message() << name_of(type) << ", key width " << key_width);
      const PagedCall call(type, tokens, heads, kv_heads, key_width, value_width);
      EXPECT_TRUE(call.run(context()).kernel.starts_with(GetParam() + "/"));
      call.expect(call.v);
    }
  }
}

TEST_P(Attention, Int8CacheMatchesTheReference) {
  for (const auto& [tokens, width] : {std::pair{1, 70}, {5, 70}, {5, 128}}) {
    const PagedCall call(DType::kBFloat16, tokens, 4, 1, width, width, DType::kInt8);
    call.run(context());
    call.expect(call.v);
  }
}

TEST_P(Attention, MlaMatchesTheReference) {
  for (const int heads : {2, 20}) {
    const PagedCall call(DType::kBFloat16, 1, heads, 1, 576, 512);
    mla_attention(call.q, call.k, call.table, call.lens, call.out, call.options, context());
    call.expect(call.k);
  }
}

TEST_P(Attention, SparseMlaSkipsWhatAQueryCannotSee) {
  constexpr int kHeads = 20, kWindow = 30, kTopK = 6;
  const PagedCall call(DType::kBFloat16, 1, kHeads, 1, 512, 512);
  const std::vector<int> listed{1099, -1, 1100, 7, 7, INT32_MAX, 0, 1, 2, 3, 4, 5, 38, 39, -7, 0, 20, 21};
  const Array indices = Array::ints(listed, {kRequests, 1, kTopK}), sinks = Array::random(DType::kFloat32, {kHeads});
  const KeyStream recent{.cache = call.k, .page_table = call.table, .kv_lens = call.lens, .window = {kWindow - 1, 0}};
  const KeyStream chosen{.cache = call.v, .page_table = call.table, .kv_lens = call.lens, .indices = indices};
  sparse_mla_attention(call.q, recent, chosen, call.out, {.scale = kScale, .sinks = sinks, .lse = call.lse}, context());

  for (int row = 0; row < kRequests * kHeads; ++row) {
    const int request = row / kHeads, length = kLengths[request];
    Softmax softmax(call.q.row(row), kScale);
    const auto add = [&](const Array& rows, int at) {
      if (at >= 0 && at < length) softmax.add(rows.row(call.slot(request, at)), rows.row(call.slot(request, at)));
    };
    for (int position = length - kWindow; position < length; ++position) add(call.k, position);
    for (int entry = 0; entry < kTopK; ++entry) add(call.v, listed[request * kTopK + entry]);
    softmax.add_sink(sinks.get(row % kHeads));
    ASSERT_NO_FATAL_FAILURE(softmax.expect(call.out, call.lse, row));
  }
}

TEST_P(Attention, PartsMergeIntoTheWhole) {
  const PagedCall call(DType::kFloat32, 1, 3, 1, 40, 21);
  const Array cut = Array::ints({1000, 0, 0}), start = Array::ints({0, 0, 0});
  std::vector<Array> arrays;
  for (const bool first : {true, false}) {
    const Array out(DType::kFloat32, {kRequests, 1, 3, 21}), lse(DType::kFloat32, {kRequests, 1, 3});
    const AttentionOptions options{.kv_starts = first ? start : cut, .scale = kScale, .lse = lse};
    paged_attention(call.q, call.k, call.v, call.table, first ? cut : call.lens, out, options, context());
    arrays.insert(arrays.end(), {out, lse});
  }
  const Tensor outs[] = {arrays[0], arrays[2]}, lses[] = {arrays[1], arrays[3]};
  merge_attention(outs, lses, call.out, call.lse, context());
  call.expect(call.v);
}

// Runs the tasks one after another, last first.
struct SerialExecutor : Executor {
  int threads() const override { return 64; }
  void run(int workers, const std::function<void(int)>& task) override {
    most_workers = std::max(most_workers, workers);
    while (workers > 0) task(--workers);
  }
  int most_workers = 0;
};

TEST_P(Attention, PlanWorkspaceAndExecutorKeepTheBitsAndAllocateNothing) {
  PagedCall call(DType::kBFloat16, 2, 8, 2, 64, 64);
  call.run(context());
  const std::string expected = call.out.bytes();

  SerialExecutor executor;
  Context own{.stage = Stage::kDescribe, .executor = &executor, .kernel_set = GetParam()};
  const CallInfo info = call.run(own);
  const Array workspace(DType::kUInt8, {static_cast<int64_t>(info.workspace_bytes)});
  const Array plan(DType::kInt32, {info.plan_size});
  call.out = Array(DType::kBFloat16, {kRequests, 2, 8, 64});
  call.options.plan = plan;
  own.workspace = workspace;

  const int before = allocations();
  for (const Stage stage : {Stage::kPlan, Stage::kRun}) {
    own.stage = stage;
    call.run(own);
  }
  EXPECT_EQ(allocations() - before, 0);
  EXPECT_GT(executor.most_workers, 1);
  EXPECT_TRUE(call.out.bytes() == expected);
}

// One request has too few keys to feed so many threads, so its blocks are cut by rows. The last block has 40 or 8.
TEST_P(Attention, BandsOfRowsKeepTheBits) {
  for (const auto& [type, tokens] : {std::pair{DType::kBFloat16, 13}, {DType::kFloat32, 9}}) {
    PagedCall call(type, tokens, 8, 1, 64, 64);
    call.run({.threads = 1, .kernel_set = GetParam()});
    const std::string expected = call.out.bytes() + call.lse.bytes();

    SerialExecutor executor;
    call.out = Array(type, {kRequests, tokens, 8, 64});
    call.run({.executor = &executor, .kernel_set = GetParam()});
    EXPECT_GT(executor.most_workers, 2 * (4 + 1 + 1));  // the blocks of the requests' segments
    EXPECT_TRUE(call.out.bytes() + call.lse.bytes() == expected);
  }
}

TEST_P(Attention, RunConcurrentlyOnOneCacheAndPlan) {
  // Decode splits a request's keys among threads, and prefill its rows.
  for (const int tokens : {1, 20}) {
    PagedCall call(DType::kBFloat16, tokens, 8, 2, 128, 128);
    ThreadedExecutor executor;
    Context shared{.stage = Stage::kDescribe, .executor = &executor, .kernel_set = GetParam()};
    const Array plan(DType::kInt32, {call.run(shared).plan_size});
    call.options.plan = plan;
    for (const Stage stage : {Stage::kPlan, Stage::kRun}) {
      shared.stage = stage;
      call.run(shared);
    }
    const auto repeat = [&] {
      PagedCall own = call;
      own.out = Array(DType::kBFloat16, {kRequests, tokens, 8, 128});
      own.options.lse = {};
      own.run(shared);
      EXPECT_TRUE(own.out.bytes() == call.out.bytes());
    };
    const std::jthread first(repeat), second(repeat), third(repeat);
  }
}

TEST(BadArguments, AreNamedBeforeAnythingIsWritten) {
  const auto refused_argument = [](const auto& spoil) -> std::string {
    PagedCall call(DType::kFloat32, 1, 4, 2, 8, 8);
    Context context;
    spoil(call, context);
    const std::string before = call.out.bytes();
    try {
      call.run(context);
    } catch (const ArgumentError& error) {
      EXPECT_TRUE(call.out.bytes() == before) << error.what();
      return error.argument();
    }
    return "nothing";
  };
  EXPECT_EQ(refused_argument([](PagedCall& c, Context&) { c.q.dtype = DType::kInt32; }), "q");
  EXPECT_EQ(refused_argument([](PagedCall& c, Context&) { c.out.read_only = true; }), "out");
  EXPECT_EQ(refused_argument([](PagedCall& c, Context&) { c.lens = Array::ints({1, 1, 1}); }), "page_table");
  EXPECT_EQ(refused_argument([](PagedCall& c, Context&) { c.lens = Array::ints({1, 0}); }), "kv_lens");
  EXPECT_EQ(refused_argument([](PagedCall& c, Context& context) { context.workspace = c.lse; }), "workspace");
  EXPECT_EQ(refused_argument([](PagedCall&, Context& context) { context.kernel_set = "mmx"; }), "kernel_set");
  EXPECT_EQ(refused_argument([](PagedCall& c, Context&) { c.q.dtype = DType{99}; }), "q.dtype");
  EXPECT_EQ(refused_argument([](PagedCall&, Context& context) { context.stage = Stage{3}; }), "stage");
  EXPECT_EQ(refused_argument([](PagedCall& c, Context& context) {
              context.stage = Stage::kPlan;
              c.options.plan = Tensor(c.table.data, DType::kInt32, {kPages});
            }),
            "plan");
  const Array far = Array::ints({0, 0, INT32_MAX}, {kRequests, 1});
  EXPECT_EQ(refused_argument([&](PagedCall& c, Context&) { c.options.q_positions = far; }), "q_positions");
}

}  // namespace
}  // namespace attnkit::test
