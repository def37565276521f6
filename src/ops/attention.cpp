// The attention operators. Each one only names its arguments; all lower to an AttentionProblem.
#include "attnkit/attention.h"

#include <cmath>
#include <limits>

#include "attnkit/sparse_mla.h"
#include "core/attention_problem.h"
#include "ops/lower_cache.h"
#include "ops/lower_selection.h"

namespace attnkit {
namespace {

constexpr int kMaxHeads = 1 << 16;

class Lowering {
 public:
  Lowering(Call& call, const Tensor& q, const Tensor& out, const AttentionOptions& options)
      : call_(call),
        options_(options),
        q_(call[q]),
        axes_(lower_token_axes(q_, call[options.cu_seqlens_q], call[options.q_lens])),
        out_(out) {
    lower_queries();
  }

  void require_scale() const {
    if (!options_.scale)
      call_.fail(options_.scale, "is required: it follows from the model's head width, not the cache's");
  }

  void add_keys(const Cache& cache, const KeyStream& given) {
    const int index = streams_++;
    given_.at(index) = &given;
    if (index == 0) first_cache_ = &cache;
    Stream& stream = problem_.streams[index];
    stream = lower_stream(call_, cache, given, axes_);
    const CacheRows& keys = stream.keys;
    table_heads_ = per_head_tables(call_, given.page_table);
    const int kv_heads = table_heads_ != 0 ? table_heads_ : keys.heads;
    if (index > 0 && kv_heads != problem_.kv_heads) {
      call_.fail(cache, "has ", kv_heads, " KV heads, but ", call_.name(*first_cache_), " has ", problem_.kv_heads);
    }
    if (problem_.heads % kv_heads != 0) {
      call_.fail(cache, "has ", kv_heads, " KV heads, which do not divide the ", problem_.heads, " heads of ", q_);
    }
    problem_.kv_heads = kv_heads;
    if (keys.width() != problem_.key_width) {
      call_.fail(cache, "has ", keys.width(), " channels, but ", q_, " has ", problem_.key_width);
    }
    check_type(cache.data, keys.main);
    // A packed row's rotary part is bfloat16 whatever the queries are.
    if (cache.rope) check_type(cache.rope, keys.rope);
    if (problem_.q.dtype == DType::kInt8 &&
        (keys.main.codes.dtype != DType::kInt8 || keys.main.width != problem_.q_width)) {
      call_.fail(cache, "must have ", problem_.q_width, " int8 channels to match the int8 ", q_);
    }
  }

  // The only stream of an operator whose options hold the selection.
  void add_only_keys(const Cache& cache, const Tensor& page_table, const KeyLengths& lengths) {
    own_stream_ = {.page_table = page_table,
                   .kv_lens = lengths.kv_lens,
                   .cu_seqlens_kv = lengths.cu_seqlens_kv,
                   .indices = options_.indices,
                   .index_lens = options_.index_lens,
                   .causal = options_.causal,
                   .window = options_.window,
                   .q_positions = options_.q_positions,
                   .key_ranges = options_.key_ranges,
                   .block_size = options_.block_size};
    add_keys(cache, call_.gathered(own_stream_));
    const Argument starts = call_[options_.kv_starts];
    problem_.streams[0].starts = starts.integers().shape({requests()}, "[requests]").view();
  }

  void add_values(const Cache& cache) {
    Stream& stream = problem_.streams[0];
    const CacheRows values = lower_cache(call_, cache, {stream.addressing == Addressing::kRagged, table_heads_});
    if (values.rope.width != 0) call_.fail(cache, "must be in one part");
    check_same_slots(call_[cache.data], values, call_[first_cache_->data], stream.keys);
    if (values.width() > kMaxWidth)
      call_.fail(cache, "has ", values.width(), " channels, but the limit is ", kMaxWidth);
    check_type(cache.data, values.main);
    stream.values = values.main;
  }

  void add_statistics(const Tensor& max_scores, bool lse_counts_sink) {
    problem_.max_scores = statistic(max_scores);
    problem_.lse_counts_sink = lse_counts_sink;
  }

  CallInfo run() {
    problem_.stream_count = streams_;
    lower_scales();
    lower_biases();
    lower_mask_options();
    lower_outputs();
    if (call_.checks_values()) check_values();
    return call_.run(problem_);
  }

 private:
  int requests() const { return problem_.queries.requests; }
  Shape per_head() const { return axes_.shape() + Shape{problem_.heads}; }

