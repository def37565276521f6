#include "ops/lower_cache.h"

#include <bit>
#include <limits>

#include "core/packed_formats.h"

namespace attnkit {
namespace {

constexpr int kMaxCount = std::numeric_limits<int>::max();
constexpr int kMaxChannels = 1 << 20;

// One tensor of codes in any layout, as a cache of one part.
CacheRows lower_layout(Argument codes, Layout layout, bool ragged) {
  const Tensor& data = codes.tensor();
  if (ragged && data.rank < 4) {
    if (layout != Layout::kBSND) codes.fail("is ragged, so its layout must be BSND");
    codes = codes.rank(2, 3, "[rows, kv_heads, channels]").unsqueezed(0);
  }
  const bool strips = layout == Layout::kNZ;
  const int full_rank = strips ? 5 : 4;
  const int head_axis = layout == Layout::kBSND ? 2 : 1;
  const int slot_axis = layout == Layout::kBSND ? 1 : full_rank - 2;
  constexpr std::array kMeanings = {"[pages, page_size, kv_heads, channels]", "[pages, kv_heads, page_size, channels]",
                                    "[pages, kv_heads, strips, page_size, strip_width]"};
  codes.rank(full_rank - 1, full_rank, kMeanings.at(static_cast<size_t>(layout)));
  if (data.rank < full_rank) codes = codes.unsqueezed(head_axis);

  CacheRows rows;
  rows.pages = codes.count(0, ragged ? 1 : 0, ragged ? 1 : kMaxCount, "pages");
  rows.page_size = codes.count(slot_axis, 0, kMaxCount, "slots per page");
  rows.heads = codes.count(head_axis, 1, kMaxChannels, "KV heads");
  RowPart& part = rows.main;
  part.element_size = size_of(data.dtype);
  part.width = codes.count(-1, 1, kMaxChannels, "channels");
  part.codes = codes.view({0, slot_axis, head_axis, strips ? 2 : 3});
  const bool adjacent = part.width == 1 || data.strides[full_rank - 1] == 1 || data.elements() == 0;
  if (!strips) {
    if (!adjacent) part.strip_shift = 0;
    return rows;
  }
  const auto strip_width = static_cast<unsigned>(part.width);
  if (!std::has_single_bit(strip_width))
    codes.fail("has strips of ", strip_width, " channels, expected a power of two");
  if (!adjacent) codes.fail("has stride ", data.strides[4], " within its strips, expected 1");
  part.strip_shift = std::countr_zero(strip_width);
  part.width *= codes.count(2, 1, kMaxChannels / part.width, "strips");
  return rows;
}

void lower_scales(const Call& call, const Cache& cache, int heads, CacheRows& rows) {
  RowPart& part = rows.main;
  if (part.element_size > 1) {
    if (cache.scale || cache.offset) {
      call.fail(cache.scale ? cache.scale : cache.offset, "is for int8 and float8 caches, not ", part.codes.dtype);
    }
    return;
  }
  const Tensor& scale = cache.scale;
  const bool per_token = scale && scale.rank >= 3;
  part.scaling = per_token ? Scaling::kPerToken : Scaling::kFixed;
  if (per_token && cache.offset) call.fail(cache.offset, "cannot be combined with per-token scales");
  call[scale].type({DType::kFloat32, DType::kInt64});
  const Argument offset = call[cache.offset];
  offset.type({DType::kInt32, DType::kFloat32}).shape({heads, part.width}, "[kv_heads, channels]");
  part.offsets = offset.view();
  if (!scale) return;

  if (is_host_scalar(scale)) {
    if (call.context().stage == Stage::kRun) memcpy(&part.uniform_scale, scale.data, sizeof(float));
    return;
  }
  const Argument scales = call[scale];
  if (per_token) {
    scales.type({DType::kFloat32}).shape({rows.pages, rows.page_size, rows.heads}, "[pages, page_size, kv_heads]");
    part.scales = scales.view();
  } else {
    if (scale.rank == 1) scales.broadcasts_to({heads}, "[kv_heads]");
    if (scale.rank == 2) {
      scales.shape({heads, part.width}, "[kv_heads, channels]");
      part.group_shift = 0;
    }
    part.scales = scales.view({kNoAxis, kNoAxis, 0, 1});
  }
  // An int64 scale is read through its low half, which comes first on every supported processor.
  part.scales.dtype = DType::kFloat32;
}

// `rows` holds the tensor's bytes as if they were channels.
void unpack(const Argument& data, Layout layout, const PackedFormat& format, CacheRows& rows) {
  data.type({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  const int row_bytes = rows.main.width;
  if (format.encoding.scaling == Scaling::kGgml && data.tensor().device.type != DeviceType::kCpu) {
    data.fail("has a format of ggml's, which only the CPU takes");
  }
  if (format.channels == 0) {
    if (layout == Layout::kNZ) data.fail("is packed, so its layout must be BSND or BNSD");
    if (row_bytes % format.block_bytes() != 0) {
      data.fail("has rows of ", row_bytes, " bytes, expected ", format.block_bytes(), " for each ", format.group(),
                " channels");
    }
  } else if (layout != Layout::kBSND) {
    data.fail("is packed, so its layout must be BSND");
  } else if (rows.heads != 1 || row_bytes != format.block_bytes()) {
    data.fail("has shape ", Shape(data.tensor()), ", expected [pages, page_size, 1, ", format.block_bytes(), "]");
  }
  const bool after_page = format.scale_place == ScalePlace::kAfterPage;
  View codes = rows.main.codes;
  if (!rows.main.contiguous() ||
      (after_page && rows.slots() > 0 && rows.page_size > 1 && codes.stride[1] != row_bytes)) {
    data.fail("is packed, so the bytes of each ", after_page ? "page" : "row", " must be contiguous");
  }

  const auto& [code_type, group_shift, scaling, nibbles, spreads_nan] = format.encoding;
  const int width = row_bytes / format.block_bytes() * format.block_channels() - format.rope_channels;
  const int scale_size = size_of(format.scale_type);
  const int stride = after_page ? row_bytes - format.scale_bytes(width) : row_bytes;
  if (after_page) codes.stride[1] = stride;
  const int alignment = format.channels == 0 ? scale_size : 4;
  if ((reinterpret_cast<intptr_t>(codes.data) | codes.stride[0] | codes.stride[1] | codes.stride[2]) % alignment != 0) {
    data.fail("is packed, so its address and strides must be multiples of ", alignment, " bytes");
  }
  if (format.rope_channels != 0) {
    rows.rope = {.codes = codes, .width = format.rope_channels, .element_size = size_of(DType::kBFloat16)};
    rows.rope.codes.dtype = DType::kBFloat16;
    rows.rope.codes.data += stride - rows.rope.bytes(format.rope_channels);
  }
  RowPart& part = rows.main = {.codes = codes,
                               .scales = codes,
                               .width = width,
                               .element_size = 1,
                               .group_shift = width == format.group() ? kWholeRow : group_shift,
                               .scaling = scaling,
                               .nibbles = nibbles,
                               .spreads_nan = spreads_nan};
  part.codes.dtype = code_type;
  part.scales.dtype = format.scale_type;
  part.scales.stride[3] = scale_size;
  if (format.scale_place == ScalePlace::kBeforeGroup) {
    part.codes.data += scale_size;
    part.codes.stride[3] = part.scales.stride[3] = format.block_bytes();
    part.strip_shift = part.group_shift = group_shift;
  } else if (after_page) {
    part.scales.data += int64_t{stride} * rows.page_size;
    part.scales.stride[1] = format.scale_bytes(width);
  } else {
    part.scales.data += format.code_bytes(width);
  }
}

}  // namespace

int64_t row_bytes(Format format, int64_t channels) {
  if (format == Format::kPlain || format > kLastFormat)
    refuse("row_bytes", Name() / "format", "is not a packed format");
  const PackedFormat& packed = packed_format(format);
  const int block = packed.block_channels();
  if (packed.channels != 0 ? channels != block : channels < 1 || channels > kMaxChannels || channels % block != 0) {
    refuse("row_bytes", Name() / "channels", "is ", channels, ", expected ",
           packed.channels != 0 ? "" : "a multiple of ", block);
  }
  return channels / block * packed.block_bytes();
}

CacheRows lower_cache(const Call& call, const Cache& cache, const CacheUse& use) {
  const Argument data = call[cache.data];
  data.required();
  CacheRows rows = lower_layout(data, cache.layout, use.ragged);
  if (use.heads != 0 && rows.heads != 1 && rows.heads != use.heads) {
    data.fail("has ", rows.heads, " KV heads, expected 1 or ", use.heads);
  }
  if (cache.format != Format::kPlain) {
    if (cache.scale || cache.offset || cache.rope) data.fail("is packed, so it takes no scale, offset or rope");
    unpack(data, cache.layout, packed_format(cache.format), rows);
    return rows;
  }
  if (cache.data.dtype == DType::kUInt8) data.fail("has type uint8: name its packed format, or view it as float8");
  data.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8, DType::kFloat8E4M3});
  lower_scales(call, cache, use.heads != 0 ? use.heads : rows.heads, rows);
  if (cache.rope) {
    const Argument rope = call[cache.rope];
    rope.floats();
    const CacheRows apart = lower_layout(rope, cache.layout, use.ragged);
    check_same_slots(rope, apart, data, rows);
    rows.rope = apart.main;
  }
  return rows;
}

void check_same_slots(const Argument& given, const CacheRows& rows, const Argument& other,
                      const CacheRows& other_rows) {
  if (rows.pages != other_rows.pages || rows.page_size != other_rows.page_size || rows.heads != other_rows.heads) {
    given.fail("has [pages, page_size, kv_heads] = ", Shape{rows.pages, rows.page_size, rows.heads}, ", but ", other,
               " has ", Shape{other_rows.pages, other_rows.page_size, other_rows.heads});
  }
}

void check_slot_values(Call& call, const Tensor& slots, int tokens, int heads, const CacheRows& cache) {
  if (!call.checks_values()) return;
  const View values = call.on_host(call[slots].view());
  for (int token = 0; token < tokens; ++token) {
    for (int head = 0; head < heads; ++head) {
      if (const int64_t slot = values.integer(token, head); slot >= cache.slots()) {
        call.fail(slots, "is ", slot, " for token ", token, ", but the cache has ", cache.slots(), " slots");
      }
    }
  }
}

}  // namespace attnkit
