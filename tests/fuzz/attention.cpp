// The four attention operators, which share one reference.
#include <attnkit/sparse_mla.h>

#include <map>
#include <set>

#include "streams.h"
#include "trial.h"

namespace attnkit::fuzz {
namespace {

struct Attention {
  Tensor q;
  std::vector<KeyStream> streams;
  Cache values;  // if left out, the keys' first channels
  Tensor out;
  AttentionOptions options;
  bool lse_counts_sink = true;
  Tensor max_scores;
};

class Reference {
 public:
  explicit Reference(const Attention& call) : call_(call), options_(call.options), type_(call.q.dtype) {
    for (const KeyStream& stream : call.streams) streams_.emplace_back(stream, options_.kv_starts);
    if (call.values.data) values_.emplace(call.values, static_cast<bool>(call.streams[0].cu_seqlens_kv));
    if (type_ != DType::kInt8) return;
    type_ = call.out.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    if (options_.q_rope) type_ = options_.q_rope.dtype;
  }

  void check() {
    const int64_t heads = call_.q.size(-2), group = heads / streams_[0].kv_heads();
    require(group * streams_[0].kv_heads() == heads, "accepted heads that form no groups");
    const auto tokens = list_tokens(shape_of(call_.q).slice(0, -2), options_.cu_seqlens_q, options_.q_lens);
    for (const Token& token : tokens) {
      for (int64_t head = 0; token && head < heads; head += group) note_bad_values(token, head / group);
    }
    for (const Token& token : tokens) {
      std::vector<Term> terms;
      for (int64_t head = 0; head < heads; ++head) {
        if (token && head % group == 0) terms = select(token, head / group);
        check_row(token, head, terms);
      }
    }
  }

 private:
  struct Term {
    StreamModel::Key place;
    const Row* key;
    const Row* value;
  };

  // Kernels may round decoded rows to the type of their products.
  const Row& decoded(const CacheModel& cache, int64_t slot, int64_t kv_head) {
    Row& row = rows_[{&cache, slot, kv_head}];
    if (!row.empty()) return row;
    row = cache.read(slot, kv_head);
    for (Real& x : row) x = cache.quantised() ? perhaps_rounded(x, type_) : x;
    return row;
  }

  std::vector<Term> select(const Token& token, int64_t kv_head) {
    std::vector<Term> terms;
    const int64_t group = call_.q.size(-2) / streams_[0].kv_heads();
    const auto hidden = [&](int64_t key) {
      const int64_t position = streams_[0].position(token, kv_head);
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        if (term_of(token, head, position, key).value != -INFINITY) return false;
      }
      return true;
    };
    for (const StreamModel& stream : streams_) {
      for (const StreamModel::Key place :
           options_.mask ? stream.select(token, kv_head, hidden) : stream.select(token, kv_head)) {
        const Row& key = decoded(stream.cache(), place.slot, kv_head);
        terms.push_back({place, &key, values_ ? &decoded(*values_, place.slot, kv_head) : &key});
      }
    }
    return terms;
  }

  // A weight of 0 does not cancel a NaN, so one that a query sees may reach its request's other queries.
  void note_bad_values(const Token& token, int64_t kv_head) {
    for (const Term& term : select(token, kv_head)) {
      if (!seen_.emplace(token.request, term.value).second) continue;
      for (size_t c = 0; c < term.value->size(); ++c) {
        if (!std::isfinite((*term.value)[c].value)) bad_channels_.emplace(token.request, c);
      }
    }
  }

  Row query(const Token& token, int64_t head) const {
    Row q = read_row(call_.q, token.at + head);
    if (const Tensor& scale = options_.q_scale) {
      const double factor = at(scale, scale.rank == 1 ? Index{head} : token.at + head).real();
      for (Real& x : q) x = perhaps_rounded(x * factor, type_);
    }
    q = joined(q, read_row(options_.q_rope, token.at + head));
    if (!options_.quantise_q) return q;
    require(q.size() % 32 == 0, "accepted queries that are no whole blocks");
    Row coarse;
    for (size_t c = 0; c < q.size(); c += 32) coarse = joined(coarse, through_q8_0(std::span(q).subspan(c, 32)));
    return coarse;
  }

  Real term_of(const Token& token, int64_t head, int64_t position, int64_t key) const {
    const Tensor& mask = options_.mask;
    Index row = options_.mask_rows == MaskRows::kRequest ? Index{token.request} : Index{position};
    if (options_.mask_rows == MaskRows::kToken) row = token.at;
    require(key < mask.size(-1), "accepted a mask that is too narrow");
    if (mask.rank > row.rank() + 1) {
      const int64_t planes = mask.size(-2), heads = call_.q.size(-2);
      require(planes > 0 && heads % planes == 0, "accepted a mask whose heads form no groups");
      row = row + (options_.cycle_mask_heads ? head % planes : head / (heads / planes));
    }
    const double term = mask_term(broadcast_at(mask, row + key));
    return term != -INFINITY && options_.mask_scale ? Real(term) * at(options_.mask_scale, {head}).real() : term;
  }