  void lower_queries() {
    q_.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8});
    problem_.queries = axes_.tokens();
    problem_.heads = q_.count(-2, 1, kMaxHeads, "heads");
    problem_.q_width = q_.count(-1, 1, kMaxWidth, "channels");
    problem_.q = axes_.view(q_);
    const Argument rope = call_[options_.q_rope];
    problem_.q_rope = axes_.view(rope.floats().shape(per_head() + Shape{kAny}, "[tokens, heads, channels]"));
    problem_.key_width = problem_.q_width + rope.count(-1, 1, kMaxWidth - problem_.q_width, "channels");

    problem_.quantises_q = options_.quantise_q;
    if (options_.quantise_q &&
        (call_.device().type != DeviceType::kCpu || problem_.q.dtype == DType::kInt8 || problem_.key_width % 32 != 0)) {
      call_.fail(options_.quantise_q, "needs the CPU, and a float ", q_, " whose channels are a multiple of 32");
    }

    // int8 codes are exact in either 16-bit type, and bfloat16 has the range for any scale.
    if (problem_.q.dtype != DType::kInt8) {
      problem_.compute_type = problem_.q.dtype;
      rope.type({problem_.compute_type});
    } else if (rope) {
      problem_.compute_type = problem_.q_rope.dtype;
    } else {
      problem_.compute_type = out_.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    }
  }

  void check_type(const Tensor& given, const RowPart& part) const {
    if (call_.device().type == DeviceType::kCuda && part.scaling == Scaling::kNone &&
        part.codes.dtype != problem_.compute_type) {
      call_.fail(given, "has type ", part.codes.dtype, ", but on CUDA it must be ", problem_.compute_type, " to match ",
                 q_, ", or int8 or float8_e4m3fn");
    }
  }

  void lower_scales() {
    problem_.scale = options_.scale.value_or(1 / std::sqrt(static_cast<float>(problem_.key_width)));
    if (!std::isfinite(problem_.scale)) call_.fail(options_.scale, "is ", problem_.scale, ", expected a finite number");
    const float& softcap = options_.softcap;
    if (!std::isfinite(softcap) || softcap < 0) {
      call_.fail(softcap, "is ", softcap, ", expected 0 (none) or a positive, finite number");
    }
    problem_.softcap = softcap == 0 ? 0 : max_of(softcap, std::numeric_limits<float>::min());
    const Argument request_scale = call_[options_.request_scale];
    if (options_.request_scale.rank == 2) {
      request_scale.shape({requests(), problem_.heads}, "[requests, heads]");
    } else {
      request_scale.shape({requests()}, "[requests]");
    }
    problem_.request_scale = request_scale.floats().view();

    const Argument q_scale = call_[options_.q_scale];
    if (q_scale.floats() && problem_.q.dtype != DType::kInt8)
      q_scale.fail("is for an int8 ", q_, ", not ", problem_.q.dtype);
    problem_.q_scale = options_.q_scale.rank == 1
                           ? q_scale.shape({problem_.heads}, "[heads]").view({kNoAxis, kNoAxis, 0, kNoAxis})
                           : axes_.view(q_scale.shape(per_head(), "[tokens, heads]"));
    problem_.out_scale = call_[options_.out_scale].floats().shape({problem_.heads}, "[heads]").view();
  }

  void lower_biases() {
    const Argument slopes = call_[options_.alibi_slopes];
    slopes.floats();
    problem_.alibi_slopes = options_.alibi_slopes.rank == 2
                                ? slopes.shape({requests(), problem_.heads}, "[requests, heads]").view()
                                : slopes.shape({problem_.heads}, "[heads]").view({kNoAxis, 0, kNoAxis, kNoAxis});
    const CacheRows& keys = problem_.streams[0].keys;
    const Argument slot_bias = call_[options_.slot_bias];
    problem_.slot_bias = slot_bias.floats().shape({keys.pages, keys.page_size}, "[pages, page_size]").view();
    problem_.sinks = call_[options_.sinks].floats().shape({problem_.heads}, "[heads]").view();
  }

  void lower_mask_options() {
    const Argument mask = call_[options_.mask];
    if (mask)
      problem_.streams[0].mask = lower_mask(mask, axes_, problem_.heads, options_.mask_rows, options_.cycle_mask_heads);
    const Argument scale = call_[options_.mask_scale];
    if (scale && !mask) scale.fail("needs ", mask);
    problem_.mask_scale = scale.floats().shape({problem_.heads}, "[heads]").view();
    problem_.mask_in_plan = options_.mask_in_plan;
  }

  View statistic(const Tensor& tensor) {
    return axes_.view(call_[tensor].type({DType::kFloat32}).shape(per_head(), "[tokens, heads]"));
  }

