#include "attnkit/sparse_inputs.h"

#include <bit>
#include <bitset>
#include <cmath>
#include <utility>

#include "core/compress_problem.h"
#include "ops/lower_rows.h"

namespace attnkit {
namespace {

// Checks lengths only: which pages must exist depends on the operator.
Stream check_lengths(Call& call, const KeyStream& given, Stream stream, const Tokens& host_tokens) {
  const View table = std::exchange(stream.table, {});
  stream = check_stream_values(call, given, call[given.mask], stream, host_tokens, 1);
  stream.table = call.on_host(table);
  return stream;
}

void lower_compressor(const Call& call, const Compressor& given, const Argument& values, CompressProblem& problem) {
  const int width = problem.width;
  const int token_width = values.count(-1, 1, 2 * kMaxCompressedWidth, "channels");
  if (token_width != width && token_width != 2 * width) {
    values.fail("has ", token_width, " channels, expected the cache's ", width, ", or twice that if groups overlap");
  }
  problem.groups = token_width / width;
  const Argument bias = call[given.position_bias];
  bias.floats().shape({problem.stream.ratio, token_width}, "[stream.ratio, channels of values]");
  problem.position_bias = bias.view();
  problem.gain = call[given.gain].floats().shape({width}, "[cache channels]").view();

  const Argument cos = call[given.cos];
  const Argument sin = call[given.sin];
  if (cos || sin) {
    problem.cos = cos.required().floats().rank(2, 2, "[positions, pairs]").view();
    problem.sin = sin.required().floats().shape(Shape(given.cos), "cos's shape").view();
    problem.table_rows = cos.count(0, 1, kMaxLength, "rows");
    problem.pairs = cos.count(1, 0, width / 2, "columns (one for each pair of channels)");
  }
  problem.first_rotary = given.leading ? 0 : width - 2 * problem.pairs;
  problem.pairing = given.pairing;
  problem.epsilon = given.epsilon;
  if (!std::isfinite(given.epsilon) || given.epsilon <= 0) {
    call.fail(given.epsilon, "is ", given.epsilon, ", expected a positive, finite number");
  }
  problem.hadamard = given.hadamard;
  if (given.hadamard && !std::has_single_bit(static_cast<unsigned>(width))) {
    call.fail(given.hadamard, "needs rows whose width is a power of two, but they have ", width, " channels");
  }
}

void lower_state(const Call& call, const Tensor& given, const CompressOptions& options, CompressProblem& problem) {
  const int requests = problem.tokens.requests;
  const Argument slots = call[options.state_slots];
  const Argument table = call[options.state_table];
  if (slots && table) table.fail("cannot be combined with ", slots);
  const Argument state = call[given];
  state.type({DType::kFloat32, problem.values.dtype});
  problem.state = state.shape({kAny, kAny, int64_t{2} * problem.token_width()}, "[slots, rows, 2 * channels]").view();
  if (table) {
    problem.slot_count = state.count(0, 1, kMaxLength, "pages");
    problem.state_rows = state.count(1, 1, kMaxLength, "rows per page");
    problem.state_table = table.integers().shape({requests, kAny}, "[requests, pages]").view();
    problem.state_columns = table.count(1, 0, kMaxLength, "columns");
    return;
  }
  problem.slot_count = state.count(0, slots ? 0 : requests, kMaxLength, "slots");
  problem.state_rows = state.count(1, problem.groups * problem.stream.ratio, kMaxLength, "rows per slot");
  problem.state_slots = slots.integers().shape({requests}, "[requests]").view();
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

// The earlier tokens that the new rows pool must have pages. A fresh one may go without.
void check_state_pages(const Argument& table, const CompressProblem& on_host, const CompressSpan& span) {
  if (span.fresh.size() == 0) return;
  const int request = span.keys.request;
  const Range rows = on_host.completed_rows(span);
  const Range read{rows.size() > 0 ? on_host.pooled_positions(rows.begin).begin : span.fresh.begin, span.fresh.begin};
  const int last = (span.fresh.end - 1) / on_host.state_rows;
  if (last >= on_host.state_columns) {
    table.fail("has ", on_host.state_columns, " columns, but request ", request, " needs ", last + 1);
  }
  for (int column = read.begin / on_host.state_rows; column <= last; ++column) {
    const int64_t page = on_host.state_table.integer(request, column);
    const bool needed = read.size() > 0 && column * on_host.state_rows < read.end;
    if (page >= on_host.slot_count || (page < 0 && needed)) {
      table.fail("names page ", page, " in column ", column, " for request ", request, ", but the state has ",
                 on_host.slot_count, " pages");
    }
  }
}

void check_compress_values(Call& call, const TokenAxes& axes, const KeyStream& given, const Tensor& cos,
                           const CompressOptions& options, CompressProblem problem) {
  problem.tokens = check_token_values(call, axes);
  problem.stream = check_lengths(call, given, problem.stream, problem.tokens);
  problem.state_slots = call.on_host(problem.state_slots);
  problem.state_table = call.on_host(problem.state_table);
  if (problem.state_slots) check_state_slots(call[options.state_slots], problem);
  const Stream& stream = problem.stream;
  for (int request = 0; request < problem.tokens.requests; ++request) {
    if (problem.state_slots && problem.state_slots.integer(request) < 0) continue;
    const CompressSpan span = problem.span(request);
    if (const int used = problem.tokens.span(request).used; used > span.keys.tokens) {
      call.fail(given.kv_lens, "and ", call[given.residual], " come to ", span.keys.tokens, " tokens for request ",
                request, ", but they must count this call's ", used);
    }
    if (problem.state_table) check_state_pages(call[options.state_table], problem, span);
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
  lower_state(call, state, options, problem);
  const Argument latents = call[options.latents];
  problem.latents =
      axes.view(latents.floats().shape(axes.shape() + Shape{problem.width}, "[tokens, cache channels]"), true);
  if (call.checks_values()) check_compress_values(call, axes, rows, compressor.cos, options, problem);
  return call.run(problem);
}

}  // namespace attnkit
