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

Stream lower_single_head(const Call& call, const KeyStream& given, const TokenAxes& axes) {
  call[given.page_table].rank(2, 2, "[requests, pages]");
  const Stream stream = lower_stream(call, given.cache, given, axes);
  if (stream.keys.heads != 1) call.fail(given.cache, "has ", stream.keys.heads, " KV heads, expected 1");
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
Stream check_lengths(Call& call, const KeyStream& given, Stream stream, const Tokens& host_tokens) {
  const View table = std::exchange(stream.table, {});
  stream = check_stream_values(call, given, call[given.mask], stream, host_tokens, 1);
  stream.table = call.on_host(table);
  return stream;
}

// ---- compress_kv

void lower_compressor(const Call& call, const Compressor& given, const Argument& values, CompressProblem& problem) {
  const int width = problem.width;
  const int token_width = values.count(-1, 1, 2 * kMaxCompressedWidth, "channels");
  if (token_width != width && token_width != 2 * width) {
    values.fail("has ", token_width, " channels, expected the cache's ", width, ", or twice that if groups overlap");
  }
  problem.groups = token_width / width;
  const Argument bias = call[given.position_bias];
  bias.required().floats().shape({problem.stream.ratio, token_width}, "[stream.ratio, channels of values]");
  problem.position_bias = bias.view();
  problem.gain = call[given.gain].required().floats().shape({width}, "[cache channels]").view();

  const Argument cos = call[given.cos];
  const Argument sin = call[given.sin];
  if (cos || sin) {
    problem.cos = cos.required().floats().rank(2, 2, "[positions, pairs]").view();
    problem.sin = sin.required().floats().shape(Shape(given.cos), "cos's shape").view();
    problem.table_rows = cos.count(0, 1, kMaxLength, "rows");
    problem.pairs = cos.count(1, 0, width / 2, "columns (one for each pair of channels)");
  }
  problem.epsilon = given.epsilon;
  if (!std::isfinite(given.epsilon) || given.epsilon <= 0) {
    call.fail(given.epsilon, "is ", given.epsilon, ", expected a positive, finite number");
  }
  problem.hadamard = given.hadamard;
  if (given.hadamard && !std::has_single_bit(static_cast<unsigned>(width))) {
    call.fail(given.hadamard, "needs rows whose width is a power of two, but they have ", width, " channels");
  }
}

void lower_state(const Call& call, const Tensor& given, const Tensor& slots, CompressProblem& problem) {
  const int requests = problem.tokens.requests;
  const Argument state = call[given];
  state.type({DType::kFloat32, problem.values.dtype});
  problem.state = state.shape({kAny, kAny, int64_t{2} * problem.token_width()}, "[slots, rows, 2 * channels]").view();
  problem.slot_count = state.count(0, slots ? 0 : requests, kMaxLength, "slots");
  problem.state_rows = state.count(1, problem.groups * problem.stream.ratio, kMaxLength, "rows per slot");
  problem.state_slots = call[slots].integers().shape({requests}, "[requests]").view();
}

void check_state_slots(const Argument& slots, const CompressProblem& on_host) {
  const int requests = on_host.tokens.requests;
  int64_t highest = -1;
  for (int request = 0; request < requests; ++request) highest = max_of(highest, on_host.state_slots.integer(request));
  if (highest >= on_host.slot_count) {
    slots.fail("holds ", highest, ", but the state has ", on_host.slot_count, " slots");
  }
  // A window of slots at a time, as a call allocates nothing.
  constexpr int kWindow = 1 << 16;
  for (int first = 0; first <= highest; first += kWindow) {
    std::bitset<kWindow> taken;
    for (int request = 0; request < requests; ++request) {
      const int64_t slot = on_host.state_slots.integer(request);
      if (!Range{first, first + kWindow}.contains(slot) || on_host.tokens.span(request).used == 0) continue;
      if (taken[slot - first]) slots.fail("gives slot ", slot, " to two requests");
      taken[slot - first] = true;
    }
  }
}

void check_compress_values(Call& call, const TokenAxes& axes, const KeyStream& given, const Tensor& cos,
                           const Tensor& state_slots, CompressProblem problem) {
  problem.tokens = check_token_values(call, axes);
  problem.stream = check_lengths(call, given, problem.stream, problem.tokens);
  problem.state_slots = call.on_host(problem.state_slots);
  if (problem.state_slots) check_state_slots(call[state_slots], problem);
  const Stream& stream = problem.stream;
  for (int request = 0; request < problem.tokens.requests; ++request) {
    if (problem.state_slots && problem.state_slots.integer(request) < 0) continue;
    const CompressSpan span = problem.span(request);
    if (const int used = problem.tokens.span(request).used; used > span.keys.tokens) {
      call.fail(given.kv_lens, "and ", call[given.residual], " come to ", span.keys.tokens, " tokens for request ",
                request, ", but they must count this call's ", used);
    }
    const Range rows = problem.completed_rows(span);
    for (int row = rows.begin; row < rows.end; ++row) {
      if (!stream.locate(span.keys, row)) {
        const int column = row / stream.keys.page_size;
        call.fail(given.page_table, "names page ", stream.table.integer(request, 0, column), " in column ", column,
                  " for request ", request, ", but the cache has ", stream.keys.pages, " pages");
      }
      if (problem.cos && row * stream.ratio >= problem.table_rows) {
        call.fail(cos, "has ", problem.table_rows, " rows, but request ", request, " needs position ",
                  row * stream.ratio);
      }
    }
  }
}

// ---- index_topk

void check_index_keys(const Argument& cache, const Argument& q, const IndexProblem& problem) {
  const CacheRows& keys = problem.keys.keys;
  const RowPart& part = keys.main;
  if (keys.width() != problem.width) cache.fail("has ", keys.width(), " channels, but ", q, " has ", problem.width);
  if (keys.rope.width != 0 || part.scaled_by_channel())
    cache.fail("must hold a row in one part, with no offsets and no scales for channels");
  if (q.tensor().device.type == DeviceType::kCpu) return;
  if (part.group_shift != kWholeRow) cache.fail("has several scales for a row, which only the CPU takes");
  if (part.codes.dtype != problem.q.dtype && part.codes.dtype != DType::kFloat8E4M3) {
    cache.fail("has type ", part.codes.dtype, ", but on CUDA it must be float8_e4m3fn or that of ", q, ", which is ",
               problem.q.dtype);
  }
}

}  // namespace

