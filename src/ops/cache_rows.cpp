#include "attnkit/cache_rows.h"

#include "core/cache_problem.h"
#include "core/selection.h"
#include "ops/lower_cache.h"

namespace attnkit {
namespace {

// The slots of a call, and the checks that tie its caches and its plain rows to them.
class SlotLowering {
 public:
  SlotLowering(Call& call, const Tensor& slots, SlotList& list) : call_(call), slots_(slots), list_(list) {
    const Argument given = call[slots];
    given.integers().rank(1, 2, "[tokens] or [tokens, kv_heads]");
    list.slots = given.view();
    list.tokens = given.count(0, 0, kMaxLength, "tokens");
    if (slots.rank == 2) slot_heads_ = given.count(1, 1, kMaxLength, "KV heads");
  }

  CacheRows cache(const Cache& given) const {
    const CacheRows rows = lower_cache(call_, given, {.heads = slot_heads_});
    if (rows.width() > kMaxRowWidth)
      call_.fail(given, "has ", rows.width(), " channels, but the limit is ", kMaxRowWidth);
    list_.heads = slot_heads_ != 0 ? slot_heads_ : rows.heads;
    return rows;
  }

  // Plain rows of `width` channels, as [token, head, channel].
  View rows(const Argument& given, int64_t width) const {
    if (given.tensor().rank == 2 && list_.heads == 1) {
      return given.shape({list_.tokens, width}, "[slots, channels]").view({0, kNoAxis, 1, kNoAxis});
    }
    return given.shape({list_.tokens, list_.heads, width}, "[slots, kv_heads, channels]").view();
  }

  void check_values(const CacheRows& cache) const {
    check_slot_values(call_, slots_, list_.tokens, max_of(slot_heads_, 1), cache);
  }

 private:
  Call& call_;
  const Tensor& slots_;
  SlotList& list_;
  int slot_heads_ = 0;
};

// Ready-made codes will do only for channels whose scales the caller has fixed. `end` is one past the last channel.
void check_source_type(const Argument& source, int end, const CacheRows& cache) {
  const bool takes_codes = cache.main.scaling == Scaling::kFixed && end <= cache.main.width;
  source.type(
      {DType::kFloat32, DType::kFloat16, DType::kBFloat16, takes_codes ? cache.main.codes.dtype : DType::kFloat32});
}

PlainRows whole_rows(const SlotLowering& slots, const Argument& source, const CacheRows& cache) {
  check_source_type(source.required(), cache.width(), cache);
  return {.first = slots.rows(source, cache.width()), .first_width = cache.width()};
}

}  // namespace

CallInfo write_kv(const Tensor& k, const Tensor& v, const Cache& k_cache, const Cache& v_cache, const Tensor& slots,
                  const Context& context) {
  Call call(signatures::kWriteKv, k, v, k_cache, v_cache, slots, context);
  CacheWriteProblem problem;
  const SlotLowering lowering(call, slots, problem);
  const CacheRows keys = lowering.cache(k_cache);
  problem.targets[0] = {whole_rows(lowering, call[k], keys), keys};
  if (v || v_cache.data) {
    const CacheRows values = lowering.cache(v_cache);
    check_same_slots(call[v_cache.data], values, call[k_cache.data], keys);
    problem.targets[problem.target_count++] = {whole_rows(lowering, call[v], values), values};
  }
  lowering.check_values(keys);
  return call.run(problem);
}

CallInfo write_mla(const Tensor& latent, const Tensor& rope, const Cache& cache, const Tensor& slots,
                   const Context& context) {
  Call call(signatures::kWriteMla, latent, rope, cache, slots, context);
  CacheWriteProblem problem;
  const Argument first = call[latent];
  const Argument second = call[rope];
  const SlotLowering lowering(call, slots, problem);
  auto& [rows, target] = problem.targets[0];
  target = lowering.cache(cache);
  if (second) {
    rows.first = lowering.rows(first, kAny);
    rows.first_width = first.count(-1, 1, target.width() - 1, "channels");
    rows.second = lowering.rows(second, target.width() - rows.first_width);
    check_source_type(first, rows.first_width, target);
    check_source_type(second, target.width(), target);
  } else {
    rows = whole_rows(lowering, first, target);
  }
  lowering.check_values(target);
  return call.run(problem);
}

CallInfo read_cache(const Cache& cache, const Tensor& slots, const Tensor& out, const Context& context) {
  Call call(signatures::kReadCache, cache, slots, out, context);
  CacheReadProblem problem;
  const SlotLowering lowering(call, slots, problem);
  problem.cache = lowering.cache(cache);
  problem.out = lowering.rows(call[out].floats(), problem.cache.width());
  lowering.check_values(problem.cache);
  return call.run(problem);
}

}  // namespace attnkit
