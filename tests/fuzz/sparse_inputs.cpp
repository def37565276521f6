// The compressor and the indexer.
#include <attnkit/sparse_inputs.h>

#include <bit>

#include "rows.h"
#include "streams.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

struct Compression {
  Tensor values, gates, state;
  Compressor compressor;
  KeyStream stream;
  CompressOptions options;
};

// token(position, c) gives channel c of a position's values, which its gates follow.
Row compressed_row(const Compression& call, int64_t row, const std::function<double(int64_t, int64_t)>& token) {
  const Compressor& compressor = call.compressor;
  const int64_t ratio = call.stream.ratio, width = compressor.gain.size(0), channels = call.values.size(-1);
  Row pooled;
  for (int64_t c = 0; c < width; ++c) {
    Row values, weights;
    for (int64_t t = (channels > width && row > 0 ? row - 1 : row) * ratio; t < (row + 1) * ratio; ++t) {
      const int64_t channel = t < row * ratio ? c : channels - width + c;
      values.emplace_back(token(t, channel));
      weights.push_back(
          exp(Real(token(t, channels + channel)) + at(compressor.position_bias, {t % ratio, channel}).real()));
    }
    pooled.push_back(dot(weights, values) / dot(weights, Row(weights.size(), 1)));
  }
  const Index position{row * ratio};
  pooled = rotated(normalised(pooled, read_row(compressor.gain), {}, compressor.epsilon),
                   read_row(compressor.cos, position), read_row(compressor.sin, position));
  return compressor.hadamard ? hadamard_of(pooled) : pooled;
}

void expect_compressed(const Compression& call) {
  const StreamModel stream(call.stream);
  const int64_t channels = call.values.size(-1), ring = call.state.size(1), ratio = call.stream.ratio;
  const std::vector<Token> tokens =
      list_tokens(shape_of(call.values).slice(0, -1), call.options.cu_seqlens_q, call.options.q_lens);
  std::vector<CacheModel::Written> rows;
  for (const Token& token : tokens) {
    if (!token) continue;
    const Tensor& slots = call.options.state_slots;
    const int64_t slot = slots ? at(slots, {token.request}).integer() : token.request;
    if (slot < 0) continue;
    const int64_t position = stream.covered(token.request) + token.from_end, here = &token - tokens.data();
    require(position >= 0, "accepted lengths that leave out the call's tokens");
    const auto channel_of = [&](int64_t other, int64_t c) {
      const int64_t place = here - (position - other);
      if (place < 0 || tokens[place].request != token.request) return at(call.state, {slot, other % ring, c}).real();
      return at(c < channels ? call.values : call.gates, tokens[place].at + c % channels).real();
    };
    for (int64_t c = 0; - token.from_end <= ring && c < 2 * channels; ++c) {
      at(call.state, {slot, position % ring, c}).expect(channel_of(position, c));
    }
    if ((position + 1) % ratio != 0) continue;
    const int64_t row = position / ratio;
    rows.push_back({stream.slot(token.request, 0, row), 0, compressed_row(call, row, channel_of)});
  }
  stream.cache().expect(rows);
}

struct Indexing {
  Tensor q, weights, out;
  KeyStream keys;
  IndexOptions options;
};

// Scores that float32 cannot tell apart may rank either way, so the list is checked, not predicted.
Row check_list(const Indexing& call, const StreamModel& keys, const Token& token, std::span<const int64_t> listed) {
  Row chosen;
  std::vector<Row> q;
  for (int64_t head = 0; token && head < call.q.size(-2); ++head) q.push_back(read_row(call.q, token.at + head));
  const Row weights = token ? read_row(call.weights, token.at) : Row();
  double worst_in = INFINITY, best_out = -INFINITY;
  const std::vector<StreamModel::Key> visible = token ? keys.select(token) : std::vector<StreamModel::Key>();
  for (const StreamModel::Key key : visible) {
    const Row row = keys.cache().read(key.slot, 0);
    Row matches;
    for (const Row& query : q) matches.push_back(max(dot(query, row), 0));
    const Real score = dot(matches, weights) + key.term;
    if (chosen.size() < listed.size() && listed[chosen.size()] == key.position) {
      chosen.push_back(score);
      worst_in = std::min(worst_in, score.value + score.error);
    } else {
      best_out = std::max(best_out, score.value - score.error);
    }
  }
  require(chosen.size() == std::min(listed.size(), visible.size()), "listed too few visible keys, or out of order");
  require(best_out <= worst_in, "left out a better key than one that it listed");
  for (const int64_t rest : listed.subspan(chosen.size())) require(rest == -1, "did not pad a list with -1");
  chosen.resize(listed.size(), -INFINITY);
  return chosen;
}

