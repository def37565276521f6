// The operators that pad and unpad.
#include <attnkit/padding.h>

#include <numeric>

#include "streams.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

struct Sequences {
  explicit Sequences(Draw& draw)
      : type(static_cast<DType>(1 + draw.below(static_cast<int>(DType::kFloat64)))),
        count(draw.size(0, 6)),
        places(draw.size(0, 20)) {
    for (int axes = draw.below(4); axes > 0; --axes) row = row + draw.size(0, axes == 1 ? 70 : 3);
    const std::vector<int64_t> lengths = draw_lengths(draw, count, places);
    tokens = std::accumulate(lengths.begin(), lengths.end(), int64_t{draw.below(3)});
    lens = draw.integers(lengths);
  }

  Index padded() const { return Index{count, places} + row; }
  Index packed() const { return Index{tokens} + row; }

  // Where each sequence starts, and the total.
  std::vector<int64_t> starts() const {
    std::vector<int64_t> all{0};
    for (int64_t b = 0; b < lens.size(0); ++b) {
      const int64_t length = at(lens, {b}).integer();
      require(length >= 0 && length < int64_t{1} << 31, "accepted a bad length");
      all.push_back(all.back() + length);
    }
    return all;
  }

  DType type;
  int count, places;
  int64_t tokens = 0;
  Index row;
  Tensor lens;
};

// Row `to` of `out` must be row `from` of `source`, or zeros if there is none.
void expect_moved(const Tensor& out, const Index& to, const Tensor& source, const std::optional<Index>& from) {
  for_each_index(shape_of(out).slice(to.rank()), [&](const Index& rest) {
    from ? at(out, to + rest).expect_copy_of(at(source, *from + rest)) : at(out, to + rest).expect_integer(0);
  });
}

void expect_unpadded(const Sequences& batch, const Tensor& padded, const Tensor& out, const UnpadOptions& options) {
  const std::vector<int64_t> starts = batch.starts();
  require(starts.back() <= out.size(0), "accepted too few rows");
  for (int64_t b = 0; options.cu_seqlens && b < std::ssize(starts); ++b) {
    at(options.cu_seqlens, {b}).expect_integer(starts[b]);
  }
  for (int64_t i = 0; i < out.size(0); ++i) {
    const int64_t b = std::upper_bound(starts.begin(), starts.end(), i) - starts.begin() - 1;
    const bool spare = i >= starts.back();
    expect_moved(out, {i}, padded, spare ? std::nullopt : std::optional(Index{b, i - starts[b]}));
    const int64_t offset = spare ? 0 : b * padded.size(1) - starts[b];
    if (options.padding_offsets) at(options.padding_offsets, {i}).expect_integer(offset);
  }
}

}  // namespace

void fuzz_unpad(Trial& trial) {
  const Sequences batch(trial);
  const Tensor padded = trial.input(batch.type, batch.padded()), out = trial.output(batch.type, batch.packed());
  UnpadOptions options;
  if (trial.flag()) options.cu_seqlens = trial.output(DType::kInt32, {batch.count + 1});
  if (trial.flag()) options.padding_offsets = trial.output(DType::kInt32, {batch.tokens});
  trial.check([&](const Context& context) { return unpad(padded, batch.lens, out, options, context); },
              [&] { expect_unpadded(batch, padded, out, options); });
}

void fuzz_repad(Trial& trial) {
  const Sequences batch(trial);
  const Tensor packed = trial.input(batch.type, batch.packed()), out = trial.output(batch.type, batch.padded());
  const auto reference = [&] {
    const std::vector<int64_t> starts = batch.starts();
    for_each_index(shape_of(out).slice(0, 2), [&](const Index& place) {
      const int64_t token = starts.at(place[0]) + place[1];
      expect_moved(out, place, packed, token < starts.at(place[0] + 1) ? std::optional(Index{token}) : std::nullopt);
    });
  };
  trial.check([&](const Context& context) { return repad(packed, batch.lens, out, context); }, reference);
}

void fuzz_last_tokens(Trial& trial) {
  const Sequences batch(trial);
  const Tensor packed = trial.input(batch.type, batch.packed());
  const Tensor out = trial.output(batch.type, Index{batch.count} + batch.row);
  const auto reference = [&] {
    const std::vector<int64_t> starts = batch.starts();
    for (int64_t b = 0; b < out.size(0); ++b) {
      const int64_t end = starts.at(b + 1);
      expect_moved(out, {b}, packed, end > starts[b] ? std::optional(Index{end - 1}) : std::nullopt);
    }
  };
  trial.check([&](const Context& context) { return last_tokens(packed, batch.lens, out, context); }, reference);
}

void fuzz_la_preprocess(Trial& trial) {
  const DType type = trial.pick({DType::kBFloat16, DType::kFloat16});
  Tensor in[3], out[3];
  for (int i = 0; i < 3; ++i) {
    const int batch = trial.size(0, 2), tokens = trial.size(0, 20), heads = trial.size(0, 3), width = trial.size(0, 70);
    in[i] = trial.input(type, {batch, tokens, heads, width});
    out[i] = trial.output(DType::kFloat16, {batch, heads, tokens + trial.size(0, 20), width});
  }
  const auto reference = [&] {
    for (int i = 0; i < 3; ++i) {
      for_each_index(shape_of(out[i]), [&](const Index& to) {
        at(out[i], to).expect(to[2] < in[i].size(1) ? at(in[i], {to[0], to[2], to[1], to[3]}).real() : 0);
      });
    }
  };
  trial.check(
      [&](const Context& context) { return la_preprocess(in[0], in[1], in[2], out[0], out[1], out[2], context); },
      reference);
}

}  // namespace attnkit::fuzz
