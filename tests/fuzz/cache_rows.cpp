// The operators that write a cache and read it back.
#include <attnkit/cache_rows.h>

#include "caches.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

// Slots, and the shape of the caches that they name.
struct Slots {
  explicit Slots(Draw& draw) : heads(draw.pick({1, 1, 2, 5})), tokens(draw.size(0, draw.one_in(8) ? 150 : 12)) {
    const bool per_head = draw.one_in(4);
    cache = {.pages = draw.size(0, 6),
             .page_size = draw.size(1, 20),
             .heads = per_head && draw.flag() ? 1 : heads,
             .served_heads = per_head ? heads : 0};
    tensor = draw_slots(draw, per_head ? Index{tokens, heads} : Index{tokens}, cache);
    rows = heads == 1 && draw.flag() ? Index{tokens} : Index{tokens, heads};
  }

  Cache draw_rows_of(Draw& draw, int width, bool written) const {
    CacheShape shape = cache;
    shape.width = width;
    return draw_cache(draw, shape, {.floats = draw.float_type(), .written = written});
  }

  // Calls body({token, head}, slot).
  template <class Body>
  void for_each(const CacheModel& model, const Body& body) const {
    for_each_index({tensor.size(0), tensor.rank == 2 ? tensor.size(1) : model.heads()},
                   [&](const Index& index) { body(index, at(tensor, index.slice(0, tensor.rank)).integer()); });
  }

  int heads, tokens;
  CacheShape cache;
  Tensor tensor;
  Index rows;
};

int draw_row_width(Draw& draw) { return draw.one_in(40) ? draw.size(1, 1100) : draw_width(draw, 576); }

// Floats, or codes if the cache takes them.
DType draw_source_type(Draw& draw, const Cache& cache) {
  const bool takes_codes = cache.data && cache.format == Format::kPlain && !cache.rope && cache.scale.rank < 3;
  return takes_codes && draw.flag() ? cache.data.dtype : draw.float_type();
}

void expect_written(const Slots& slots, const Cache& cache, const Tensor& first, const Tensor& second = {}) {
  const CacheModel model(cache);
  std::vector<CacheModel::Written> rows;
  slots.for_each(model, [&](const Index& index, int64_t slot) {
    if (slot < 0) return;
    const auto row_of = [&](const Tensor& source) { return read_row(source, index.slice(0, source.rank - 1)); };
    const Row row = joined(row_of(first), row_of(second));
    const int64_t cut = first.size(-1);
    rows.push_back(
        {slot, index[1], row, size_of(first.dtype) == 1 ? 0 : cut, size_of(second.dtype) == 1 ? std::ssize(row) : cut});
  });
  model.expect(rows);
}

}  // namespace

void fuzz_write_kv(Trial& trial) {
  const Slots slots(trial);
  Tensor rows[2];
  Cache caches[2];
  for (int i = 0, count = 1 + trial.flag(); i < count; ++i) {
    const int width = draw_row_width(trial);
    caches[i] = slots.draw_rows_of(trial, width, true);
    rows[i] = trial.input(draw_source_type(trial, caches[i]), slots.rows + width);
  }
  trial.check(
      [&](const Context& context) { return write_kv(rows[0], rows[1], caches[0], caches[1], slots.tensor, context); },
      [&] {
        expect_written(slots, caches[0], rows[0]);
        if (rows[1] || caches[1].data) expect_written(slots, caches[1], rows[1]);
      });
}

void fuzz_write_mla(Trial& trial) {
  const Slots slots(trial);
  const int width = draw_row_width(trial), rope_width = trial.size(0, width - 1);
  const Cache cache = slots.draw_rows_of(trial, width, true);
  const Tensor latent = trial.input(draw_source_type(trial, cache), slots.rows + (width - rope_width));
  const Tensor rope = rope_width > 0 ? trial.input(trial.float_type(), slots.rows + rope_width) : Tensor();
  trial.check([&](const Context& context) { return write_mla(latent, rope, cache, slots.tensor, context); },
              [&] { expect_written(slots, cache, latent, rope); });
}

void fuzz_read_cache(Trial& trial) {
  const Slots slots(trial);
  const int width = draw_row_width(trial);
  const Cache cache = slots.draw_rows_of(trial, width, false);
  const Tensor out = trial.output(trial.float_type(), slots.rows + width);
  trial.check([&](const Context& context) { return read_cache(cache, slots.tensor, out, context); },
              [&] {
                const CacheModel model(cache);
                slots.for_each(model, [&](const Index& index, int64_t slot) {
                  const Row row = slot < 0 ? Row(model.width()) : model.read(slot, index[1]);
                  expect_row(out, index.slice(0, out.rank - 1), row);
                });
              });
}

}  // namespace attnkit::fuzz
