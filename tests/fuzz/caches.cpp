#include "caches.h"

#include <map>

namespace attnkit::fuzz {
namespace {

Tensor with_axis(Tensor tensor, int axis) {
  require(tensor.rank >= axis && tensor.rank < Tensor::kMaxRank, "accepted a cache of the wrong rank");
  for (auto* numbers : {&tensor.shape, &tensor.strides}) {
    std::copy_backward(numbers->begin() + axis, numbers->end() - 1, numbers->end());
  }
  tensor.shape.at(axis) = 1;
  tensor.strides.at(axis) = 0;
  ++tensor.rank;
  return tensor;
}

Tensor with_all_axes(Tensor tensor, Layout layout, bool ragged) {
  if (!tensor) return tensor;
  if (ragged && tensor.rank < 4) tensor = with_axis(tensor, 0);
  const int rank = layout == Layout::kNZ ? 5 : 4;
  if (tensor.rank < rank) tensor = with_axis(tensor, layout == Layout::kBSND ? 2 : 1);
  require(tensor.rank == rank, "accepted a cache of the wrong rank");
  return tensor;
}

int64_t width_of(const Tensor& tensor) {
  return !tensor ? 0 : tensor.rank == 5 ? tensor.shape[2] * tensor.shape[4] : tensor.shape[3];
}

Tensor draw_part(Draw& draw, const CacheShape& cache, Layout layout, DType type, int width, Strides strides,
                 bool written) {
  const Index pages = cache.ragged ? Index{} : Index{cache.pages};
  const Index heads = cache.heads == 1 && draw.one_in(4) ? Index{} : Index{cache.heads};
  Index shape = pages + cache.page_size + heads + width;
  if (layout == Layout::kBNSD) shape = pages + heads + cache.page_size + width;
  if (layout == Layout::kNZ) {
    const int strip = std::min(width & -width, draw.pick({16, 32, 8, 64, 1}));
    shape = pages + heads + width / strip + cache.page_size + strip;
    strides = Strides::kAdjacentChannels;
  }
  return written ? draw.output(type, shape, strides) : draw.input(type, shape, strides);
}

const std::map<Format, Packing> kPackings = {
    {Format::kFp8V32, {512, 128, 8, DType::kFloat32, Packing::kAfterCodes, 64}},
    {Format::kFp8V4, {448, 64, 8, DType::kUInt8, Packing::kAfterPage, 64, 1}},
    {Format::kFp8Indexer, {128, 128, 8, DType::kFloat32, Packing::kAfterPage}},
    {Format::kQ8_0, {0, 32, 8, DType::kFloat16, Packing::kBeforeGroup}},
    {Format::kQ4_0, {0, 32, 4, DType::kFloat16, Packing::kBeforeGroup}},
    {Format::kFp8V41, {512, 32, 8, DType::kUInt8, Packing::kAfterCodes}},
    {Format::kFp8V41Split, {512, 32, 8, DType::kUInt8, Packing::kAfterPage}},
    {Format::kFp4V41, {512, 16, 4, DType::kFloat8E4M3, Packing::kAfterCodes}},
    {Format::kFp4V41Split, {512, 16, 4, DType::kFloat8E4M3, Packing::kAfterPage}},
    {Format::kMxfp4Indexer, {128, 32, 4, DType::kUInt8, Packing::kAfterPage}},
};

double float4_value(int64_t nibble) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return nibble & 8 ? -kMagnitudes[nibble & 7] : kMagnitudes[nibble & 7];
}

double nearest_float4(double x) {
  const double step = std::abs(x) < 2 ? 0.5 : std::abs(x) < 4 ? 1 : 2;
  return std::clamp(std::nearbyint(x / step) * step, -6., 6.);
}

std::vector<Format> formats_for(const CacheShape& shape, const CacheKind& kind) {
  std::vector<Format> formats;
  for (const auto& [format, packing] : kPackings) {
    const bool fits = packing.channels == 0 ? shape.width % packing.group == 0
                                            : shape.heads == 1 && shape.width == packing.channels + packing.rope;
    if (fits && kind.may_pack && !(kind.one_part && packing.rope != 0)) formats.push_back(format);
  }
  return formats;
}

Cache draw_packed(Draw& draw, const CacheShape& shape, Format format, bool written) {
  const Packing& packing = kPackings.at(format);
  Cache cache;
  cache.format = format;
  if (packing.channels == 0 && !shape.ragged && draw.flag()) cache.layout = Layout::kBNSD;
  const DType type = draw.pick({DType::kUInt8, DType::kFloat8E4M3});
  const auto row_bytes = static_cast<int>(packing.row_bytes(shape.width - packing.rope));
  cache.data = draw_part(draw, shape, cache.layout, type, row_bytes, Strides::kContiguous, written);
  if (!draw.spoilt()) CacheModel(cache, shape.ragged).fill_packed(draw);
  return cache;
}

Real q8_0_code(Real x, Real scale) {
  return scale.value == 0 ? 0 : through(x / scale * 1, [](double y) { return std::clamp(std::round(y), -127., 127.); });
}

void draw_scales(Draw& draw, const CacheShape& shape, const CacheKind& kind, DType codes, int width, Cache& cache) {
  const int heads = shape.served_heads != 0 ? shape.served_heads : shape.heads;
  const double typical = codes == DType::kInt8 ? 1. / 96 : draw.pick({0.75, 1. / 256});
  const int sharing = draw.below(kind.may_scale_channels ? 6 : 5);
  if (sharing == 0) {
    cache.scale = draw.scales(DType::kFloat32, {shape.pages, shape.page_size, shape.heads}, typical, kind.written);
    return;
  }
  const Index shapes[] = {{}, {1}, {heads}, {heads, width}};
  if (sharing > 1) cache.scale = draw.scales(draw.pick({DType::kFloat32, DType::kInt64}), shapes[sharing - 2], typical);
  if (kind.may_scale_channels && draw.one_in(4)) {
    cache.offset = draw.input(draw.pick({DType::kInt32, DType::kFloat32}), {heads, width});
  }
}

}  // namespace

