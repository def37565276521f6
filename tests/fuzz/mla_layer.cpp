// The operators on either side of latent attention, and the one that packs their weights.
#include <attnkit/mla_layer.h>

#include "caches.h"
#include "rows.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

// Often one that tiles hold.
int draw_extent(Draw& draw, int most) { return draw.flag() ? draw.size(1, most) : 16 * draw.size(1, most / 16); }

WeightLayout draw_layout(Draw& draw, int64_t rows, int64_t columns) {
  const WeightLayout layout = draw.pick({WeightLayout::kPlain, WeightLayout::kTiled, WeightLayout::kNZ});
  const bool tileable = rows % 16 == 0 && columns % 4 == 0;
  return layout == WeightLayout::kTiled && !tileable ? WeightLayout::kPlain : layout;
}

Projection draw_matrix(Draw& draw, DType type, const Index& heads, int rows, int columns) {
  Projection matrix;
  matrix.layout = draw_layout(draw, rows, columns);
  const int strip = draw.pick({16, 32, 4});
  const Index shape =
      matrix.layout == WeightLayout::kNZ ? Index{(columns + strip - 1) / strip, rows, strip} : Index{rows, columns};
  const Strides strides = matrix.layout == WeightLayout::kTiled ? Strides::kContiguous : Strides::kAny;
  matrix.weight = draw.input(type, heads + shape, strides);
  if (draw.spoils()) matrix.layout = static_cast<WeightLayout>(draw.below(4));
  return matrix;
}

Projection draw_linear(Draw& draw, DType type, int rows, int columns, bool fixed_input = false) {
  Projection linear = draw_matrix(draw, type, {}, rows, columns);
  if (type == DType::kInt8) {
    const DType scale_type = draw.pick({DType::kFloat32, DType::kInt64});
    linear.scale = draw.scales(scale_type, {rows}, fixed_input ? 0x1p-13 : 0x1p-7);
  } else if (type == DType::kFloat8E4M3) {
    linear.scale = draw.scales(DType::kFloat32, {draw.flag() ? rows : (rows + 127) / 128, (columns + 127) / 128}, 0.5);
  }
  if (draw.one_in(3))
    linear.bias = fixed_input && draw.flag() ? draw.input(DType::kInt32, {rows}) : draw.floats({rows});
  return linear;
}

int64_t rows_of(const Projection& matrix) { return matrix.weight.size(-2); }

Element element(const Projection& matrix, const Index& head, int64_t r, int64_t c) {
  const Tensor& weight = matrix.weight;
  const int64_t last = weight.size(-1);
  if (matrix.layout == WeightLayout::kPlain) return at(weight, head + r + c);
  if (matrix.layout == WeightLayout::kNZ) return at(weight, head + c / last + r + c % last);
  require(matrix.layout == WeightLayout::kTiled, "accepted an unknown layout");
  const int64_t group = weight.dtype == DType::kInt8 ? 4 : weight.dtype == DType::kBFloat16 ? 2 : 1;
  const int64_t flat = r / 16 * 16 * last + (c / group * 16 + r % 16) * group + c % group;
  return at(weight, head + flat / last + flat % last);
}

double scale_of(const Projection& matrix, int64_t r, int64_t c) {
  if (!matrix.scale) return 1;
  if (matrix.weight.dtype == DType::kInt8) return as_scale(at(matrix.scale, {r})).real();
  return at(matrix.scale, {matrix.scale.size(0) == rows_of(matrix) ? r : r / 128, c / 128}).real();
}

// A matrix, or one head's, read once for all tokens. int8 rows hold codes.
std::vector<Row> read_matrix(const Projection& matrix, const Index& head, int64_t columns, DType type) {
  std::vector<Row> rows(rows_of(matrix), Row(columns));
  for_each_index({rows_of(matrix), columns}, [&](const Index& at) {
    Real& x = rows[at[0]][at[1]] = element(matrix, head, at[0], at[1]).real();
    if (matrix.weight.dtype != DType::kFloat8E4M3) return;
    x.value *= scale_of(matrix, at[0], at[1]);
    x.error = std::abs(nearest(x.value, type) - x.value) + kStep * x.size();
  });
  return rows;
}