  void lower_outputs() {
    const Argument out = call_[out_];
    const int own_width = problem_.streams[0].values.width;
    out.shape(per_head() + Shape{own_width != 0 ? own_width : kAny}, "[tokens, heads, value channels]");
    problem_.value_width = own_width != 0 ? own_width : out.count(-1, 1, problem_.key_width, "value channels");
    problem_.out = axes_.view(out.type({problem_.compute_type, DType::kFloat32}));
    problem_.lse = statistic(options_.lse);

    const Argument plan = call_[options_.plan];
    if (call_.context().stage == Stage::kPlan) plan.required();
    if (plan.type({DType::kInt32}).shape({kAny}, "[plan_size]").contiguous()) {
      problem_.plan = static_cast<int32_t*>(options_.plan.data);
      problem_.plan_size = options_.plan.size(0);
    }
    problem_.batch_invariant = options_.batch_invariant;
  }

  void check_values() {
    const Tokens tokens = check_token_values(call_, axes_);
    for (int i = 0; i < streams_; ++i) {
      const Stream stream =
          check_stream_values(call_, *given_.at(i), call_[options_.mask ? options_.mask : given_.at(i)->mask],
                              problem_.streams[i], tokens, problem_.kv_heads);
      if (stream.starts) check_starts(stream.starts);
    }
  }

  void check_starts(const View& starts) const {
    for (int request = 0; request < requests(); ++request) {
      if (const int64_t start = starts.integer(request); start < 0) {
        call_.fail(options_.kv_starts, "is ", start, " for request ", request, ", expected 0 or more");
      }
    }
  }

  Call& call_;
  const AttentionOptions& options_;
  Argument q_;
  TokenAxes axes_;
  const Tensor& out_;
  AttentionProblem problem_;
  KeyStream own_stream_;
  std::array<const KeyStream*, 2> given_{};
  const Cache* first_cache_ = nullptr;
  int streams_ = 0;
  int table_heads_ = 0;
};

}  // namespace

CallInfo paged_attention(const Tensor& q, const Cache& k_cache, const Cache& v_cache, const Tensor& page_table,
                         const Tensor& kv_lens, const Tensor& out, const AttentionOptions& options,
                         const Context& context) {
  Call call(signatures::kPagedAttention, q, k_cache, v_cache, page_table, kv_lens, out, options, context);
  Lowering lowering(call, q, out, options);
  lowering.add_only_keys(k_cache, page_table, {.kv_lens = kv_lens});
  lowering.add_values(v_cache);
  return lowering.run();
}

CallInfo attention(const Tensor& q, const Cache& k, const Cache& v, const KeyLengths& lengths, const Tensor& out,
                   const AttentionOptions& options, const Context& context) {
  Call call(signatures::kAttention, q, k, v, lengths, out, options, context);
  Lowering lowering(call, q, out, options);
  lowering.add_only_keys(k, {}, lengths);
  lowering.add_values(v);
  return lowering.run();
}

CallInfo mla_attention(const Tensor& q, const Cache& cache, const Tensor& page_table, const Tensor& kv_lens,
                       const Tensor& out, const AttentionOptions& options, const Context& context) {
  Call call(signatures::kMlaAttention, q, cache, page_table, kv_lens, out, options, context);
  Lowering lowering(call, q, out, options);
  lowering.require_scale();
  lowering.add_only_keys(cache, page_table, {.kv_lens = kv_lens});
  return lowering.run();
}

CallInfo sparse_mla_attention(const Tensor& q, const KeyStream& kv, const KeyStream& extra, const Tensor& out,
                              const SparseMlaOptions& options, const Context& context) {
  Call call(signatures::kSparseMlaAttention, q, kv, extra, out, options, context);
  const AttentionOptions common{.cu_seqlens_q = options.cu_seqlens_q,
                                .q_lens = options.q_lens,
                                .q_rope = options.q_rope,
                                .scale = options.scale,
                                .sinks = options.sinks,
                                .lse = options.lse,
                                .plan = options.plan,
                                .batch_invariant = options.batch_invariant,
                                .mask_in_plan = options.mask_in_plan};
  Lowering lowering(call, q, out, call.gathered(common));
  lowering.require_scale();
  lowering.add_keys(kv.cache, kv);
  if (extra.cache.data || extra.indices || extra.page_table || extra.kv_lens) {
    lowering.add_keys(extra.cache, extra);
  }
  lowering.add_statistics(options.max_scores, options.lse_counts_sink);
  return lowering.run();
}

}  // namespace attnkit