int draw_width(Draw& draw, int most) {
  const int usual = draw.pick({0, 0, 0, 64, 128, 512, 576, 96});
  return usual != 0 && usual <= most ? usual : draw.size(1, draw.one_in(4) ? most : std::min(most, 80));
}

Cache draw_cache(Draw& draw, const CacheShape& shape, const CacheKind& kind) {
  if (const std::vector<Format> formats = formats_for(shape, kind); !formats.empty() && draw.flag()) {
    return draw_packed(draw, shape, formats[draw.below(static_cast<int>(formats.size()))], kind.written);
  }

  Cache cache;
  cache.layout = shape.ragged ? Layout::kBSND : draw.pick({Layout::kBSND, Layout::kBSND, Layout::kBNSD, Layout::kNZ});
  const DType codes =
      kind.codes != DType::kNone ? kind.codes : draw.pick({kind.floats, kind.floats, DType::kInt8, DType::kFloat8E4M3});
  const int rope = kind.one_part ? 0 : kind.rope >= 0 ? kind.rope : draw.one_in(4) ? draw.size(0, shape.width - 1) : 0;
  cache.data = draw_part(draw, shape, cache.layout, codes, shape.width - rope, Strides::kAny, kind.written);
  if (rope > 0) cache.rope = draw_part(draw, shape, cache.layout, kind.floats, rope, Strides::kAny, kind.written);
  if (size_of(codes) == 1) draw_scales(draw, shape, kind, codes, shape.width - rope, cache);
  if (draw.spoils()) {
    if (draw.flag()) cache.layout = static_cast<Layout>(draw.below(4));
    if (draw.flag()) cache.format = static_cast<Format>(draw.below(static_cast<int>(kPackings.size()) + 2));
  }
  return cache;
}

