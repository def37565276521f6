#include "ops/lower_cache.h"

#include <bit>
#include <limits>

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

// A packed page holds float8 codes, bfloat16 rotary channels and scales, each at a fixed stride per row.
struct PackedFormat {
  int row_bytes;  // what the tensor declares, scales included
  int codes;
  int rope_channels;
  int row_stride;
  int group_shift;
  DType scale_type;
  int trailing_scale_stride;  // if not 0, the scales follow the page's last row and not each row's codes
};

constexpr PackedFormat packed_format(Format format) {
  if (format == Format::kFp8V32) return {656, 512, 64, 656, 7, DType::kFloat32, 0};
  if (format == Format::kFp8V4) return {584, 448, 64, 576, 6, DType::kUInt8, 8};
  return {132, 128, 0, 128, kWholeRow, DType::kFloat32, 4};
}

void unpack(const Argument& data, const PackedFormat& format, CacheRows& rows) {
  data.type({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  RowPart& part = rows.main;
  if (rows.heads != 1 || part.width != format.row_bytes) {
    data.fail("has shape ", Shape(data.tensor()), ", expected [pages, page_size, 1, ", format.row_bytes, "]");
  }
  const bool trailing = format.trailing_scale_stride != 0;
  View codes = part.codes;
  if (!part.contiguous() ||
      (trailing && rows.slots() > 0 && rows.page_size > 1 && codes.stride[1] != format.row_bytes)) {
    data.fail("is packed, so the bytes of each ", trailing ? "page" : "row", " must be contiguous");
  }
  if (trailing) codes.stride[1] = format.row_stride;
  if ((reinterpret_cast<intptr_t>(codes.data) | codes.stride[0] | codes.stride[1]) % 4 != 0) {
    data.fail("is packed, so its address and strides must be multiples of 4 bytes");
  }
  codes.dtype = DType::kFloat8E4M3;

  View scales = codes;
  scales.dtype = format.scale_type;
  scales.stride[3] = size_of(format.scale_type);
  scales.data += trailing ? int64_t{format.row_stride} * rows.page_size : format.codes;
  if (trailing) scales.stride[1] = format.trailing_scale_stride;
  part = {.codes = codes,
          .scales = scales,
          .width = format.codes,
          .element_size = 1,
          .group_shift = format.group_shift,
          .scaling = Scaling::kPowerOfTwo};
  if (format.rope_channels == 0) return;

  View rope = codes;
  rope.dtype = DType::kBFloat16;
  rope.data += format.row_stride - 2 * format.rope_channels;
  rows.rope = {.codes = rope, .width = format.rope_channels, .element_size = 2};
}

}  // namespace

CacheRows lower_cache(const Call& call, const Cache& cache, const CacheUse& use) {
  const Argument data = call[cache.data];
  data.required();
  CacheRows rows = lower_layout(data, cache.layout, use.ragged);
  if (use.heads != 0 && rows.heads != 1 && rows.heads != use.heads) {
    data.fail("has ", rows.heads, " KV heads, expected 1 or ", use.heads);
  }
  if (cache.format != Format::kPlain) {
    if (cache.layout != Layout::kBSND) data.fail("is packed, so its layout must be BSND");
    if (cache.scale || cache.offset || cache.rope) data.fail("is packed, so it takes no scale, offset or rope");
    unpack(data, packed_format(cache.format), rows);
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
