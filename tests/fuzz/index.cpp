// The indexer.
#include <attnkit/sparse_inputs.h>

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