Tensor draw_slots(Draw& draw, const Index& shape, const CacheShape& cache) {
  std::vector<int64_t> unused = draw.shuffled(int64_t{cache.pages} * cache.page_size);
  return draw.integers(shape, [&]() -> int64_t {
    if (unused.empty() || draw.noise(0, 7) == 0) return -draw.noise(1, 3);
    const int64_t slot = unused.back();
    unused.pop_back();
    return slot;
  });
}

Row through_q8_0(std::span<const Real> block) {
  const Real scale = largest_magnitude(block) / 127;
  Row values;
  for (const Real x : block) values.push_back(q8_0_code(x, scale) * rounded(scale, DType::kFloat16));
  return values;
}

CacheModel::CacheModel(const Cache& cache, bool ragged) : cache_(cache) {
  require(cache.data && cache.layout <= Layout::kNZ && (!packed() || kPackings.contains(cache.format)),
          "accepted no sound cache");
  const Tensor& data = cache_.data = with_all_axes(cache.data, cache.layout, ragged);
  cache_.rope = with_all_axes(cache.rope, cache.layout, ragged);
  pages_ = data.shape[0];
  page_size_ = data.size(cache.layout == Layout::kBSND ? 1 : -2);
  heads_ = data.size(cache.layout == Layout::kBSND ? 2 : 1);
  code_width_ = width_of(data);
  rope_width_ = width_of(cache_.rope);
  if (!packed()) return;
  packing_ = kPackings.at(cache.format);
  code_width_ = ggml() ? code_width_ / packing_.row_bytes(packing_.group) * packing_.group : packing_.channels;
  rope_width_ = packing_.rope;
  require(packing_.row_bytes(code_width_) == width_of(data), "accepted rows of the wrong size");
}

Element CacheModel::in_layout(const Tensor& tensor, int64_t slot, int64_t head, int64_t c) const {
  require(slot >= 0 && slot < slots(), "accepted a slot outside the cache");
  const int64_t page = slot / page_size_, row = slot % page_size_;
  if (heads_ == 1) head = 0;
  if (cache_.layout == Layout::kBSND) return at(tensor, {page, row, head, c});
  if (cache_.layout == Layout::kBNSD) return at(tensor, {page, head, row, c});
  return at(tensor, {page, head, c / tensor.shape[4], row, c % tensor.shape[4]});
}

// Counted from the start of the head's rows in the slot's page.
Element CacheModel::in_page(int64_t slot, int64_t head, int64_t bytes, DType type) const {
  require(slot >= 0 && slot < slots(), "accepted a slot outside the cache");
  const int64_t row_bytes = cache_.data.shape[3];
  return {in_layout(cache_.data, slot - slot % page_size_ + bytes / row_bytes, head, bytes % row_bytes).address, type};
}

// From one slot's codes to the next's.
int64_t CacheModel::body_bytes() const {
  if (packing_.scales != Packing::kAfterPage) return cache_.data.shape[3];
  return code_width_ * packing_.code_bits / 8 + 2 * rope_width_;
}

// For codes of 4 bits, the byte that holds it.
Element CacheModel::channel(int64_t slot, int64_t head, int64_t c) const {
  const int64_t turned = c - code_width_;
  if (!packed()) return turned < 0 ? in_layout(cache_.data, slot, head, c) : in_layout(cache_.rope, slot, head, turned);
  const int64_t start = slot % page_size_ * body_bytes();
  if (turned >= 0) return in_page(slot, head, start + body_bytes() - 2 * (rope_width_ - turned), DType::kBFloat16);
  if (!ggml())
    return in_page(slot, head, start + c * packing_.code_bits / 8,
                   packing_.float4() ? DType::kInt8 : DType::kFloat8E4M3);
  return in_page(slot, head, start + c / 32 * packing_.row_bytes(32) + 2 + c % (4 * packing_.code_bits), DType::kInt8);
}

