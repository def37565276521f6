// The indexer.
#include <attnkit/sparse_inputs.h>

#include <map>

#include "rows.h"
#include "streams.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

struct Indexing {
  Tensor q, weights, out;
  KeyStream keys;
  IndexOptions options;
};

// Each 32 numbers as they read after a round trip through MXFP4.
Row through_mxfp4(Row row) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (size_t first = 0; first < row.size(); first += 32) {
    const std::span group = std::span(row).subspan(first, 32);
    const double largest = largest_magnitude(group).value;
    double scale = 0x1p-126;
    while (static_cast<float>(largest) / 6 > scale) scale *= 2;
    for (Real& x : group) {
      const auto distance = [&](int code) { return std::abs(kMagnitudes[code] * scale - x.size()); };
      int nearest = 0;
      for (const int code : {2, 4, 6, 1, 3, 5, 7}) nearest = distance(code) < distance(nearest) ? code : nearest;
      x = std::isfinite(largest) ? std::copysign(kMagnitudes[nearest] * scale, x.value) : NAN;
    }
  }
  return row;
}

// By position, or by block.
using Scores = std::map<int64_t, Real>;

// For a token's only list, or for that of one head.
Scores score_keys(const Indexing& call, const StreamModel& keys, const Token& token, int64_t list) {
  if (!token) return {};
  std::vector<Row> q;
  for (int64_t head = list; head < (call.weights ? call.q.size(-2) : list + 1); ++head) {
    q.push_back(read_row(call.q, token.at + head));
    if (call.keys.cache.format == Format::kMxfp4Indexer) q.back() = through_mxfp4(q.back());
  }
  const Row weights = read_row(call.weights, token.at);
  Scores scores;
  for (const StreamModel::Key key : keys.select(token)) {
    const Row row = keys.cache().read(key.slot, 0);
    Row matches;
    for (const Row& query : q) matches.push_back(max(dot(query, row), 0));
    scores[key.position] = (call.weights ? dot(matches, weights) : dot(q[0], row)) + key.term;
  }
  return scores;
}

Scores in_blocks(const Scores& keys, const IndexOptions& options) {
  Scores blocks;
  for (const auto& [position, score] : keys) {
    Real& best = blocks.try_emplace(position / options.block_size, score).first->second;
    best = std::isnan(best.value) ? score : std::isnan(score.value) ? best : max(best, score);
  }
  int64_t newest = options.newest_blocks < 0 ? options.block_size > 1 : options.newest_blocks;
  for (auto block = blocks.rbegin(); block != blocks.rend() && newest-- > 0; ++block) block->second = INFINITY;
  return blocks;
}

// Scores that float32 cannot tell apart may rank either way, so the list is checked, not predicted.
Row check_list(const Scores& visible, std::span<const int64_t> listed) {
  Row chosen;
  double worst_in = INFINITY, best_out = -INFINITY;
  for (const auto& [index, score] : visible) {
    if (chosen.size() < listed.size() && listed[chosen.size()] == index) {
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

// Contiguous int64 in the shape of an output.
struct Positions {
  std::vector<int64_t> values;
  Tensor tensor;

  explicit Positions(const Tensor& like) : values(like ? like.elements() : 0) {
    if (!like) return;
    tensor = Tensor(values.data(), DType::kInt64, {0});
    tensor.rank = like.rank;
    tensor.shape = like.shape;
    for (int64_t axis = like.rank - 1, stride = 1; axis >= 0; stride *= like.shape[axis--])
      tensor.strides[axis] = stride;
  }

  std::span<const int64_t> list(int64_t number) const {
    return std::span(values).subspan(number * tensor.size(-1), tensor.size(-1));
  }
};

void expect_indexed(const Indexing& call, const Context& context) {
  const IndexOptions& options = call.options;
  if (call.out.elements() == 0 && (!options.rows || options.rows.elements() == 0)) return;
  // A second call gives the positions behind the outputs, which may hold slots.
  const Positions out(call.out), rows(options.rows);
  index_topk(call.q, call.weights, call.keys, out.tensor,
             {options.cu_seqlens_q, options.q_lens, {}, {}, options.block_size, options.newest_blocks, rows.tensor},
             {.executor = context.executor, .kernel_set = context.kernel_set});

  const StreamModel keys(call.keys);
  const std::optional<StreamModel> target =
      options.slots_in.cache.data ? std::optional(StreamModel(options.slots_in)) : std::nullopt;
  int64_t number = 0;
  for (const Token& token : list_tokens(shape_of(call.q).slice(0, -2), options.cu_seqlens_q, options.q_lens)) {
    for (int64_t list = 0; list < (call.weights ? 1 : call.q.size(-2)); ++list, ++number) {
      const Index place = call.weights ? token.at : token.at + list;
      const auto expect_list = [&](const Tensor& output, std::span<const int64_t> listed, bool physical) {
        for (int64_t entry = 0; int64_t index : listed) {
          if (physical && index >= 0)
            index = index < target->length(token.request) ? target->slot(token.request, 0, index) : -1;
          at(output, place + entry++).expect_integer(index);
        }
      };
      const Scores scores = score_keys(call, keys, token, list);
      if (call.out.size(-1) > 0) {
        const Row chosen = check_list(in_blocks(scores, options), out.list(number));
        if (options.scores) expect_row(options.scores, place, chosen);
        expect_list(call.out, out.list(number), target && options.block_size == 1);
      }
      if (!options.rows) continue;
      check_list(scores, rows.list(number));
      expect_list(options.rows, rows.list(number), target.has_value());
    }
  }
}

}  // namespace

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
  const bool summed = heads > 20 || !trial.one_in(4);
  if (summed) call.weights = trial.floats(batch.token_axes + heads);
  const Index lists = summed ? batch.token_axes : batch.token_axes + heads;
  const auto draw_output = [&](int entries) {
    return trial.output(trial.pick({DType::kInt32, DType::kInt64}), lists + entries);
  };
  call.out = draw_output(topk);
  if (trial.flag()) call.options.scores = trial.output(DType::kFloat32, lists + topk);
  if (trial.one_in(3)) call.options.rows = draw_output(trial.size(0, 40));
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
  const int search = trial.below(4), block_size = trial.pick({8, 1, 3, 64, 200});
  if (search == 2) {
    call.options.block_size = trial.number(block_size);
    call.options.newest_blocks = trial.number(std::min(trial.pick({-1, 0, 1, 3}), topk));
  } else if (search == 3) {
    const int blocks = most_keys / block_size + 1;
    call.keys.block_size = trial.number(block_size);
    call.keys.indices =
        trial.integers(batch.token_axes + trial.size(0, blocks), [&] { return trial.noise(-1, blocks); });
    if (trial.flag()) call.keys.index_lens = trial.integers(batch.token_axes, [&] { return trial.noise(0, blocks); });
  }
  if ((search != 2 || call.options.rows) && trial.one_in(3))
    call.options.slots_in = trial.flag() ? draw_stream(1) : call.keys;
  const auto run = [&](const Context& context) {
    return index_topk(call.q, call.weights, call.keys, call.out, call.options, context);
  };
  trial.check(run, [&] { expect_indexed(call, trial.context()); });
}

}  // namespace attnkit::fuzz
