#include "cpu/isa/rows.h"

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

void pick_scales(const RowPart& part, Slot slot, int head, const float* from) {
  for (int c = 0, end = 0; c < part.width; c = end) {
    end = run_end(c, part.group_shift, part.width);
    Floats largest{};
    for (int i = c; i < end; i += kLanes) largest = max(largest, abs(load_first(from + i, end - i)));
    part.store_scale(slot, head, c, part.pick_scale(max_lanes(largest)));
  }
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

void encode_part(const RowPart& part, Slot slot, int head, const float* from) {
  char* row = part.row(slot, head);
  if (part.scaling == Scaling::kNone) return store_codes(part, row, 0, part.width, from);
  if (part.writer_picks_scales()) pick_scales(part, slot, head, from);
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
