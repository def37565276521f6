// The compressor.
#include <attnkit/sparse_inputs.h>

#include <bit>
#include <map>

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
Row pooled_row(const Compression& call, int64_t row, int64_t width,
               const std::function<double(int64_t, int64_t)>& token) {
  const Compressor& compressor = call.compressor;
  const int64_t ratio = call.stream.ratio, channels = call.values.size(-1);
  require(channels == width || channels == 2 * width, "accepted tokens of the wrong width");
  Row pooled;
  for (int64_t c = 0; c < width; ++c) {
    Row values, weights;
    for (int64_t t = (channels > width && row > 0 ? row - 1 : row) * ratio; t < (row + 1) * ratio; ++t) {
      const int64_t channel = t < row * ratio ? c : channels - width + c;
      values.emplace_back(token(t, channel));
      const double bias = compressor.position_bias ? at(compressor.position_bias, {t % ratio, channel}).real() : 0;
      weights.push_back(exp(Real(token(t, channels + channel)) + bias));
    }
    pooled.push_back(dot(weights, values) / dot(weights, Row(weights.size(), 1)));
  }
  return compressor.gain ? normalised(pooled, read_row(compressor.gain), {}, compressor.epsilon) : pooled;
}

Row finished_row(const Compressor& compressor, const Row& pooled, const Index& position) {
  const Row turned = rotated(pooled, read_row(compressor.cos, position), read_row(compressor.sin, position),
                             {.pairing = compressor.pairing, .leading = compressor.leading});
  return compressor.hadamard ? hadamard_of(turned) : turned;
}

// The slot or the page of the state that keeps a position. Negative if none does.
int64_t state_page(const Compression& call, int64_t request, int64_t position) {
  const auto& [slots, table] = std::tie(call.options.state_slots, call.options.state_table);
  if (table) return at(table, {request, position / call.state.size(1)}).integer();
  return slots ? at(slots, {request}).integer() : request;
}

void expect_compressed(const Compression& call) {
  const StreamModel stream(call.stream);
  const CompressOptions& options = call.options;
  const int64_t channels = call.values.size(-1), width = stream.cache().width(), ratio = call.stream.ratio;
  const int64_t kept = call.state.size(1);
  const std::vector<Token> tokens =
      list_tokens(shape_of(call.values).slice(0, -1), options.cu_seqlens_q, options.q_lens);
  std::vector<CacheModel::Written> rows;
  std::map<std::pair<int64_t, int64_t>, std::vector<const Token*>> saved;
  const auto given = [&](const Token& token, int64_t c) {
    return at(c < channels ? call.values : call.gates, token.at + c % channels).real();
  };
  for (const Token& token : tokens) {
    Row latent(width);
    if (token && (options.state_table || state_page(call, token.request, 0) >= 0)) {
      const int64_t position = stream.covered(token.request) + token.from_end, here = &token - tokens.data();
      require(position >= 0, "accepted lengths that leave out the call's tokens");
      const auto channel_of = [&](int64_t other, int64_t c) {
        const int64_t place = here - (position - other);
        if (place >= 0 && tokens[place].request == token.request) return given(tokens[place], c);
        return at(call.state, {state_page(call, token.request, other), other % kept, c}).real();
      };
      const int64_t page = state_page(call, token.request, position), row = position / ratio;
      if (options.state_table ? page >= 0 : -token.from_end <= kept) saved[{page, position % kept}].push_back(&token);
      if ((position + 1) % ratio == 0) {
        latent = pooled_row(call, row, width, channel_of);
        rows.push_back({stream.slot(token.request, 0, row), 0, finished_row(call.compressor, latent, {row * ratio})});
      }
    }
    if (options.latents) expect_row(options.latents, token.at, latent);
  }
  for (const auto& [place, writers] : saved) {
    require(writers.size() == 1 || options.state_table, "accepted two requests in one slot");
    for (int64_t c = 0; c < 2 * channels; ++c) {
      const Element stored = at(call.state, {place.first, place.second, c});
      writers.size() == 1 ? stored.expect(given(*writers[0], c)) : stored.expect_anything();
    }
  }
  stream.cache().expect(rows);
}

// A ring for each request, or pages. Some fresh tokens have no page, nor have those that no row pools any more.
void draw_state(Trial& trial, const Batch& batch, const std::vector<int64_t>& ends, int pooled, Compression& call,
                DType type, int channels) {
  const DType state_type = trial.pick({DType::kFloat32, type});
  if (!trial.one_in(3)) {
    const int slots = batch.requests() + trial.below(2);
    call.state = trial.output(state_type, {slots, pooled + trial.below(3), 2 * channels});
    if (trial.flag())
      call.options.state_slots = draw_slots(trial, {batch.requests()}, {.pages = slots, .page_size = 1});
    return;
  }
  const int size = trial.pick({4, 1, 3, 16});
  const int64_t columns = (ends.empty() ? 0 : std::ranges::max(ends)) / size + 1;
  std::vector<int64_t> table;
  int64_t pages = 0;
  for (int request = 0; request < batch.requests(); ++request) {
    const int64_t start = ends[request] - batch.used[request];
    for (int64_t first = 0; first < columns * size; first += size) {
      const bool read = first < start && first + size > start - pooled;
      table.push_back(read || (first >= start && first < ends[request] && trial.noise(0, 3) != 0) ? pages++ : -1);
    }
  }
  const std::vector<int64_t> order = trial.shuffled(pages + 1);
  for (int64_t& page : table) page = page < 0 ? page : order[page];
  call.state = trial.output(state_type, {pages + 1, size, 2 * channels});
  call.options.state_table = trial.integers({batch.requests(), columns}, table);
}

}  // namespace

void fuzz_compress_kv(Trial& trial) {
  const int width = draw_width(trial, 600), groups = 1 + trial.flag(), channels = groups * width;
  const int ratio = trial.pick({4, 1, 2, 3, width > 128 ? 8 : 40});
  const Batch batch = draw_batch(trial, std::min(120, 6000 / width));
  std::vector<int64_t> lengths, residual, ends;
  int64_t furthest = 0;
  for (const int64_t used : batch.used) {
    const int64_t covered = used + trial.size(0, 3 * ratio);
    lengths.push_back(covered / ratio);
    residual.push_back(covered % ratio);
    ends.push_back(covered);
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
  if (!trial.one_in(3)) compressor.position_bias = trial.floats({ratio, channels});
  if (!trial.one_in(3)) compressor.gain = trial.floats({width});
  if (trial.flag()) {
    const Index table{furthest + 1, trial.size(0, std::min(width / 2, 40))};
    compressor.cos = trial.floats(table);
    compressor.sin = trial.floats(table);
  }
  compressor.epsilon = trial.real(trial.pick({1e-6F, 0.1F}));
  compressor.hadamard = trial.spoils() || (width <= 128 && std::has_single_bit<unsigned>(width) && trial.flag());
  compressor.pairing = trial.pick({Pairing::kAdjacent, Pairing::kHalves});
  compressor.leading = trial.flag();

  draw_state(trial, batch, ends, groups * ratio, call, type, channels);
  if (trial.flag()) call.options.latents = trial.output(trial.float_type(), batch.token_axes + width);
  const auto run = [&](const Context& context) {
    return compress_kv(call.values, call.gates, compressor, call.state, call.stream, call.options, context);
  };
  trial.check(run, [&] { expect_compressed(call); });
}

}  // namespace attnkit::fuzz