Row times(const std::vector<Row>& matrix, const Row& x) {
  Row result;
  for (const Row& row : matrix) result.push_back(dot(row, x));
  return result;
}

Row all_rounded(Row row, DType type) {
  for (Real& x : row) x = rounded(x, type);
  return row;
}

Real to_int8(Real x) {
  return through(x, [](double y) { return std::nearbyint(std::clamp(nearest(y, DType::kFloat16), -128., 127.)); });
}

class Linear {
 public:
  Linear(const Projection& given, int64_t columns, DType type, const Tensor& input_scale, const Tensor& input_offset)
      : given_(given),
        type_(type),
        input_scale_(input_scale),
        input_offset_(input_offset),
        matrix_(read_matrix(given, {}, columns, type)) {}

  Row operator()(Row x) const {
    const bool integer = given_.weight.dtype == DType::kInt8;
    Real step = 1;
    if (integer) {
      const Real scale = input_scale_ ? only_element(input_scale_) : largest_magnitude(x) / 127;
      for (Real& code : x) code = to_int8(code * (1 / scale) + (input_offset_ ? only_element(input_offset_) : 0));
      if (!input_scale_) step = scale;
    }
    Row y = times(matrix_, integer ? x : all_rounded(x, type_));
    for (int64_t r = 0; r < std::ssize(y); ++r) {
      const double bias = given_.bias ? at(given_.bias, {r}).real() : 0;
      const Real scale = integer ? step * scale_of(given_, r, 0) : 1;
      y[r] = given_.bias.dtype == DType::kInt32 ? (y[r] + bias) * scale : y[r] * scale + bias;
    }
    return all_rounded(y, type_);
  }

 private:
  static double only_element(const Tensor& tensor) {
    return at(tensor, Index{0, 0, 0, 0, 0, 0}.slice(0, tensor.rank)).real();
  }

  const Projection& given_;
  DType type_;
  const Tensor &input_scale_, &input_offset_;
  std::vector<Row> matrix_;
};

struct Preprocess {
  Tensor hidden, cos, sin, slots, out;
  MlaWeights weights;
  Cache cache;
  MlaPreprocessOptions options;

  // The last channels of x, turned, with a pair at i and i + Dr / 2.
  Row turned(const Row& x, int64_t count, int64_t token) const {
    const Real* first = x.data() + x.size() - count;
    const int64_t half = count / 2;
    Row result(count);
    for (int64_t i = 0; i < count; ++i) {
      const auto channel = [&](int64_t c) {
        return first[weights.pairing == Pairing::kAdjacent ? c % half * 2 + c / half : c];
      };
      const Real partner = i < half ? -channel(i + half) : channel(i - half);
      result[i] = cos ? channel(i) * at(cos, {token, i}).real() + partner * at(sin, {token, i}).real() : channel(i);
    }
    return result;
  }

  void expect_queries(int64_t token, const Row& all, const std::vector<std::vector<Row>>& k_up, int64_t rotary) const {
    const int64_t plain = rows_of(weights.k_up), rank = weights.kv_norm.size(0);
    require(std::ssize(all) == std::ssize(k_up) * (plain + rotary), "accepted a q_up of the wrong height");
    for (int64_t head = 0; head < std::ssize(k_up); ++head) {
      const Row q(all.begin() + head * (plain + rotary), all.begin() + (head + 1) * (plain + rotary));
      Row absorbed;
      for (int64_t c = 0; c < rank; ++c) {
        Sum sum;
        for (int64_t r = 0; r < plain; ++r) sum.add(q[r] * k_up[head][r][c]);
        const Real x = sum.total();
        absorbed.push_back(options.out_scale ? to_int8(rounded(x, hidden.dtype) * at(options.out_scale, {head}).real())
                                             : x);
      }
      const Row rope = turned(q, rotary, token);
      if (options.out_rope) expect_row(options.out_rope, {token, head}, rope);
      expect_row(out, {token, head}, options.out_rope ? absorbed : joined(absorbed, rope));
    }
  }