  Row scores(const Token& token, int64_t head, const std::vector<Term>& terms) const {
    const Row q = query(token, head);
    const Tensor &factors = options_.request_scale, &slopes = options_.alibi_slopes;
    Real scale = options_.scale ? Real(*options_.scale) : 1 / sqrt(Real(static_cast<double>(q.size())));
    if (factors) scale = scale * at(factors, Index{token.request, head}.slice(0, factors.rank)).real();
    const double slope = slopes ? at(slopes, Index{token.request, head}.slice(2 - slopes.rank)).real() : 0;
    const int64_t kv_head = head / (call_.q.size(-2) / streams_[0].kv_heads()), size = streams_[0].cache().page_size();
    const int64_t position = slopes || options_.mask ? streams_[0].position(token, kv_head) : 0;

    Row all;
    for (const auto& [place, key, value] : terms) {
      require(key->size() == q.size(), "accepted keys of another width than the queries'");
      Real x = dot(q, *key);
      if (options_.slot_bias) x = x + at(options_.slot_bias, {place.slot / size, place.slot % size}).real();
      x = x * scale;
      if (options_.softcap != 0) x = tanh(x / options_.softcap) * options_.softcap;
      if (slopes) x = x - Real(slope) * std::abs(static_cast<double>(position) - static_cast<double>(place.position));
      const Real term = options_.mask ? term_of(token, head, position, place.position) : place.term;
      all.push_back(term.value == -INFINITY && std::isfinite(x.value) ? term : x + term);
    }
    return all;
  }

  void check_row(const Token& token, int64_t head, const std::vector<Term>& terms) const {
    const Row all = token ? scores(token, head, terms) : Row();
    const double sink = token && options_.sinks ? at(options_.sinks, {head}).real() : -INFINITY;
    Real largest = -INFINITY;
    for (const Real score : all) largest = max(largest, score);

    // The log of the keys' total weight. A kernel may round each weight, and sum them before or after.
    Row weights;
    Sum total;
    for (const Real score : all) {
      weights.push_back(score.value == -INFINITY ? 0 : perhaps_rounded(exp(score - largest.value), type_));
      weights.back().error *= 2;  // it rounds them under another shift, so perhaps at the coarse end of a binade
      total.add(weights.back());
    }
    const bool empty = largest.value == -INFINITY;
    const Real keys_lse = empty ? largest : log(total.total()) + largest.value;
    const double top = std::max(largest.value, sink);
    const Real shrink = empty ? 0 : exp(Real(largest.value) - top);
    const Real with_sink = total.total() * shrink + (sink == -INFINITY ? 0 : exp(Real(sink) - top));
    const Real lse = sink == -INFINITY ? keys_lse : log(with_sink) + top;

    const Index row = token.at + head;
    const double factor = options_.out_scale ? at(options_.out_scale, {head}).real() : 1;
    std::vector<Sum> sums(values_ ? values_->width() : call_.out.size(-1));
    for (size_t j = 0; j < terms.size(); ++j) {
      require(sums.size() <= terms[j].value->size(), "accepted values that are wider than the rows");
      for (size_t c = 0; c < sums.size(); ++c) sums[c].add(weights[j] * (*terms[j].value)[c]);
    }
    Row out;
    for (const Sum& sum : sums) out.push_back(empty ? sum.total().value : sum.total() * shrink / with_sink * factor);
    for (size_t c = 0; token && c < out.size(); ++c) {
      if (bad_channels_.contains({token.request, c})) out[c] = NAN;
    }
    expect_row(call_.out, row, out);
    if (options_.lse) at(options_.lse, row).expect(call_.lse_counts_sink ? lse : keys_lse);
    if (call_.max_scores) at(call_.max_scores, row).expect(empty ? largest : largest * 1);
  }

