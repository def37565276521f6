#include "ops/lower_selection.h"

#include "ops/lower_cache.h"

namespace attnkit {
namespace {

int window_side(const Call& call, const Window& window, int64_t side) {
  if (side < -1) call.fail(window, "has a side of ", side, ", expected -1 (unbounded) or more");
  return static_cast<int>(min_of<int64_t>(side, kMaxLength));
}

void lower_addressing(const Call& call, const Cache& cache, const KeyStream& given, const TokenAxes& axes,
                      Stream& stream) {
  const int requests = axes.tokens().requests;
  const Argument table = call[given.page_table];
  const Argument offsets = call[given.cu_seqlens_kv];
  const Argument lens = call[given.kv_lens];
  if (table && offsets) offsets.fail("is for ragged keys, but there is a ", table, " too");
  const int table_heads = per_head_tables(call, given.page_table);
  stream.keys = lower_cache(call, cache, {bool{offsets}, table_heads});
  if (given.index_mode == IndexMode::kPhysical) {
    stream.addressing = Addressing::kPhysical;
    return;
  }

  int64_t capacity = stream.keys.page_size;
  if (table) {
    table.integers();
    if (table_heads != 0) {
      stream.table = table.shape({requests, kAny, kAny}, "[requests, kv_heads, pages]").view();
    } else {
      stream.table = table.shape({requests, kAny}, "[requests, pages]").view({0, kNoAxis, 1, kNoAxis});
    }
    capacity = min_of<int64_t>(capacity * table.count(-1, 0, kMaxLength, "columns"), kMaxLength);
  } else {
    stream.addressing = offsets ? Addressing::kRagged : Addressing::kDense;
    stream.offsets = offsets.integers().shape({requests + 1}, "[requests + 1]").view();
    if (!offsets && stream.keys.pages != requests) {
      call.fail(cache, "holds the keys of ", stream.keys.pages, " requests, but ", axes.rows(), " has ", requests);
    }
    if (capacity > kMaxLength) call.fail(cache, "has ", capacity, " rows, but the limit is ", kMaxLength);
  }
  stream.capacity = static_cast<int>(capacity);
  if (given.kv_lens.rank == 2 && table_heads != 0) {
    stream.lens = lens.integers().shape({requests, table_heads}, "[requests, kv_heads]").view();
  } else {
    stream.lens = lens.integers().shape({requests}, "[requests]").view();
  }
}

void lower_window(const Call& call, const KeyStream& given, const TokenAxes& axes, Stream& stream) {
  stream.left = window_side(call, given.window, given.window.left);
  stream.right = window_side(call, given.window, given.window.right);
  if (given.ratio < 1 || given.ratio > kMaxLength)
    call.fail(given.ratio, "is ", given.ratio, ", expected 1 to ", kMaxLength);
  stream.ratio = static_cast<int>(given.ratio);
  if (stream.ratio > 1 && (stream.left >= 0 || stream.right > 0)) {
    call.fail(given.window, "needs a ratio of 1, but the ratio is ", stream.ratio);
  }
  if (given.causal) stream.right = 0;
  const Argument residual = call[given.residual];
  stream.residual = residual.integers().shape({axes.tokens().requests}, "[requests]").view();
  const Argument positions = call[given.q_positions];
  stream.positions = axes.view(positions.integers().shape(axes.shape(), "[tokens]"));
  const Argument ranges = call[given.key_ranges];
  ranges.integers().broadcasts_to(axes.shape() + Shape{kAny}, "[tokens, 2]").count(-1, 2, 2, "numbers for each query");
  stream.ranges = axes.view(ranges);
  if (const Argument mask = call[given.mask]) {
    if (call.device().type != DeviceType::kCpu) mask.fail("runs only on the CPU");
    stream.mask = lower_mask(mask.rank(axes.shape().rank() + 1, axes.shape().rank() + 1, "[tokens, keys]"), axes);
  }
  for (const Argument& by_position : {ranges, call[given.mask]}) {
    if (by_position && stream.addressing == Addressing::kPhysical)
      by_position.fail("cannot apply to physical indices, which have no positions");
  }
}

void lower_indices(const Call& call, const KeyStream& given, const TokenAxes& axes, Stream& stream) {
  const Argument indices = call[given.indices];
  const Argument lens = call[given.index_lens];
  if (!indices && lens) lens.fail("needs ", indices);
  if (!indices && given.index_mode == IndexMode::kPhysical) call.fail(given.index_mode, "needs ", indices);
  const int table_heads = per_head_tables(call, given.page_table);
  const Shape by_head = axes.shape() + Shape{table_heads != 0 ? table_heads : stream.keys.heads};
  const bool has_heads = given.indices.rank > by_head.rank();
  if (has_heads) {
    indices.shape(axes.shape() + Shape{kAny, kAny}, "[tokens, kv_heads, top_k]")
        .broadcasts_to(by_head + Shape{kAny}, "[tokens, kv_heads, top_k]");
  } else {
    indices.shape(axes.shape() + Shape{kAny}, "[tokens, top_k]");
  }
  stream.indices = axes.view(indices.integers());
  if (has_heads) std::swap(stream.indices.stride[2], stream.indices.stride[3]);
  stream.topk = indices.count(-1, 0, kMaxLength, "entries per list");
  const bool lens_have_heads = has_heads && given.index_lens.rank == by_head.rank();
  stream.index_lens = axes.view(lens.integers().broadcasts_to(lens_have_heads ? by_head : axes.shape(),
                                                              lens_have_heads ? "[tokens, kv_heads]" : "[tokens]"));
}

void lower_blocks(const Call& call, const KeyStream& given, Stream& stream) {
  const int64_t& size = given.block_size;
  if (size == 1) return;
  if (size < 1) call.fail(size, "is ", size, ", expected at least 1");
  if (!given.indices) call.fail(size, "needs ", call[given.indices]);
  if (stream.addressing == Addressing::kPhysical) call.fail(size, "cannot apply to physical indices");
  stream.block_size = static_cast<int>(min_of<int64_t>(size, max_of(stream.capacity, 1)));
  if (const int64_t keys = int64_t{stream.topk} * stream.block_size; keys > kMaxLength) {
    call.fail(given.indices, "lists ", keys, " keys for each query, but the limit is ", kMaxLength);
  }
}

void check_offsets(const Argument& given, const View& offsets, int requests, int rows) {
  int64_t previous = 0;
  for (int i = 0; offsets && i <= requests; ++i) {
    const int64_t offset = offsets.integer(i);
    if (i == 0 && offset != 0) given.fail("starts at ", offset, ", expected 0");
    if (offset < previous) given.fail("falls from ", previous, " to ", offset, " at entry ", i);
    if (offset > rows) given.fail("reaches ", offset, " at entry ", i, ", but there are ", rows, " rows");
    previous = offset;
  }
}

void check_lengths(const Call& call, const KeyStream& given, const Stream& stream, const KeySpan& span) {
  if (const int64_t length = stream.lens ? stream.lens.integer(span.request, span.kv_head) : span.length;
      length != span.length) {
    if (length > 0 && length <= kMaxLength && stream.addressing == Addressing::kPaged) {
      call.fail(given.page_table, "is too narrow: it reaches ", stream.capacity, " keys, but request ", span.request,
                " has ", length);
    }
    call.fail(given.kv_lens, "is ", length, " for request ", span.request,
              length < 0 ? ", expected at least " : ", expected at most ", span.length);
  }
  if (const int64_t rest = stream.residual ? stream.residual.integer(span.request) : 0;
      rest < 0 || rest >= stream.ratio) {
    call.fail(given.residual, "is ", rest, " for request ", span.request, ", expected 0 to ", stream.ratio - 1);
  }
  // A plan may be made with stand-in lengths for a stream of index lists.
  if (span.tokens == kMaxLength && stream.ratio > 1 && call.context().stage == Stage::kRun) {
    call.fail(given.ratio, "is ", stream.ratio, ", so request ", span.request, " covers ", kMaxLength,
              " tokens or more");
  }
}

void check_positions(const Argument& given, const View& positions, int request, const TokenSpan& queries) {
  for (int token = queries.first; positions && token < queries.first + queries.used; ++token) {
    if (const int64_t position = positions.integer(request, token); position < -kMaxLength || position > kMaxLength) {
      given.fail("holds ", position, " for request ", request, ", but the limit is ", kMaxLength, " either way");
    }
  }
}

void check_mask_reach(const Argument& given, const Stream& stream, const KeySpan& span, const TokenSpan& queries) {
  const Mask& mask = stream.mask;
  for (int i = 0; i < queries.used; ++i) {
    const auto [position, visible, entries] = stream.select(span, queries, i);
    if (visible.size() == 0) continue;
    if (visible.end > mask.width) {
      given.fail("has ", mask.width, " columns, but request ", span.request, " sees ", visible.end, " keys");
    }
    if (mask.positions > 1 && !Range{0, mask.positions}.contains(position)) {
      given.fail("has ", mask.positions, " rows, but request ", span.request, " has a query at position ", position);
    }
  }
}

// `row` is of the mask's first plane.
bool hides_from_all_heads(const Mask& mask, const char* row, Range keys) {
  for (int key = keys.begin; key < keys.end; ++key) {
    if (mask.shows(row, {0, mask.planes}, key)) return false;
  }
  return true;
}

bool has_every_page(const Stream& stream, const KeySpan& span, int columns) {
  for (int column = 0; column < columns; ++column) {
    if (!Range{0, stream.keys.pages}.contains(stream.table.integer(span.request, span.kv_head, column))) return false;
  }
  return true;
}

// Only the pages of selected rows must exist, so that those behind a window can be freed.
void check_pages(const Argument& given, const Stream& stream, const KeySpan& span, const TokenSpan& queries) {
  const int page_size = stream.keys.page_size;
  // This runs on one thread, and a prompt's lists are far longer than its table.
  const int all_columns = ceil_div(span.length, max_of(page_size, 1));
  if (all_columns < int64_t{queries.used} * (stream.topk + 1) && has_every_page(stream, span, all_columns)) return;
  Range checked;  // columns; neighbouring queries select nearly the same ones
  for (int i = 0; i < queries.used; ++i) {
    const auto [position, visible, entries] = stream.select(span, queries, i);
    if (visible.size() == 0) continue;
    bool all_exist = true;
    const auto check_missing = [&, position = position](int column, int64_t page, Range keys) {
      all_exist = false;
      const Mask& mask = stream.mask;
      const auto in_page = [&](int64_t key) { return static_cast<int>(clamp_to<int64_t>(key, keys.begin, keys.end)); };
      keys = {in_page(int64_t{column} * page_size), in_page((column + int64_t{1}) * page_size)};
      if (mask && hides_from_all_heads(mask, mask.row(span.request, queries.first + i, position), keys)) return;
      given.fail("names page ", page, " in column ", column, " for request ", span.request, ", but the cache has ",
                 stream.keys.pages, " pages");
    };
    const auto check = [&](int column, Range keys) {
      const int64_t page = stream.table.integer(span.request, span.kv_head, column);
      if (!Range{0, stream.keys.pages}.contains(page)) check_missing(column, page, keys);
    };
    if (stream.indices) {
      for (int place = 0, places = entries.end / stream.block_size; place < places; ++place) {
        const Range keys = stream.block_keys(stream.listed(span, queries.first + i, place), visible);
        if (keys.size() == 0) continue;
        for (int column = keys.begin / page_size; int64_t{column} * page_size < keys.end; ++column) check(column, keys);
      }
      continue;
    }
    const Range columns{visible.begin / page_size, (visible.end - 1) / page_size + 1};
    for (int column = columns.begin; column < min_of(columns.end, checked.begin); ++column) check(column, visible);
    for (int column = max_of(columns.begin, checked.end); column < columns.end; ++column) check(column, visible);
    if (all_exist) checked = columns;
  }
}

}  // namespace

TokenAxes::TokenAxes(const Argument& rows, int count, const Argument& offsets, const Argument& lens)
    : rows_(rows), offsets_(offsets), lens_(lens) {
  for (int axis = 0; axis < count; ++axis) shape_ = shape_ + Shape{rows.tensor().size(axis)};
  const Shape& shape = shape_;
  offsets.integers().shape({kAny}, "[requests + 1]");
  if (offsets && shape.rank() == 2) offsets.fail("is for packed queries, but these have a batch axis");
  const int64_t total = shape.rank() == 2 ? shape[0] * shape[1] : shape[0];
  if (max_of(total, max_of(shape[0], shape[shape.rank() - 1])) > kMaxLength) {
    rows.fail("has ", shape, " tokens, but the limit is ", kMaxLength);
  }
  tokens_.offsets = offsets.view();
  tokens_.requests =
      offsets ? offsets.count(0, total > 0 ? 2 : 1, kMaxLength, "entries") - 1 : static_cast<int>(shape[0]);
  tokens_.extent = offsets || shape.rank() == 2 ? static_cast<int>(shape[shape.rank() - 1]) : 1;
  tokens_.lens = lens.integers().shape({tokens_.requests}, "[requests]").view();
}

View TokenAxes::view(const Argument& tensor, bool skip_head) const {
  const int next = shape_.rank();
  std::array axes{0, next == 2 ? 1 : kNoAxis, skip_head ? kNoAxis : next, skip_head ? next : next + 1};
  if (tokens_.offsets) std::swap(axes[0], axes[1]);
  return tensor.view(axes);
}

TokenAxes lower_token_axes(const Argument& q, const Argument& cu_seqlens_q, const Argument& q_lens) {
  q.rank(3, 4, "[tokens, heads, channels] or [requests, tokens, heads, channels]");
  return {q, q.tensor().rank - 2, cu_seqlens_q, q_lens};
}

int per_head_tables(const Call& call, const Tensor& page_table) {
  if (page_table.rank != 3) return 0;
  return call[page_table].count(1, 1, kMaxLength, "KV heads");
}

Mask lower_mask(const Argument& given, const TokenAxes& axes, int heads, MaskRows by, bool cycles) {
  if (!given) return {};
  given.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kBool});
  const Shape rows =
      by == MaskRows::kToken ? axes.shape() : Shape{by == MaskRows::kRequest ? axes.tokens().requests : kAny};
  const bool has_heads = given.tensor().rank > rows.rank() + 1;
  given.broadcasts_to(rows + (has_heads ? Shape{kAny, kAny} : Shape{kAny}),
                      has_heads ? "[rows, heads, keys]" : "[rows, keys]");
  Mask mask{.width = given.count(-1, 0, kMaxLength, "columns"),
            .planes = has_heads ? given.count(-2, 1, heads, "heads") : 1};
  if (heads % mask.planes != 0)
    given.fail("has ", mask.planes, " heads, which do not divide the ", heads, " of ", axes.rows());
  mask.plane_heads = cycles ? 1 : heads / mask.planes;
  std::array order{0, kNoAxis, has_heads ? 1 : kNoAxis, has_heads ? 2 : 1};
  if (by == MaskRows::kPosition) {
    std::swap(order[0], order[1]);
    mask.positions = given.count(0, 1, kMaxLength, "rows");
  }
  mask.terms = by == MaskRows::kToken ? axes.view(given, !has_heads) : given.view(order);
  return mask;
}