void expect_indexed(const Indexing& call, const Context& context) {
  // A second call gives the positions behind `out`, which may hold slots.
  std::vector<int64_t> positions(call.out.elements());
  const Index shape = shape_of(call.out);
  const Tensor plain = shape.rank() == 2 ? Tensor(positions.data(), DType::kInt64, {shape[0], shape[1]})
                                         : Tensor(positions.data(), DType::kInt64, {shape[0], shape[1], shape[2]});
  const IndexOptions& options = call.options;
  index_topk(call.q, call.weights, call.keys, plain, {options.cu_seqlens_q, options.q_lens},
             {.executor = context.executor, .kernel_set = context.kernel_set});

  const StreamModel keys(call.keys);
  const std::optional<StreamModel> target =
      options.slots_in.cache.data ? std::optional(StreamModel(options.slots_in)) : std::nullopt;
  const int64_t topk = call.out.size(-1);
  const int64_t* listed = positions.data();
  for (const Token& token : list_tokens(shape.slice(0, -1), options.cu_seqlens_q, options.q_lens)) {
    if (topk == 0) break;
    const Row scores = check_list(call, keys, token, std::span(listed, topk));
    if (options.scores) expect_row(options.scores, token.at, scores);
    for (int64_t entry = 0; entry < topk; ++entry) {
      int64_t index = *listed++;
      if (target && index >= 0)
        index = index < target->length(token.request) ? target->slot(token.request, 0, index) : -1;
      at(call.out, token.at + entry).expect_integer(index);
    }
  }
}

}  // namespace

void fuzz_compress_kv(Trial& trial) {
  const int width = draw_width(trial, 600), groups = 1 + trial.flag(), channels = groups * width;
  const int ratio = trial.pick({4, 1, 2, 3, width > 128 ? 8 : 40});
  const Batch batch = draw_batch(trial, std::min(120, 6000 / width));
  std::vector<int64_t> lengths, residual;
  int64_t furthest = 0;
  for (const int64_t used : batch.used) {
    const int64_t covered = used + trial.size(0, 3 * ratio);
    lengths.push_back(covered / ratio);
    residual.push_back(covered % ratio);
    furthest = std::max(furthest, covered);
  }

  Compression call{.options = {batch.cu_seqlens_q, batch.q_lens}};
  const DType type = trial.float_type();
  call.values = trial.input(type, batch.token_axes + channels);
  call.gates = trial.input(type, batch.token_axes + channels);
  Paging paging = draw_paging(trial, draw_addressing(trial), lengths);
  paging.cache.width = width;
  call.stream = paging.stream;
  call.stream.cache = draw_cache(trial, paging.cache, {.floats = trial.float_type(), .written = true});
  call.stream.ratio = trial.number(ratio);
  call.stream.residual = trial.integers(residual);

  Compressor& compressor = call.compressor;
  compressor.position_bias = trial.floats({ratio, channels});
  compressor.gain = trial.floats({width});
  if (trial.flag()) {
    const Index table{furthest + 1, trial.size(0, std::min(width / 2, 40))};
    compressor.cos = trial.floats(table);
    compressor.sin = trial.floats(table);
  }
  compressor.epsilon = trial.real(trial.pick({1e-6F, 0.1F}));
  compressor.hadamard = trial.spoils() || (width <= 128 && std::has_single_bit<unsigned>(width) && trial.flag());

  const int slots = batch.requests() + trial.below(2), ring = groups * ratio + trial.below(3);
  call.state = trial.output(trial.pick({DType::kFloat32, type}), {slots, ring, 2 * channels});
  if (trial.flag()) call.options.state_slots = draw_slots(trial, {batch.requests()}, {.pages = slots, .page_size = 1});
  const auto run = [&](const Context& context) {
    return compress_kv(call.values, call.gates, compressor, call.state, call.stream, call.options, context);
  };
  trial.check(run, [&] { expect_compressed(call); });
}

void fuzz_index_topk(Trial& trial) {
  // Keys are shared out among threads only when there are thousands.
  const bool long_rows = trial.one_in(8);
  const int heads = trial.size(1, long_rows ? 4 : 70), width = draw_width(trial, long_rows ? 12 : 256);
  const Batch batch = draw_batch(trial, long_rows ? 2 : 12);
  const int most_keys = std::min(long_rows ? 9000 : 900, 400'000 / (std::max(batch.tokens, 1) * (heads + 8) * width));
  const int topk = trial.size(0, std::min(most_keys, trial.flag() ? 700 : 20));
  const DType type = trial.one_in(4) ? DType::kFloat8E4M3 : trial.float_type();

  Indexing call{.options = {batch.cu_seqlens_q, batch.q_lens}};
  call.q = trial.input(type, batch.token_axes + heads + width);
  call.weights = trial.floats(batch.token_axes + heads);
  call.out = trial.output(trial.pick({DType::kInt32, DType::kInt64}), batch.token_axes + topk);
  if (trial.flag()) call.options.scores = trial.output(DType::kFloat32, batch.token_axes + topk);
  const auto draw_stream = [&](int row_width) {
    Paging paging = draw_paging(trial, draw_addressing(trial), draw_lengths(trial, batch.requests(), most_keys));
    paging.cache.width = row_width;
    paging.stream.cache =
        draw_cache(trial, paging.cache, {.floats = trial.float_type(), .may_scale_channels = false, .one_part = true});
    return paging.stream;
  };
  call.keys = draw_stream(width);
  draw_ratio(trial, batch, call.keys);
  draw_window(trial, batch, most_keys, call.keys);
  if (trial.one_in(4)) call.keys.mask = draw_mask(trial, batch.token_axes + most_keys);
  if (trial.one_in(3)) call.options.slots_in = trial.flag() ? draw_stream(1) : call.keys;
  const auto run = [&](const Context& context) {
    return index_topk(call.q, call.weights, call.keys, call.out, call.options, context);
  };
  trial.check(run, [&] { expect_indexed(call, trial.context()); });
}

}  // namespace attnkit::fuzz