  const Attention& call_;
  const AttentionOptions& options_;
  DType type_;
  std::vector<StreamModel> streams_;
  std::optional<CacheModel> values_;
  std::map<std::tuple<const CacheModel*, int64_t, int64_t>, Row> rows_;
  std::set<std::pair<int64_t, const Row*>> seen_;      // by a request
  std::set<std::pair<int64_t, size_t>> bad_channels_;  // of a request
};

// Draws a call in steps, so that each operator takes those that it has.
class Builder {
 public:
  Builder(Trial& trial, bool latent)
      : trial_(trial),
        type_(trial.float_type()),
        int8_q_(trial.one_in(8)),
        kv_heads_(trial.pick({1, 1, latent ? 1 : 2, latent ? 1 : 3, latent ? 2 : 18})),
        heads_(kv_heads_ * (trial.one_in(4) ? trial.size(1, 72 / kv_heads_) : trial.pick({1, 4, 2, 8}))),
        width_(draw_width(trial, 576)),
        value_width_(trial.flag() ? draw_width(trial, latent ? width_ : 576) : width_),
        rope_(trial.one_in(4) ? trial.size(0, width_ - 1) : 0),
        batch_(draw_batch(trial, std::min(150, 1 + 30'000 / (heads_ * (width_ + value_width_))))),
        // The reference sets these limits, which still let a long request be split among threads.
        most_keys_(std::min({1500, 1 + 1'000'000 / (std::max(batch_.tokens, 1) * heads_ * (width_ + value_width_)),
                             1 + 300'000 / (std::max(batch_.requests(), 1) * kv_heads_ * (width_ + value_width_))})) {
    if (int8_q_ && rope_ == 0 && type_ == DType::kFloat32) type_ = DType::kBFloat16;
    AttentionOptions& options = call.options;
    const Index rows = batch_.token_axes + heads_;
    call.q = trial.input(int8_q_ ? DType::kInt8 : type_, rows + (width_ - rope_));
    if (rope_ > 0) options.q_rope = trial.input(type_, rows + rope_);
    const bool wide_out = trial.one_in(3) && !(int8_q_ && type_ == DType::kFloat16);
    call.out = trial.output(wide_out ? DType::kFloat32 : type_, rows + value_width_);
    options.cu_seqlens_q = batch_.cu_seqlens_q;
    options.q_lens = batch_.q_lens;
    if (latent || trial.flag()) options.scale = trial.real(trial.pick({0.07F, 0.01F, 0.3F, -0.1F, 2.F}));
    options.mask_in_plan = trial.flag();
    if (trial.one_in(3)) options.sinks = trial.floats({heads_});
    if (!trial.one_in(4)) options.lse = trial.output(DType::kFloat32, rows);
  }

  void add_keys(Addressing addressing, bool may_have_table_heads) {
    const int table_heads = may_have_table_heads && trial_.one_in(5) ? kv_heads_ : 0;
    Paging paging = draw_paging(trial_, addressing, draw_lengths(trial_, batch_.requests(), most_keys_), table_heads);
    shape_ = paging.cache;
    shape_.heads = table_heads != 0 && trial_.flag() ? 1 : kv_heads_;
    shape_.width = width_;
    const CacheKind int8_keys{.floats = type_, .codes = DType::kInt8, .rope = rope_, .may_pack = false};
    paging.stream.cache = draw_cache(trial_, shape_, int8_q_ ? int8_keys : CacheKind{.floats = cache_type()});
    call.streams.push_back(paging.stream);
  }

  void add_values() {
    shape_.width = value_width_;
    call.values = draw_cache(trial_, shape_, {.floats = cache_type(), .one_part = true});
  }

  void add_sparse_selection() {
    KeyStream& stream = call.streams.back();
    draw_ratio(trial_, batch_, stream);
    draw_window(trial_, batch_, most_keys_, stream);
    if (trial_.one_in(4)) stream.mask = draw_mask(trial_, batch_.token_axes + most_keys_);
    if (trial_.one_in(3)) return;
    draw_lists(trial_, batch_, most_keys_, kv_heads_, stream);
    if (stream.mask || stream.key_ranges || stream.block_size != 1) return;
    stream.index_mode = trial_.pick({IndexMode::kLogical, IndexMode::kPhysical});
  }

  void add_dense_options() {
    AttentionOptions& options = call.options;
    KeyStream& stream = call.streams[0];
    draw_window(trial_, batch_, most_keys_, stream);
    options.causal = stream.causal;
    options.window = stream.window;
    options.q_positions = stream.q_positions;
    options.key_ranges = stream.key_ranges;
    if (trial_.one_in(4)) draw_lists(trial_, batch_, most_keys_, kv_heads_, stream);
    options.indices = stream.indices;
    options.index_lens = stream.index_lens;
    options.block_size = stream.block_size;
    options.quantise_q = trial_.spoils() || (!int8_q_ && width_ % 32 == 0 && trial_.one_in(4));

    const Index requests{batch_.requests()}, heads{heads_};
    if (int8_q_) options.q_scale = trial_.scales(type_, trial_.flag() ? batch_.token_axes + heads : heads, 1. / 96);
    if (trial_.one_in(5)) options.kv_starts = trial_.integers(requests, [&] { return trial_.size(0, most_keys_); });
    if (trial_.one_in(5)) options.softcap = trial_.real(trial_.pick({30.F, 1.5F}));
    if (trial_.one_in(6)) options.request_scale = trial_.floats(trial_.flag() ? requests + heads : requests);
    if (trial_.one_in(6)) options.out_scale = trial_.floats(heads);
    if (trial_.one_in(6)) options.alibi_slopes = trial_.floats(trial_.flag() ? requests + heads : heads);
    if (trial_.one_in(6)) options.slot_bias = trial_.floats({shape_.pages, shape_.page_size});
    if (trial_.one_in(4)) add_mask();
  }

  void check(const Trial::Call& run, Tensor& plan) {
    trial_.check(
        run, [&] { Reference(call).check(); }, &plan);
  }

  Attention call;

 private:
  DType cache_type() { return !int8_q_ && trial_.one_in(4) ? trial_.float_type() : type_; }

  void add_mask() {
    AttentionOptions& options = call.options;
    options.mask_rows = trial_.pick({MaskRows::kToken, MaskRows::kRequest, MaskRows::kPosition});
    // A query that comes before every key has no row by position, but may see keys.
    if (options.mask_rows == MaskRows::kPosition && (!options.causal || most_keys_ > 200)) {
      options.mask_rows = MaskRows::kToken;
    }
    Index shape = options.mask_rows == MaskRows::kRequest ? Index{batch_.requests()} : Index{most_keys_ + 1};
    if (options.mask_rows == MaskRows::kToken) shape = batch_.token_axes;
    if (const int planes = trial_.size(0, 8); planes > 0 && heads_ % planes == 0) shape = shape + planes;
    if (trial_.one_in(4)) shape[trial_.below(shape.rank())] = 1;
    options.mask = draw_mask(trial_, shape + most_keys_);
    options.cycle_mask_heads = trial_.flag();
    if (trial_.one_in(4)) options.mask_scale = trial_.floats({heads_});
  }

  Trial& trial_;
  DType type_;
  bool int8_q_;
  int kv_heads_, heads_, width_, value_width_, rope_;
  Batch batch_;
  int most_keys_;
  CacheShape shape_;
};

}  // namespace

void fuzz_paged_attention(Trial& trial) {
  Builder builder(trial, false);
  builder.add_keys(Addressing::kPaged, true);
  builder.add_values();
  builder.add_dense_options();
  Attention& call = builder.call;
  const KeyStream& keys = call.streams[0];
  const auto run = [&](const Context& context) {
    return paged_attention(call.q, keys.cache, call.values, keys.page_table, keys.kv_lens, call.out, call.options,
                           context);
  };
  builder.check(run, call.options.plan);
}

void fuzz_attention(Trial& trial) {
  Builder builder(trial, false);
  builder.add_keys(trial.pick({Addressing::kDense, Addressing::kRagged}), false);
  builder.add_values();
  builder.add_dense_options();
  Attention& call = builder.call;
  const KeyStream& keys = call.streams[0];
  const auto run = [&](const Context& context) {
    return attention(call.q, keys.cache, call.values, {keys.cu_seqlens_kv, keys.kv_lens}, call.out, call.options,
                     context);
  };
  builder.check(run, call.options.plan);
}

void fuzz_mla_attention(Trial& trial) {
  Builder builder(trial, true);
  builder.add_keys(Addressing::kPaged, true);
  builder.add_dense_options();
  Attention& call = builder.call;
  const KeyStream& keys = call.streams[0];
  const auto run = [&](const Context& context) {
    return mla_attention(call.q, keys.cache, keys.page_table, keys.kv_lens, call.out, call.options, context);
  };
  builder.check(run, call.options.plan);
}

void fuzz_sparse_mla_attention(Trial& trial) {
  Builder builder(trial, true);
  for (int streams = 1 + trial.flag(); streams > 0; --streams) {
    builder.add_keys(draw_addressing(trial), false);
    builder.add_sparse_selection();
  }
  Attention& call = builder.call;
  if (!call.streams.back().cache.data && call.streams.size() == 2) call.streams.pop_back();
  const AttentionOptions& common = call.options;
  call.lse_counts_sink = !trial.flag();
  if (!trial.spoilt() && trial.flag()) call.max_scores = trial.output(DType::kFloat32, shape_of(call.q).slice(0, -1));
  SparseMlaOptions options{.cu_seqlens_q = common.cu_seqlens_q,
                           .q_lens = common.q_lens,
                           .q_rope = common.q_rope,
                           .scale = common.scale,
                           .sinks = common.sinks,
                           .lse = common.lse,
                           .lse_counts_sink = call.lse_counts_sink,
                           .max_scores = call.max_scores,
                           .mask_in_plan = common.mask_in_plan};
  const KeyStream extra = call.streams.size() == 2 ? call.streams[1] : KeyStream();
  const auto run = [&](const Context& context) {
    return sparse_mla_attention(call.q, call.streams[0], extra, call.out, options, context);
  };
  builder.check(run, options.plan);
}

}  // namespace attnkit::fuzz