CallInfo compress_kv(const Tensor& values, const Tensor& gates, const Compressor& compressor, const Tensor& state,
                     const KeyStream& stream, const CompressOptions& options, const Context& context) {
  KeyStream rows = rows_of(stream);
  rows.q_positions = stream.q_positions;
  Call call(signatures::kCompressKv, values, gates, compressor, state, rows, options, context);
  const Argument fresh = call[values];
  fresh.floats().rank(2, 3, "[tokens, channels] or [requests, tokens, channels]");
  const TokenAxes axes(fresh, values.rank - 1, call[options.cu_seqlens_q], call[options.q_lens]);
  CompressProblem problem{.tokens = axes.tokens(), .values = axes.view(fresh, true)};
  problem.gates = axes.view(call[gates].type({values.dtype}).shape(Shape(values), "values' shape"), true);

  if (!rows.cu_seqlens_kv) call[rows.kv_lens].required();
  if (rows.q_positions) call.fail(rows.q_positions, "cannot be given: tokens join at the stream's end");
  problem.stream = lower_single_head(call, rows, axes);
  problem.width = problem.stream.keys.width();
  if (problem.width > kMaxCompressedWidth) {
    call.fail(rows.cache, "has ", problem.width, " channels, but the limit is ", kMaxCompressedWidth);
  }

  lower_compressor(call, compressor, fresh, problem);
  lower_state(call, state, options.state_slots, problem);
  if (call.checks_values()) check_compress_values(call, axes, rows, compressor.cos, options.state_slots, problem);
  return call.run(problem);
}

CallInfo index_topk(const Tensor& q, const Tensor& weights, const KeyStream& keys, const Tensor& out,
                    const IndexOptions& given_options, const Context& context) {
  // The stream's own index lists may well be `out`.
  IndexOptions options = given_options;
  options.slots_in = rows_of(options.slots_in);
  Call call(signatures::kIndexTopk, q, weights, keys, out, options, context);
  const Argument queries = call[q];
  const TokenAxes axes = lower_token_axes(queries, call[options.cu_seqlens_q], call[options.q_lens]);
  queries.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3});
  IndexProblem problem{.queries = axes.tokens(),
                       .q = axes.view(queries),
                       .heads = queries.count(-2, 1, kMaxIndexHeads, "heads"),
                       .width = queries.count(-1, 1, kMaxIndexWidth, "channels")};
  const Shape per_head = axes.shape() + Shape{problem.heads};
  problem.weights = axes.view(call[weights].floats().shape(per_head, "[tokens, heads]"));

  if (keys.indices) call.fail(keys.indices, "cannot be given: every visible key is scored");
  problem.keys = lower_single_head(call, keys, axes);
  check_index_keys(call[keys.cache.data], queries, problem);

  const Argument indices = call[out];
  problem.out = axes.view(indices.integers().shape(axes.shape() + Shape{kAny}, "[tokens, top_k]"));
  problem.topk = indices.count(-1, 0, kMaxLength, "entries per list");
  problem.scores = axes.view(call[options.scores].type({DType::kFloat32}).shape(Shape(out), "[tokens, top_k]"));

  problem.physical = options.slots_in.cache.data || options.slots_in.page_table;
  if (problem.physical) {
    problem.slots_in = lower_single_head(call, options.slots_in, axes);
    const int64_t slots = problem.slots_in.keys.slots();
    if (out.dtype == DType::kInt32 && slots - 1 > std::numeric_limits<int32_t>::max()) {
      indices.fail("has type int32, which cannot name all ", slots, " slots of ", call.name(options.slots_in.cache));
    }
  }

  if (call.checks_values()) {
    const Tokens tokens = check_token_values(call, axes);
    check_stream_values(call, keys, call[keys.mask], problem.keys, tokens, 1);
    if (problem.physical)
      check_stream_values(call, options.slots_in, call[options.slots_in.mask], problem.slots_in, tokens, 1);
  }
  return call.run(problem);
}

}  // namespace attnkit