  void expect() const {
    const MlaWeights& w = weights;
    const DType type = hidden.dtype;
    const int64_t width = hidden.size(1), rank = w.kv_norm.size(0), rotary = rows_of(w.kv_down) - rank;
    require(rotary >= 0 && rotary % 2 == 0, "accepted a kv_down of the wrong height");
    const Linear kv_down(w.kv_down, width, type, w.hidden_scale, w.hidden_offset);
    const Linear q_first(w.q_down.weight ? w.q_down : w.q_up, width, type, w.hidden_scale, w.hidden_offset);
    std::optional<Linear> q_second;
    if (w.q_down.weight) q_second.emplace(w.q_up, rows_of(w.q_down), type, w.q_latent_scale, w.q_latent_offset);
    std::vector<std::vector<Row>> k_up;
    for (int64_t head = 0; head < w.k_up.weight.size(0); ++head)
      k_up.push_back(read_matrix(w.k_up, {head}, rank, type));

    std::vector<CacheModel::Written> keys;
    for (int64_t token = 0; token < hidden.size(0); ++token) {
      Row x = read_row(hidden, {token});
      if (w.input_norm) x = normalised(x, read_row(w.input_norm), read_row(w.input_norm_bias), w.input_epsilon);
      Row q = q_first(x);
      if (q_second) {
        q = normalised(q, read_row(w.q_norm), read_row(w.q_norm_bias), w.latent_epsilon);
        if (options.q_latent) expect_row(options.q_latent, {token}, q);
        q = (*q_second)(q);
      }
      expect_queries(token, q, k_up, rotary);
      const Row kv = kv_down(x);
      const Row latent = normalised({kv.begin(), kv.begin() + rank}, read_row(w.kv_norm), {}, w.latent_epsilon);
      const int64_t slot = at(slots, {token}).integer();
      if (slot >= 0) keys.push_back({slot, 0, joined(latent, turned(kv, rotary, token))});
    }
    // An int8 code is rounded to float16 first.
    CacheModel(cache).expect(keys, cache.data.dtype == DType::kInt8 ? 0x1p-5 : 0);
  }
};

void draw_quantizer(Draw& draw, Tensor& scale, Tensor& offset) {
  scale = draw.scales(draw.float_type(), draw.flag() ? Index{1} : Index{}, 1. / 48);
  if (draw.flag()) offset = draw.input(DType::kInt8, {1});
}

struct LayerShape {
  explicit LayerShape(Draw& draw)
      : type(draw.float_type()),
        packable(draw.one_in(12)),
        tokens(draw.size(0, packable         ? 3
                            : draw.one_in(8) ? 300
                                             : 20)),
        most(tokens > 20 ? 20 : 70),
        heads(draw.size(1, 3)),
        rotary(packable ? 64 : 2 * draw.size(0, 16)),
        rank(packable ? draw.pick({512, 448, 64}) : draw_extent(draw, most)),
        plain(draw_extent(draw, 20)),
        value(draw_extent(draw, most)),
        cache{.pages = draw.size(0, 5), .page_size = draw.size(1, 20), .width = rank + rotary} {}

  DType type;
  bool packable;
  int tokens, most, heads, rotary, rank, plain, value;
  CacheShape cache;
};

