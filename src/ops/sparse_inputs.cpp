#include "attnkit/sparse_inputs.h"

#include <bit>
#include <bitset>
#include <cmath>
#include <limits>
#include <utility>

#include "core/compress_problem.h"
#include "core/index_problem.h"
#include "ops/lower_selection.h"

namespace attnkit {
namespace {

constexpr int kMaxIndexHeads = 1024;

StreamNames stream_names(Name stream) { return {stream, stream / "cache"}; }

Stream lower_single_head(Call& call, const StreamNames& names, const KeyStream& given, const TokenAxes& axes) {
  Argument(call, names.fields / "page_table", given.page_table).rank(2, 2, "[requests, pages]");
  const Stream stream = lower_stream(call, names, given, axes);
  if (stream.keys.heads != 1) call.fail(names.cache, "has ", stream.keys.heads, " KV heads, expected 1");
  return stream;
}

// Where a stream's rows are and how many, without what selects among them.
KeyStream rows_of(const KeyStream& given) {
  return {.cache = given.cache,
          .page_table = given.page_table,
          .kv_lens = given.kv_lens,
          .cu_seqlens_kv = given.cu_seqlens_kv,
          .ratio = given.ratio,
          .residual = given.residual};
}

// Checks lengths only: which pages must exist depends on the operator.
Stream check_lengths(Call& call, const StreamNames& names, Stream stream, const Tokens& host_tokens) {
  const View table = std::exchange(stream.table, {});
  stream = check_stream_values(call, names, stream, host_tokens, 1);
  stream.table = call.on_host(table);
  return stream;
}

// ---- compress_kv

void lower_compressor(Call& call, const Compressor& given, const Argument& values, CompressProblem& problem) {
  const Name name("compressor");
  const int width = problem.width;
  const int token_width = values.count(-1, 1, 2 * kMaxCompressedWidth, "channels");
  if (token_width != width && token_width != 2 * width) {
    values.fail("has ", token_width, " channels, expected the cache's ", width, ", or twice that if groups overlap");
  }
  problem.groups = token_width / width;
  const Argument bias = call.input(name / "position_bias", given.position_bias);
  bias.required().floats().shape({problem.stream.ratio, token_width}, "[stream.ratio, channels of values]");
  problem.position_bias = bias.view();
  problem.gain = call.input(name / "gain", given.gain).required().floats().shape({width}, "[cache channels]").view();

  const Argument cos = call.input(name / "cos", given.cos);
  const Argument sin = call.input(name / "sin", given.sin);
  if (cos || sin) {
    problem.cos = cos.required().floats().rank(2, 2, "[positions, pairs]").view();
    problem.sin = sin.required().floats().shape(Shape(given.cos), "cos's shape").view();
    problem.table_rows = cos.count(0, 1, kMaxLength, "rows");
    problem.pairs = cos.count(1, 0, width / 2, "columns (one for each pair of channels)");
  }
  problem.epsilon = given.epsilon;
  if (!std::isfinite(given.epsilon) || given.epsilon <= 0) {
    call.fail(name / "epsilon", "is ", given.epsilon, ", expected a positive, finite number");
  }
  problem.hadamard = given.hadamard;
  if (given.hadamard && !std::has_single_bit(static_cast<unsigned>(width))) {
    call.fail(name / "hadamard", "needs rows whose width is a power of two, but they have ", width, " channels");
  }
}

void lower_state(Call& call, const Tensor& given, const Tensor& slots, CompressProblem& problem) {
  const int requests = problem.tokens.requests;
  const Argument state = call.output("state", given);
  state.required().type({DType::kFloat32, problem.values.dtype});
  problem.state = state.shape({kAny, kAny, int64_t{2} * problem.token_width()}, "[slots, rows, 2 * channels]").view();
  problem.slot_count = state.count(0, slots ? 0 : requests, kMaxLength, "slots");
  problem.state_rows = state.count(1, problem.groups * problem.stream.ratio, kMaxLength, "rows per slot");
  problem.state_slots = call.input("state_slots", slots).integers().shape({requests}, "[requests]").view();
}

void check_state_slots(const Call& call, const CompressProblem& on_host) {
  const int requests = on_host.tokens.requests;
  int64_t highest = -1;
  for (int request = 0; request < requests; ++request) highest = max_of(highest, on_host.state_slots.integer(request));
  if (highest >= on_host.slot_count) {
    call.fail("state_slots", "holds ", highest, ", but state has ", on_host.slot_count, " slots");
  }
  // A window of slots at a time, as a call allocates nothing.
  constexpr int kWindow = 1 << 16;
  for (int first = 0; first <= highest; first += kWindow) {
    std::bitset<kWindow> taken;
    for (int request = 0; request < requests; ++request) {
      const int64_t slot = on_host.state_slots.integer(request);
      if (!Range{first, first + kWindow}.contains(slot) || on_host.tokens.span(request).used == 0) continue;
      if (taken[slot - first]) call.fail("state_slots", "gives slot ", slot, " to two requests");
      taken[slot - first] = true;
    }
  }
}

void check_compress_values(Call& call, const StreamNames& names, CompressProblem problem) {
  problem.tokens = check_token_values(call, problem.tokens);
  problem.stream = check_lengths(call, names, problem.stream, problem.tokens);
  problem.state_slots = call.on_host(problem.state_slots);
  if (problem.state_slots) check_state_slots(call, problem);
  const Stream& stream = problem.stream;
  for (int request = 0; request < problem.tokens.requests; ++request) {
    if (problem.state_slots && problem.state_slots.integer(request) < 0) continue;
    const CompressSpan span = problem.span(request);
    if (const int used = problem.tokens.span(request).used; used > span.keys.tokens) {
      call.fail(names.fields / "kv_lens", "and residual come to ", span.keys.tokens, " tokens for request ", request,
                ", but they must count this call's ", used);
    }
    const Range rows = problem.completed_rows(span);
    for (int row = rows.begin; row < rows.end; ++row) {
      if (!stream.locate(span.keys, row)) {
        const int column = row / stream.keys.page_size;
        call.fail(names.fields / "page_table", "names page ", stream.table.integer(request, 0, column), " in column ",
                  column, " for request ", request, ", but the cache has ", stream.keys.pages, " pages");
      }
      if (problem.cos && row * stream.ratio >= problem.table_rows) {
        call.fail(Name("compressor") / "cos", "has ", problem.table_rows, " rows, but request ", request,
                  " needs position ", row * stream.ratio);
      }
    }
  }
}

// ---- index_topk

void check_index_keys(const Call& call, Name name, const IndexProblem& problem) {
  const CacheRows& keys = problem.keys.keys;
  const RowPart& part = keys.main;
  if (keys.width() != problem.width) call.fail(name, "has ", keys.width(), " channels, but q has ", problem.width);
  if (keys.rope.width != 0 || part.offsets || part.group_shift != kWholeRow) {
    call.fail(name, "must hold a row in one part, with no offsets and at most one scale");
  }
  if (part.codes.dtype != problem.q.dtype && part.codes.dtype != DType::kFloat8E4M3) {
    call.fail(name, "has type ", part.codes.dtype, ", expected float8_e4m3fn or q's type, which is ", problem.q.dtype);
  }
}

}  // namespace

CallInfo compress_kv(const Tensor& values, const Tensor& gates, const Compressor& compressor, const Tensor& state,
                     const KeyStream& stream, const CompressOptions& options, const Context& context) {
  Call call("compress_kv", context);
  const Argument fresh = call.input("values", values);
  fresh.required().floats().rank(2, 3, "[tokens, channels] or [requests, tokens, channels]");
  const TokenAxes axes(call, values.rank == 2 ? Shape{values.shape[0]} : Shape{values.shape[0], values.shape[1]},
                       options.cu_seqlens_q, options.q_lens);
  CompressProblem problem{.tokens = axes.tokens(), .values = axes.view(fresh, true)};
  problem.gates =
      axes.view(call.input("gates", gates).required().type({values.dtype}).shape(Shape(values), "values' shape"), true);

  const StreamNames names = stream_names("stream");
  if (!stream.cu_seqlens_kv) Argument(call, names.fields / "kv_lens", stream.kv_lens).required();
  if (stream.q_positions) call.fail(names.fields / "q_positions", "cannot be given: tokens join at the stream's end");
  problem.stream = lower_single_head(call, names, rows_of(stream), axes);
  // A stream is lowered for reading, and this one is written too.
  const Cache& cache = stream.cache;
  call.output(names.cache, cache.data, cache.data);
  call.output(names.cache / "rope", cache.rope, cache.rope);
  if (problem.stream.keys.main.writer_picks_scales()) call.output(names.cache / "scale", cache.scale, cache.scale);
  problem.width = problem.stream.keys.width();
  if (problem.width > kMaxCompressedWidth) {
    call.fail(names.cache, "has ", problem.width, " channels, but the limit is ", kMaxCompressedWidth);
  }

  lower_compressor(call, compressor, fresh, problem);
  lower_state(call, state, options.state_slots, problem);
  if (call.checks_values()) check_compress_values(call, names, problem);
  return call.run(problem);
}

CallInfo index_topk(const Tensor& q, const Tensor& weights, const KeyStream& keys, const Tensor& out,
                    const IndexOptions& options, const Context& context) {
  Call call("index_topk", context);
  const Argument queries = call.input("q", q);
  const TokenAxes axes = lower_token_axes(call, queries, options.cu_seqlens_q, options.q_lens);
  queries.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3});
  IndexProblem problem{.queries = axes.tokens(),
                       .q = axes.view(queries),
                       .heads = queries.count(-2, 1, kMaxIndexHeads, "heads"),
                       .width = queries.count(-1, 1, kMaxIndexWidth, "channels")};
  const Shape per_head = axes.shape() + Shape{problem.heads};
  problem.weights = axes.view(call.input("weights", weights).required().floats().shape(per_head, "[tokens, heads]"));

  const StreamNames names = stream_names("keys");
  if (keys.indices) call.fail(names.fields / "indices", "cannot be given: every visible key is scored");
  problem.keys = lower_single_head(call, names, keys, axes);
  check_index_keys(call, names.cache, problem);

  const Argument indices = call.output("out", out);
  problem.out = axes.view(indices.required().integers().shape(axes.shape() + Shape{kAny}, "[tokens, top_k]"));
  problem.topk = indices.count(-1, 0, kMaxLength, "entries per list");
  problem.scores =
      axes.view(call.output("scores", options.scores).type({DType::kFloat32}).shape(Shape(out), "[tokens, top_k]"));

  const StreamNames slot_names = stream_names("slots_in");
  problem.physical = options.slots_in.cache.data || options.slots_in.page_table;
  if (problem.physical) {
    problem.slots_in = lower_single_head(call, slot_names, rows_of(options.slots_in), axes);
    const int64_t slots = problem.slots_in.keys.slots();
    if (out.dtype == DType::kInt32 && slots - 1 > std::numeric_limits<int32_t>::max()) {
      indices.fail("has type int32, which cannot name all ", slots, " slots of ", slot_names.cache);
    }
  }

  if (call.checks_values()) {
    const Tokens tokens = check_token_values(call, problem.queries);
    check_stream_values(call, names, problem.keys, tokens, 1);
    if (problem.physical) check_stream_values(call, slot_names, problem.slots_in, tokens, 1);
  }
  return call.run(problem);
}

}  // namespace attnkit
