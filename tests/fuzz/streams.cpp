#include "streams.h"

#include <numeric>

namespace attnkit::fuzz {
namespace {

// Sums of hostile positions and windows do not fit 64 bits.
using Wide = __int128;

std::vector<int64_t> offsets_of(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

int longest_of(const std::vector<int64_t>& lengths) {
  return lengths.empty() ? 0 : static_cast<int>(*std::max_element(lengths.begin(), lengths.end()));
}

Paging draw_pages(Draw& draw, const std::vector<int64_t>& lengths, int table_heads) {
  const int page_size = draw.flag() ? draw.size(1, 70) : draw.pick({16, 1, 64});
  const int columns = (longest_of(lengths) + page_size - 1) / page_size + draw.below(2);
  const bool lengths_per_head = table_heads != 0 && draw.flag();
  std::vector<int64_t> lens, table;
  int pages = 0;
  for (const int64_t length : lengths) {
    for (int head = 0; head < std::max(table_heads, 1); ++head) {
      if (head == 0 || lengths_per_head) lens.push_back(head == 0 ? length : draw.noise(0, static_cast<int>(length)));
      for (int column = 0; column < columns; ++column) table.push_back(column * page_size < lens.back() ? pages++ : -1);
    }
  }
  pages += draw.below(2);
  const std::vector<int64_t> order = draw.shuffled(pages);
  for (int64_t& page : table) page = page < 0 ? page : order[page];

  const Index requests{std::ssize(lengths)}, heads = table_heads != 0 ? Index{table_heads} : Index{};
  return {{.page_table = draw.integers(requests + heads + columns, table),
           .kv_lens = draw.integers(lengths_per_head ? requests + heads : requests, lens)},
          {.pages = pages, .page_size = page_size, .served_heads = table_heads}};
}

}  // namespace

Batch draw_batch(Draw& draw, int most_tokens) {
  const int requests = draw.pick({1, 2, 3, 1, 2, 5, 1, 0});
  const int form = draw.below(3), each = draw.size(0, most_tokens / std::max(requests, 1));
  Batch batch{.token_axes = {requests}, .used = std::vector<int64_t>(requests, 1), .tokens = requests};
  if (form == 1) {
    batch.token_axes = {requests, each};
    batch.used.assign(requests, each);
    batch.tokens = requests * each;
  } else if (form == 2) {
    for (int64_t& used : batch.used) used = draw.flag() ? draw.size(0, each) : each;
    const std::vector<int64_t> offsets = offsets_of(batch.used);
    batch.cu_seqlens_q = draw.integers(offsets);
    batch.tokens = static_cast<int>(offsets.back()) + (requests > 0 ? draw.pick({0, 0, 0, 2}) : 0);
    batch.token_axes = {batch.tokens};
  }
  if (draw.one_in(4)) {
    for (int64_t& used : batch.used) used -= draw.size(0, static_cast<int>(used));
    batch.q_lens = draw.integers(batch.used);
  }
  return batch;
}

Addressing draw_addressing(Draw& draw) {
  return draw.pick({Addressing::kPaged, Addressing::kPaged, Addressing::kDense, Addressing::kRagged});
}

std::vector<int64_t> draw_lengths(Draw& draw, int requests, int most) {
  std::vector<int64_t> lengths(requests);
  for (int64_t& length : lengths) length = draw.size(0, most);
  return lengths;
}

Paging draw_paging(Draw& draw, Addressing addressing, const std::vector<int64_t>& lengths, int table_heads) {
  if (addressing == Addressing::kPaged) return draw_pages(draw, lengths, table_heads);
  const int spare = draw.below(2);
  if (addressing == Addressing::kDense) {
    return {{.kv_lens = draw.integers(lengths)},
            {.pages = static_cast<int>(lengths.size()), .page_size = longest_of(lengths) + spare}};
  }
  std::vector<int64_t> rows = lengths;
  for (int64_t& count : rows) count += spare;
  const std::vector<int64_t> offsets = offsets_of(rows);
  return {{.kv_lens = spare ? draw.integers(lengths) : Tensor(), .cu_seqlens_kv = draw.integers(offsets)},
          {.pages = 1, .page_size = static_cast<int>(offsets.back()), .ragged = true}};
}

void draw_ratio(Draw& draw, const Batch& batch, KeyStream& stream) {
  const int ratio = draw.pick({1, 1, 4, 3});
  stream.ratio = draw.number(ratio);
  if (draw.flag()) stream.residual = draw.integers({batch.requests()}, [&] { return draw.noise(0, ratio - 1); });
}

void draw_window(Draw& draw, const Batch& batch, int most_keys, KeyStream& stream) {
  stream.causal = draw.flag();
  if (stream.ratio == 1 && draw.one_in(3)) {
    stream.window = {draw.number(draw.size(0, most_keys) - 1), draw.number(draw.size(0, 20) - 1)};
  }
  if (draw.one_in(4)) stream.q_positions = draw.integers(batch.token_axes, [&] { return draw.noise(0, most_keys); });
  if (draw.one_in(5))
    stream.key_ranges = draw.integers(batch.token_axes + 2, [&] { return draw.noise(-2, most_keys); });
}

void draw_lists(Draw& draw, const Batch& batch, int most_keys, int kv_heads, KeyStream& stream) {
  const int block = draw.pick({1, 1, 4, 3, 50}), blocks = most_keys / block + 1;
  const int topk = draw.size(0, blocks), reach = draw.size(1, blocks + 1);
  const Index lists = draw.one_in(3) ? batch.token_axes + kv_heads : batch.token_axes;
  stream.block_size = draw.number(block);
  stream.indices = draw.integers(lists + topk, [&] { return draw.noise(-2, reach); });
  if (draw.one_in(3))
    stream.index_lens = draw.integers(draw.flag() ? lists : batch.token_axes, [&] { return draw.noise(0, topk); });
}

Tensor draw_mask(Draw& draw, const Index& shape) {
  const DType type = draw.flag() ? DType::kBool : draw.float_type();
  const int run = draw.pick({1, 7, 100});
  const bool has_terms = draw.flag();
  bool hidden = false;
  return draw.filled(type, shape, [&]() -> double {
    if (draw.noise(1, run) == 1) hidden = draw.noise(0, 2) == 0;
    if (type == DType::kBool) return !hidden;
    return hidden ? -INFINITY : has_terms ? draw.noise(-20, 20) / 8. : 0;
  });
}

double mask_term(Element element) {
  return element.type != DType::kBool ? element.real() : element.real() != 0 ? 0 : -INFINITY;
}

std::vector<Token> list_tokens(const Index& token_axes, const Tensor& cu_seqlens_q, const Tensor& q_lens) {
  std::vector<Token> tokens;
  for_each_index(token_axes, [&](const Index& index) { tokens.push_back({index}); });
  const int64_t requests = cu_seqlens_q ? cu_seqlens_q.size(0) - 1 : token_axes[0];
  const auto first_of = [&](int64_t request) {
    return cu_seqlens_q ? at(cu_seqlens_q, {request}).integer()
                        : request * (token_axes.rank() == 2 ? token_axes[1] : 1);
  };
  for (int64_t request = 0; request < requests; ++request) {
    const int64_t first = first_of(request), end = first_of(request + 1);
    require(0 <= first && first <= end && end <= std::ssize(tokens), "accepted bad offsets of tokens");
    const int64_t used = q_lens ? at(q_lens, {request}).integer() : end - first;
    require(0 <= used && used <= end - first, "accepted a bad number of tokens");
    for (int64_t i = 0; i < used; ++i) tokens[first + i] = {tokens[first + i].at, request, i - used};
  }
  return tokens;
}

int64_t StreamModel::length(int64_t request, int64_t kv_head) const {
  const Tensor &lens = stream_.kv_lens, &offsets = stream_.cu_seqlens_kv;
  int64_t room = cache_.page_size() * (stream_.page_table ? stream_.page_table.size(-1) : 1);
  if (offsets) room = at(offsets, {request + 1}).integer() - at(offsets, {request}).integer();
  const int64_t length = lens ? at(lens, Index{request, kv_head}.slice(0, lens.rank)).integer() : room;
  require(0 <= length && length <= room, "accepted a bad number of keys");
  return length;
}

int64_t StreamModel::covered(int64_t request, int64_t kv_head) const {
  return length(request, kv_head) * stream_.ratio + (stream_.residual ? at(stream_.residual, {request}).integer() : 0);
}

int64_t StreamModel::position(const Token& token, int64_t kv_head) const {
  if (stream_.q_positions) return at(stream_.q_positions, token.at).integer();
  return covered(token.request, kv_head) + token.from_end;
}

int64_t StreamModel::slot(int64_t request, int64_t kv_head, int64_t position) const {
  const Tensor& table = stream_.page_table;
  const int64_t size = cache_.page_size();
  if (stream_.cu_seqlens_kv) return at(stream_.cu_seqlens_kv, {request}).integer() + position;
  if (!table) return request * size + position;
  const int64_t page = at(table, Index{request, kv_head}.slice(0, table.rank - 1) + position / size).integer();
  require(page >= 0 && page < cache_.slots() / size, "accepted a page outside the cache");
  return page * size + position % size;
}

std::vector<int64_t> StreamModel::candidates(const Token& token, int64_t kv_head, int64_t count) const {
  const Tensor &indices = stream_.indices, &lens = stream_.index_lens;
  std::vector<int64_t> all(indices ? 0 : count);
  std::iota(all.begin(), all.end(), 0);
  const int rank = token.at.rank();
  int64_t places = indices ? indices.size(-1) : 0;
  if (lens) places = std::min(places, broadcast_at(lens, (token.at + kv_head).slice(0, lens.rank)).integer());
  for (int64_t place = 0; place < places; ++place) {
    const Index list = indices.rank > rank + 1 ? token.at + kv_head : token.at;
    const Wide first = Wide{broadcast_at(indices, list + place).integer()} * stream_.block_size;
    for (Wide j = first; j >= 0 && j < count && j < first + stream_.block_size; ++j)
      all.push_back(static_cast<int64_t>(j));
  }
  return all;
}

std::vector<StreamModel::Key> StreamModel::select(const Token& token, int64_t kv_head,
                                                  const std::function<bool(int64_t)>& hidden) const {
  const bool physical = stream_.index_mode == IndexMode::kPhysical;
  const int64_t count = physical ? cache_.slots() : length(token.request, kv_head);
  const Wide p = physical ? 0 : position(token, kv_head);
  int64_t first = starts_ ? at(starts_, {token.request}).integer() : 0, last = count;
  if (stream_.key_ranges) {
    first = std::max(first, broadcast_at(stream_.key_ranges, token.at + 0).integer());
    last = broadcast_at(stream_.key_ranges, token.at + 1).integer();
  }
  const int64_t left = stream_.window.left, right = stream_.causal ? 0 : stream_.window.right;

  std::vector<Key> keys;
  for (const int64_t j : candidates(token, kv_head, count)) {
    if (physical) {
      keys.push_back({j, j});
    } else if (first <= j && j <= last && (left < 0 || p - j <= left) &&
               (right < 0 || (j + 1) * stream_.ratio - 1 - p <= right)) {
      require(!stream_.mask || j < stream_.mask.size(-1), "accepted a mask that is too narrow");
      const double term = stream_.mask ? mask_term(broadcast_at(stream_.mask, token.at + j)) : 0;
      if (term != -INFINITY && !(hidden && hidden(j))) keys.push_back({j, slot(token.request, kv_head, j), term});
    }
  }
  return keys;
}

}  // namespace attnkit::fuzz