MlaWeights draw_down_weights(Draw& draw, const LayerShape& shape, int width, int q_rank) {
  const auto draw_type = [&] { return draw.pick({shape.type, DType::kInt8, DType::kFloat8E4M3}); };
  const DType first = draw_type(), second = q_rank > 0 ? draw_type() : first;
  const bool fixed = first == DType::kInt8 && draw.flag(), fixed_latent = second == DType::kInt8 && draw.flag();
  const int query_rows = shape.heads * (shape.plain + shape.rotary);
  MlaWeights weights{.pairing = draw.pick({Pairing::kAdjacent, Pairing::kHalves})};
  weights.kv_down = draw_linear(draw, first, shape.rank + shape.rotary, width, fixed);
  if (fixed) draw_quantizer(draw, weights.hidden_scale, weights.hidden_offset);
  if (q_rank > 0) {
    weights.q_down = draw_linear(draw, first, q_rank, width, fixed);
    weights.q_norm = draw.floats({q_rank});
    if (draw.one_in(3)) weights.q_norm_bias = draw.floats({q_rank});
    if (fixed_latent) draw_quantizer(draw, weights.q_latent_scale, weights.q_latent_offset);
  }
  weights.q_up = draw_linear(draw, second, query_rows, q_rank > 0 ? q_rank : width, q_rank > 0 ? fixed_latent : fixed);
  if (draw.flag()) {
    weights.input_norm = draw.floats({width});
    if (draw.flag()) weights.input_norm_bias = draw.floats({width});
  }
  weights.input_epsilon = draw.real(draw.pick({1e-6F, 0.3F}));
  weights.latent_epsilon = draw.real(draw.pick({1e-6F, 0.2F}));
  return weights;
}

void expect_packed(const Projection& source, const Projection& out) {
  const DType type = out.weight.dtype;
  for_each_index(shape_of(out.weight).slice(0, -1), [&](const Index& row) {
    const Index head = row.slice(0, -1);
    const int64_t r = row[head.rank()], columns = out.weight.size(-1);
    if (type == source.weight.dtype) {
      for (int64_t c = 0; c < columns; ++c) element(out, head, r, c).expect_copy_of(element(source, head, r, c));
      return;
    }
    Row x;
    for (int64_t c = 0; c < columns; ++c)
      x.push_back(Real(element(source, head, r, c).real()) * scale_of(source, r, c));
    const Real scale = type == DType::kInt8 ? largest_magnitude(x) / 127 : 1;
    if (type == DType::kInt8) at(out.scale, {r}).expect(scale);
    for (int64_t c = 0; c < columns; ++c) element(out, head, r, c).expect(x[c] / scale);
  });
}

}  // namespace

void fuzz_mla_preprocess(Trial& trial) {
  const LayerShape shape(trial);
  const int width = draw_extent(trial, shape.tokens <= 8 ? 300 : shape.most);
  const int q_rank = trial.flag() ? draw_extent(trial, shape.tokens <= 8 ? 150 : shape.most) : 0;
  const Index queries{shape.tokens, shape.heads};
  Preprocess call{.hidden = trial.input(shape.type, {shape.tokens, width})};
  call.slots = draw_slots(trial, {shape.tokens}, shape.cache);
  call.cache = draw_cache(trial, shape.cache, {.floats = trial.float_type(), .written = true});
  const int form = trial.below(3);
  if (form > 0) call.options.out_rope = trial.output(shape.type, queries + shape.rotary);
  if (form == 2) call.options.out_scale = trial.floats({shape.heads});
  call.out = trial.output(form == 2 ? DType::kInt8 : shape.type, queries + (shape.rank + (form ? 0 : shape.rotary)));
  if (q_rank > 0 && trial.flag()) call.options.q_latent = trial.output(shape.type, {shape.tokens, q_rank});
  call.weights = draw_down_weights(trial, shape, width, q_rank);
  call.weights.k_up = draw_matrix(trial, shape.type, {shape.heads}, shape.plain, shape.rank);
  call.weights.kv_norm = trial.floats({shape.rank});
  if (!trial.one_in(4)) {
    call.cos = trial.floats({shape.tokens, shape.rotary});
    call.sin = trial.floats({shape.tokens, shape.rotary});
  }
  const auto run = [&](const Context& context) {
    return mla_preprocess(call.hidden, call.weights, call.cos, call.sin, call.cache, call.slots, call.out, call.options,
                          context);
  };
  trial.check(run, [&] { call.expect(); });
}