double CacheModel::code(int64_t slot, int64_t head, int64_t c) const {
  const Element stored = channel(slot, head, c);
  if (packing_.code_bits != 4) return stored.real();
  if (packing_.float4()) return float4_value(stored.integer() >> c % 2 * 4);
  return static_cast<double>((stored.integer() >> (c % 32 < 16 ? 0 : 4) & 15) - 8);
}

Element CacheModel::stored_scale(int64_t slot, int64_t head, int64_t c) const {
  const int64_t row = slot % page_size_, group = c / group_width();
  if (!packed()) return at(cache_.scale, {slot / page_size_, row, heads_ == 1 ? 0 : head});
  const int64_t body = body_bytes(), among_scales = group * size_of(packing_.scale_type);
  const int64_t places[] = {body * row + code_width_ * packing_.code_bits / 8 + among_scales,
                            body * page_size_ + (cache_.data.shape[3] - body) * row + among_scales,
                            body * row + group * packing_.row_bytes(packing_.group)};
  return in_page(slot, head, places[packing_.scales], packing_.scale_type);
}

double CacheModel::scale(int64_t slot, int64_t head, int64_t c) const {
  if (!writer_scales()) {
    return cache_.scale ? as_scale(broadcast_at(cache_.scale, Index{head, c}.slice(0, cache_.scale.rank))).real() : 1;
  }
  const Element stored = stored_scale(slot, head, c);
  if (stored.type != DType::kUInt8) return stored.real();
  const int exponent = static_cast<uint8_t>(stored.integer());
  return exponent == 255 ? NAN : std::ldexp(1, exponent - 127);
}

double CacheModel::offset(int64_t head, int64_t c) const {
  return cache_.offset ? at(cache_.offset, {head, c}).real() : 0;
}

Row CacheModel::read(int64_t slot, int64_t head) const {
  Row row(width());
  double factor = 1;
  for (int64_t c = 0; c < width(); ++c) {
    row[c] = code(slot, head, c);
    if (!quantised() || c >= code_width_) continue;
    if (c % group_width() == 0 || cache_.scale.rank == 2) factor = scale(slot, head, c);
    row[c] = (row[c] + offset(head, c)) * factor;
  }
  return row;
}

// Checks the scale that a writer chose for the group that starts at channel `first`, and returns it.
double CacheModel::expect_scale(const Written& written, int64_t first) const {
  const Real largest = largest_magnitude(std::span(written.row).subspan(first, group_width()));
  const Element stored = stored_scale(written.slot, written.head, first);
  if (!packed()) {
    stored.expect(largest / (cache_.data.dtype == DType::kInt8 ? 127 : 448));
    return stored.result();
  }
  if (stored.type == DType::kFloat8E4M3) {
    stored.expect(max(largest / 6, 0x1p-9));
    return stored.result();
  }
  const Real least = packing_.float4() ? largest / 6 : max(largest, 1e-4F) / 448;
  const Real exponent = through(least, [](double x) { return std::ceil(std::log2(std::max(x, 0x1p-126))); });
  if (stored.type == DType::kFloat32) {
    stored.expect(through(exponent, [](double x) { return std::exp2(x); }));
    return stored.result();
  }
  const int actual = static_cast<uint8_t>(*stored.address) - 127;
  require(!(std::abs(actual - exponent.value) > exponent.error), "chose the wrong exponent for a group");
  Memory::get().account_for(stored.address, 1, std::isfinite(exponent.value));
  return std::ldexp(1, actual);
}

void CacheModel::expect_float4_group(const Written& written, int64_t first) const {
  const double scale = expect_scale(written, first);
  const bool known = std::isfinite(largest_magnitude(std::span(written.row).subspan(first, group_width())).value);
  for (int64_t c = first; c < first + group_width(); ++c) {
    const Element byte = channel(written.slot, written.head, c);
    const Real code = through(written.row[c] / scale, nearest_float4);
    require(!known || !(std::abs(float4_value(*byte.address >> c % 2 * 4) - code.value) > code.error),
            "stored the wrong nibble");
    if (c % 2 == 0) Memory::get().account_for(byte.address, 1, known);
  }
}

