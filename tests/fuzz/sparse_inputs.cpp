// The compressor.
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

}  // namespace attnkit::fuzz