Stream lower_stream(const Call& call, const Cache& cache, const KeyStream& given, const TokenAxes& axes) {
  Stream lowered;
  lower_addressing(call, cache, given, axes, lowered);
  lower_window(call, given, axes, lowered);
  lower_indices(call, given, axes, lowered);
  lower_blocks(call, given, lowered);
  return lowered;
}

Tokens check_token_values(Call& call, const TokenAxes& axes) {
  Tokens tokens = axes.tokens();
  for (View* view : {&tokens.offsets, &tokens.lens}) *view = call.on_host(*view);
  check_offsets(axes.offsets_, tokens.offsets, tokens.requests, tokens.extent);
  for (int request = 0; tokens.lens && request < tokens.requests; ++request) {
    const int64_t length = tokens.lens.integer(request);
    if (const int used = tokens.span(request).used; length != used) {
      axes.lens_.fail("is ", length, " for request ", request,
                      length < 0 ? ", expected at least " : ", expected at most ", used);
    }
  }
  return tokens;
}

Stream check_stream_values(Call& call, const KeyStream& given, const Argument& mask, Stream stream,
                           const Tokens& host_tokens, int kv_heads) {
  if (stream.addressing == Addressing::kPhysical) return stream;
  for (View* view : {&stream.table, &stream.offsets, &stream.lens, &stream.starts, &stream.residual, &stream.positions,
                     &stream.indices, &stream.index_lens, &stream.ranges, &stream.mask.terms}) {
    *view = call.on_host(*view);
  }
  check_offsets(call[given.cu_seqlens_kv], stream.offsets, host_tokens.requests, stream.capacity);
  if (!stream.table && !stream.lens && !stream.residual && !stream.positions && !stream.mask && stream.ratio == 1)
    return stream;
  const bool reads_pages = stream.table && call.context().stage == Stage::kRun;
  const int distinct_heads = stream.selects_by_head() ? kv_heads : 1;
  for (int request = 0; request < host_tokens.requests; ++request) {
    check_positions(call[given.q_positions], stream.positions, request, host_tokens.span(request));
    for (int kv_head = 0; kv_head < distinct_heads; ++kv_head) {
      const KeySpan span = stream.span(request, kv_head);
      check_lengths(call, given, stream, span);
      if (stream.mask) check_mask_reach(mask, stream, span, host_tokens.span(request));
      if (reads_pages) check_pages(call[given.page_table], stream, span, host_tokens.span(request));
    }
  }
  return stream;
}

}  // namespace attnkit