// Which value sets a Q4_0 scale is open if two are about as large, so codes are checked against the scale that it has.
void CacheModel::expect_block(const Written& written, int64_t first) const {
  const auto block = std::span(written.row).subspan(first, 32);
  const Element stored = stored_scale(written.slot, written.head, first);
  const bool nibbles = packing_.code_bits == 4;
  Real scale = largest_magnitude(block) / (nibbles ? 8 : 127);
  if (nibbles && std::signbit(stored.result())) scale = -scale;
  stored.expect(scale);
  Real lowest = 0;
  for (int64_t c = 0; c < 32; ++c) {
    const Element byte = channel(written.slot, written.head, first + c);
    if (!nibbles) {
      byte.expect(q8_0_code(block[c], scale));
      continue;
    }
    const Real quotient = scale.value == 0 ? 0 : block[c] / scale * 1;
    const Real code = through(quotient + 8.5, [](double y) { return std::clamp(std::trunc(y), 0., 15.); });
    const int actual = static_cast<uint8_t>(*byte.address) >> (c / 16 * 4) & 15;
    require(!(std::abs(actual - code.value) > code.error), "stored the wrong nibble");
    if (c < 16) Memory::get().account_for(byte.address, 1, std::isfinite(code.value + code.error));
    lowest = -max(-lowest, -quotient);
  }
  require(!nibbles || scale.value == 0 || !(lowest.value - lowest.error > -7.999),
          "gave a block's scale the wrong sign");
}

void CacheModel::expect(const std::vector<Written>& rows, double code_error) const {
  const auto place = [&](const Written& row) { return std::pair(row.slot, heads_ == 1 ? 0 : row.head); };
  std::map<std::pair<int64_t, int64_t>, int> writers;
  for (const Written& written : rows) ++writers[place(written)];

  for (const Written& written : rows) {
    const auto& [slot, head, row, codes_begin, codes_end] = written;
    require(std::ssize(row) == width(), "accepted rows of another width than the cache's");
    double factor = 1;
    for (int64_t c = 0; c < width(); ++c) {
      const Element stored = channel(slot, head, c);
      const bool coded = quantised() && c < code_width_, starts_group = coded && c % group_width() == 0;
      if (writers[place(written)] > 1) {
        stored.expect_anything();
        if (starts_group && writer_scales()) stored_scale(slot, head, c).expect_anything();
      } else if (ggml()) {
        if (starts_group) expect_block(written, c);
      } else if (packing_.float4()) {
        if (starts_group) expect_float4_group(written, c);
      } else if (!coded || (codes_begin <= c && c < codes_end)) {
        stored.expect(row[c]);
      } else {
        if (!writer_scales()) factor = scale(slot, head, c);
        if (writer_scales() && starts_group) factor = expect_scale(written, c);
        stored.expect(factor == 0 ? Real(0) : row[c] / factor - Real(offset(head, c), code_error));
      }
    }
  }
}

void CacheModel::fill_packed(Draw& draw) const {
  for_each_index({slots(), heads_}, [&](const Index& row) {
    for (int64_t c = 0; c < code_width_; c += group_width()) {
      const Element stored = stored_scale(row[0], row[1], c);
      if (stored.type == DType::kFloat8E4M3) {
        stored.set_integer(draw.noise(0x18, 0x2F));  // from 1/16 to 1/2
        continue;
      }
      const double unit = !ggml() ? 1 : packing_.code_bits == 4 ? -1. / 4 : 1. / 64;
      stored.set(stored.type == DType::kUInt8 ? draw.noise(125, 127) : unit * draw.noise(3, 12) / 11);
    }
    for (int64_t c = code_width_; c < width(); ++c) channel(row[0], row[1], c).set(draw.noise(-99, 99) / 64.);
  });
}

}  // namespace attnkit::fuzz