void fuzz_mla_project_values(Trial& trial) {
  const LayerShape shape(trial);
  const Tensor latents = trial.input(shape.type, {shape.tokens, shape.heads, shape.rank});
  const MlaWeights weights{.v_up = draw_matrix(trial, shape.type, {shape.heads}, shape.value, shape.rank),
                           .kv_norm = trial.floats({shape.rank})};
  const Tensor out = trial.output(shape.type, {shape.tokens, shape.heads, shape.value});
  const auto reference = [&] {
    for (int64_t head = 0; head < latents.size(1); ++head) {
      const std::vector<Row> v_up = read_matrix(weights.v_up, {head}, latents.size(2), latents.dtype);
      for (int64_t t = 0; t < latents.size(0); ++t)
        expect_row(out, {t, head}, times(v_up, read_row(latents, {t, head})));
    }
  };
  trial.check([&](const Context& context) { return mla_project_values(latents, weights, out, context); }, reference);
}

void fuzz_mla_expand(Trial& trial) {
  const LayerShape shape(trial);
  const Tensor slots = draw_slots(trial, {shape.tokens}, shape.cache);
  const Cache cache = draw_cache(trial, shape.cache, {.floats = trial.float_type()});
  const MlaWeights weights{.k_up = draw_matrix(trial, shape.type, {shape.heads}, shape.plain, shape.rank),
                           .v_up = draw_matrix(trial, shape.type, {shape.heads}, shape.value, shape.rank),
                           .kv_norm = trial.floats({shape.rank})};
  const Tensor k = trial.output(shape.type, {shape.tokens, shape.heads, shape.plain + shape.rotary});
  const Tensor v = trial.output(shape.type, {shape.tokens, shape.heads, shape.value});
  const auto reference = [&] {
    const CacheModel model(cache);
    const int64_t rank = weights.kv_norm.size(0);
    require(rank <= model.width(), "accepted a cache that is too narrow");
    for (int64_t head = 0; head < k.size(1); ++head) {
      const std::vector<Row> k_up = read_matrix(weights.k_up, {head}, rank, k.dtype);
      const std::vector<Row> v_up = read_matrix(weights.v_up, {head}, rank, k.dtype);
      for (int64_t token = 0; token < slots.size(0); ++token) {
        const int64_t slot = at(slots, {token}).integer();
        const Row row = all_rounded(slot < 0 ? Row(model.width()) : model.read(slot, 0), k.dtype);
        const Row latent(row.begin(), row.begin() + rank);
        expect_row(k, {token, head}, joined(times(k_up, latent), {row.begin() + rank, row.end()}));
        expect_row(v, {token, head}, times(v_up, latent));
      }
    }
  };
  trial.check([&](const Context& context) { return mla_expand(cache, slots, weights, k, v, context); }, reference);
}

void fuzz_pack_projection(Trial& trial) {
  const int rows = draw_extent(trial, trial.one_in(8) ? 150 : 40), columns = draw_extent(trial, 150);
  const Index heads = trial.one_in(4) ? Index{trial.size(1, 3)} : Index{};
  const DType floats = trial.float_type();
  const DType from = heads.rank() > 0 ? floats : trial.pick({floats, DType::kInt8, DType::kFloat8E4M3});
  const DType to = trial.pick({from, trial.float_type(), heads.rank() > 0 ? from : DType::kInt8});
  const Projection source =
      heads.rank() > 0 ? draw_matrix(trial, from, heads, rows, columns) : draw_linear(trial, from, rows, columns);
  Projection out;
  if (draw_layout(trial, rows, columns) == WeightLayout::kTiled) out.layout = WeightLayout::kTiled;
  const Strides strides = out.layout == WeightLayout::kTiled ? Strides::kContiguous : Strides::kAny;
  out.weight = trial.output(to, heads + rows + columns, strides);
  if (to == DType::kInt8 && from != to) out.scale = trial.output(DType::kFloat32, {rows});
  trial.check([&](const Context& context) { return pack_projection(source, out, context); },
              [&] { expect_packed(source, out); });
}

}  // namespace attnkit::fuzz
