#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// The channels that are worked on at once where a row needs a buffer.
constexpr int kBatch = 256;

// The end of the aligned run of 1 << shift channels that holds channel c.
int run_end(int c, int shift, int limit) { return min_of(((c >> shift) + 1) << shift, limit); }

// Calls visit(c, count, stride) for each run of channels whose codes lie at one stride.
template <class Visitor>
void for_each_strip(const RowPart& part, int first, int last, Visitor visit) {
  if (part.strip_shift == 0) return visit(first, last - first, part.codes.stride[3]);
  for (int c = first, end = 0; c < last; c = end) {
    end = run_end(c, part.strip_shift, last);
    visit(c, end - c, part.element_size);
  }
}

// Replaces each x[i] by combine(x[i], y[i]).
template <class Combine>
void combine_with(float* x, const float* y, int count, Combine combine) {
  for (int i = 0; i < count; i += kLanes) {
    store_first(x + i, combine(load_first(x + i, count - i), load_first(y + i, count - i)), count - i);
  }
}

void load_offsets(const RowPart& part, int head, int c, int count, float* to) {
  load_floats(part.offsets.at(head, c), part.offsets.dtype, part.offsets.stride[1], count, to);
}

void load_scales(const RowPart& part, Slot slot, int head, int first, int count, float* to) {
  if (part.group_shift == 0) {
    return load_floats(part.scales.at(slot.page, slot.offset, head, first), DType::kFloat32, part.scales.stride[3],
                       count, to);
  }
  for (int c = first, end = 0; c < first + count; c = end) {
    end = run_end(c, part.group_shift, first + count);
    const float scale = part.scale(slot, head, c);
    for (int i = c; i < end; ++i) to[i - first] = scale;
  }
}

// The common case in one pass: no offsets, and runs of adjacent codes under one scale.
template <DType kType>
void decode_runs(const RowPart& part, Slot slot, int head, int first, int last, float* to) {
  const char* row = part.row(slot, head);
  for (int c = first, end = 0; c < last; c = end) {
    end = run_end(c, min_of(part.strip_shift, part.group_shift), last);
    const char* codes = row + part.channel_offset(c);
    const float scale = part.scale(slot, head, c);
    float* run = to + (c - first);
    const int count = end - c;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(run + i, load<kType>(codes + i) * scale);
    if (i < count) store_first(run + i, load_first<kType>(codes + i, count - i) * scale, count - i);
  }
}

// A group's largest magnitude, as RowPart::pick_scale takes it.
float find_extreme(const RowPart& part, const float* from, int count) {
  Floats largest{};
  Ints unordered{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load_first(from + i, count - i);
    largest = max(largest, abs(x));
    unordered |= x != x;
  }
  if (part.spreads_nan && any(unordered)) return bits_as<float>(kNanBits);
  const float magnitude = max_lanes(largest);
  if (part.nibbles != Nibbles::kInt4Halves) return magnitude;
  while (fabsf(*from) != magnitude) ++from;
  return *from;
}

// ggml multiplies by the inverse of a scale that is not yet rounded, and rounds ties away from zero.
void encode_ggml_block(const RowPart& part, const float* from, float scale, char* to) {
  constexpr int kHalf = kGgmlBlock / 2;
  const float inverse = scale == 0 ? 0 : 1 / scale;
  const auto truncated = [](Floats x, float least, float most) {
    return __builtin_convertvector(x != x ? Floats{} : min(max(x, splat(least)), splat(most)), Ints);
  };
  for (int c = 0; c < kHalf; c += kLanes) {
    const Floats halves[] = {load(from + c) * inverse, load(from + kHalf + c) * inverse};
    if (part.nibbles == Nibbles::kInt4Halves) {
      store_uint8(to + c, bits_as<Words>(truncated(halves[0] + 8.5F, 0, 15) | truncated(halves[1] + 8.5F, 0, 15) << 4));
      continue;
    }
    for (int i = 0; i < 2; ++i) {
      constexpr float kBelowHalf = 0x1.FFFFFEp-2F;
      const Ints codes = truncated(halves[i] + (halves[i] < 0 ? splat(-kBelowHalf) : splat(kBelowHalf)), -127, 127);
      store_uint8(to + i * kHalf + c, bits_as<Words>(codes) & 0xFF);
    }
  }
}

void encode_float4(const float* from, int count, float scale, char* to) {
  for (int c = 0; c < count; c += kLanes) {
    const Ints codes = round_to_float4(load(from + c) / scale);
    for (int i = 0; i < kLanes; i += 2) *to++ = static_cast<char>(codes[i] | codes[i + 1] << 4);
  }
}

// Whole vectors never cross a group, which has at least 16 channels.
void decode_nibbles(const RowPart& part, Slot slot, int head, int first, int count, float* to) {
  const char* row = part.row(slot, head);
  int c = first;
  for (; first % kLanes == 0 && c + kLanes <= first + count; c += kLanes) {
    const char* at = row + part.channel_offset(c);
    const Floats codes = part.nibbles == Nibbles::kFloat4Pairs ? load_float4(at) : load_int4(at, part.nibble_shift(c));
    store(to + (c - first), codes * part.scale(slot, head, c));
  }
  for (; c < first + count; ++c) to[c - first] = part.load(slot, head, c);
}

