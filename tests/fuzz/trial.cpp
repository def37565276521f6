#include "trial.h"

#include <attnkit/error.h>

namespace attnkit::fuzz {
namespace {

constexpr Operator kOperators[] = {
    {"paged_attention", fuzz_paged_attention},
    {"attention", fuzz_attention},
    {"mla_attention", fuzz_mla_attention},
    {"sparse_mla_attention", fuzz_sparse_mla_attention},
    {"merge_attention", fuzz_merge_attention},
    {"write_kv", fuzz_write_kv},
    {"write_mla", fuzz_write_mla},
    {"read_cache", fuzz_read_cache},
    {"rope", fuzz_rope},
    {"hadamard", fuzz_hadamard},
    {"compress_kv", fuzz_compress_kv},
    {"index_topk", fuzz_index_topk},
    {"pack_projection", fuzz_pack_projection},
    {"mla_preprocess", fuzz_mla_preprocess},
    {"mla_project_values", fuzz_mla_project_values},
    {"mla_expand", fuzz_mla_expand},
    {"unpad", fuzz_unpad},
    {"repad", fuzz_repad},
    {"last_tokens", fuzz_last_tokens},
    {"la_preprocess", fuzz_la_preprocess},
};

}  // namespace

std::span<const Operator> operators() { return kOperators; }

Trial::Trial(std::span<const uint8_t> bytes, Executor& executor, Mistakes mistakes) : Draw(bytes, mistakes) {
  // Not static: this file is not instrumented, so ThreadSanitizer would miss the guard and report a race.
  thread_local const std::vector<std::string> kSets = devices().front().kernel_sets;
  Memory::get().clear();
  context_.kernel_set = kSets[below(static_cast<int>(kSets.size()))];
  context_.executor = &executor;
  context_.threads = pick({0, 1, 2, 3});
}

std::optional<CallInfo> Trial::attempt(const Call& call, Stage stage) {
  context_.stage = stage;
  try {
    return call(context_);
  } catch (const ArgumentError& error) {
    if (!spoilt()) throw Fault(std::string("refused a valid call: ") + error.what());
  } catch (const std::bad_alloc&) {
    require(spoilt() && context_.allocate, "ran out of memory on a small call");
  }
  Memory::get().require_rest_unchanged();
  return {};
}

void Trial::make_plan(const Call& call, const CallInfo& info, Tensor& plan) {
  Memory& memory = Memory::get();
  plan = output(DType::kInt32, {info.plan_size}, Strides::kContiguous);
  memory.remember();
  if (!spoils() && attempt(call, Stage::kPlan)) {
    for_each_index(shape_of(plan), [&](const Index& index) { at(plan, index).expect_anything(); });
    memory.require_rest_unchanged();
  }
  // This makes the plan stale, or damages it.
  if (spoils()) spoil_an_integer();
  memory.remember();
}

void Trial::supply_memory(const CallInfo& info) {
  const int way = below(3);
  const bool falls_short = spoils();
  if (way == 1) {
    const int64_t bytes = std::max<int64_t>(static_cast<int64_t>(info.workspace_bytes) - falls_short, 0);
    context_.workspace = Tensor(Memory::get().scratch(bytes), DType::kUInt8, {bytes});
  } else if (way == 2) {
    context_.allocate = [falls_short, promised = info.workspace_bytes](size_t bytes) {
      require(bytes <= promised, "asked for more memory than it described");
      return falls_short ? throw std::bad_alloc() : Memory::get().scratch(bytes);
    };
  }
}

void Trial::check(const Call& call, const std::function<void()>& reference, Tensor* plan) {
  Memory& memory = Memory::get();
  memory.remember();
  if (const std::optional<CallInfo> info = attempt(call, Stage::kDescribe)) {
    memory.require_rest_unchanged();
    if (plan && flag()) make_plan(call, *info, *plan);
    supply_memory(*info);
  }
  if (!attempt(call, Stage::kRun)) return;
  accepted_ = true;
  reference();
  memory.require_rest_unchanged();

  // The bits depend on neither the threads, the plan, nor any byte that the reference did not read.
  memory.rewind_and_poison();
  if (plan) *plan = {};
  call({.executor = context_.executor, .threads = context_.threads == 1 ? 4 : 1, .kernel_set = context_.kernel_set});
  memory.require_same_results();
}

}  // namespace attnkit::fuzz