void store_codes(const RowPart& part, char* row, int first, int count, const float* from) {
  for_each_strip(part, first, first + count, [&](int c, int run, int64_t stride) {
    store_floats(row + part.channel_offset(c), part.codes.dtype, stride, run, from + (c - first));
  });
}

}  // namespace

void load_floats(const void* from, DType dtype, int64_t stride, int count, float* to) {
  const auto* bytes = static_cast<const char*>(from);
  const auto load_all = [&]<DType kType>() {
    int i = 0;
    if (stride == kSizeOf<kType>) {
      for (; i + kLanes <= count; i += kLanes) store(to + i, load<kType>(bytes + int64_t{i} * kSizeOf<kType>));
    }
    for (; i < count; ++i) to[i] = load_float(bytes + i * stride, kType);
  };
  if (dtype == DType::kInt32) return load_all.operator()<DType::kInt32>();
  with_type(dtype, load_all);
}

void store_floats(void* to, DType dtype, int64_t stride, int count, const float* from) {
  auto* bytes = static_cast<char*>(to);
  with_type(dtype, [&]<DType kType>() {
    int i = 0;
    if (stride == kSizeOf<kType>) {
      for (; i + kLanes <= count; i += kLanes) store<kType>(bytes + int64_t{i} * kSizeOf<kType>, load(from + i));
    }
    for (; i < count; ++i) store_float(bytes + i * stride, kType, from[i]);
  });
}

void decode_part(const RowPart& part, Slot slot, int head, int first, int count, float* to) {
  if (part.nibbles != Nibbles::kNone) return decode_nibbles(part, slot, head, first, count, to);
  if (part.scaling != Scaling::kNone && !part.offsets && part.strip_shift != 0 && part.group_shift != 0) {
    const auto decode = part.codes.dtype == DType::kInt8 ? decode_runs<DType::kInt8> : decode_runs<DType::kFloat8E4M3>;
    return decode(part, slot, head, first, first + count, to);
  }
  const char* row = part.row(slot, head);
  for_each_strip(part, first, first + count, [&](int c, int run, int64_t stride) {
    load_floats(row + part.channel_offset(c), part.codes.dtype, stride, run, to + (c - first));
  });
  if (part.scaling == Scaling::kNone) return;
  for (int done = 0; done < count; done += kBatch) {
    const int batch = min_of(count - done, kBatch);
    float terms[kBatch];
    if (part.offsets) {
      load_offsets(part, head, first + done, batch, terms);
      combine_with(to + done, terms, batch, [](Floats code, Floats offset) { return code + offset; });
    }
    load_scales(part, slot, head, first + done, batch, terms);
    combine_with(to + done, terms, batch, [](Floats code, Floats scale) { return code * scale; });
  }
}

void round_to_q8_0(float* block) {
  const RowPart part{.codes = {.dtype = DType::kInt8}, .scaling = Scaling::kGgml, .spreads_nan = true};
  const float scale = part.pick_scale(find_extreme(part, block, kGgmlBlock));
  char codes[kGgmlBlock];
  encode_ggml_block(part, block, scale, codes);
  const float stored = from_float16(to_float16(scale));
  for (int c = 0; c < kGgmlBlock; c += kLanes) store(block + c, load<DType::kInt8>(codes + c) * stored);
}

void encode_part(const RowPart& part, Slot slot, int head, const float* from) {
  char* row = part.row(slot, head);
  if (part.scaling == Scaling::kNone) return store_codes(part, row, 0, part.width, from);
  for (int c = 0, end = 0; part.writer_picks_scales() && c < part.width; c = end) {
    end = run_end(c, part.group_shift, part.width);
    const float scale = part.pick_scale(find_extreme(part, from + c, end - c));
    part.store_scale(slot, head, c, scale);
    if (part.scaling == Scaling::kGgml) encode_ggml_block(part, from + c, scale, row + part.channel_offset(c));
    if (part.nibbles == Nibbles::kFloat4Pairs) encode_float4(from + c, end - c, scale, row + part.channel_offset(c));
  }
  if (part.scaling == Scaling::kGgml || part.nibbles != Nibbles::kNone) return;
  for (int c = 0; c < part.width; c += kBatch) {
    const int batch = min_of(part.width - c, kBatch);
    float scales[kBatch];
    float offsets[kBatch];
    float codes[kBatch];
    load_scales(part, slot, head, c, batch, scales);
    if (part.offsets) load_offsets(part, head, c, batch, offsets);
    for (int i = 0; i < batch; i += kLanes) {
      const Floats scale = load_first(scales + i, batch - i);
      const Floats offset = part.offsets ? load_first(offsets + i, batch - i) : Floats{};
      store(codes + i, scale == 0 ? Floats{} : load_first(from + c + i, batch - i) / scale - offset);
    }
    store_codes(part, row, c, batch, codes);
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
