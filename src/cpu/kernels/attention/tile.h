// A tile is the next few selected rows of one stream, as addresses. While one is computed, the next is prefetched.
#pragma once

#include "cpu/attention_schedule.h"
#include "cpu/isa/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kMaxTile = 96;

// Segments start at multiples of this, which every tile size divides.
constexpr int kSegmentUnit = 192;

// The products and the softmax work on whole groups of keys. This is a multiple of every group's size.
constexpr int kKeyGroups = 24;

enum Part : uint8_t { kMain, kRope, kValues, kParts };

ATTNKIT_INLINE const RowPart& part_of(const Stream& stream, int part) {
  return part == kMain ? stream.keys.main : part == kRope ? stream.keys.rope : stream.values;
}

ATTNKIT_INLINE bool scales_by_slot(const RowPart& part) {
  return part.scales.stride[0] != 0 || part.scales.stride[1] != 0;
}

constexpr int kAddresses = kVectorBytes / 8;

// Writes addresses that are a stride apart, a vector at a time, so up to kAddresses - 1 more than asked.
class Steps {
 public:
  ATTNKIT_INLINE explicit Steps(int64_t stride) : leap_(stride * kAddresses) {
    for (int i = 0; i < kAddresses; ++i) offsets_[i] = i * stride;
  }

  ATTNKIT_INLINE void write(const char** to, const char* first, int count) const {
    Addresses addresses = offsets_ + bits_as<uint64_t>(first);
    for (int i = 0; i < count; i += kAddresses, addresses += leap_) store_as(to + i, addresses);
  }

 private:
  using Addresses = uint64_t __attribute__((vector_size(kVectorBytes)));
  Addresses offsets_{};
  uint64_t leap_;
};

struct Tile {
  int stream = 0;
  Range entries;  // without index lists, key k is at position entries.begin + k
  int count = 0;  // of keys: the entries that are not skipped

  // Past `count`, these repeat the last key up to a whole group, so that no unselected row is ever read.
  Slot slots[kMaxTile];
  const char* rows[kParts][kMaxTile + kAddresses];  // of KV head 0

  // The keys again, as stretches of consecutive slots. Stretch i starts at key stretch_starts[i].
  int stretches = 0;
  int stretch_starts[kMaxTile + 1];

  ATTNKIT_INLINE int padded_count() const { return round_up(count, kKeyGroups); }

  void take_positions(const Stream& from, const KeySpan& span) {
    int taken = 0;
    for (stretches = 0; taken < entries.size(); ++stretches) {
      const Slot slot = from.locate(span, entries.begin + taken);
      if (!slot) break;
      stretch_starts[stretches] = taken;
      const int length = min_of(entries.size() - taken, from.keys.page_size - slot.offset);
      for (int i = 0; i < length; ++i) slots[taken + i] = {slot.page, slot.offset + i};
      taken += length;
    }
    find_rows(from, taken);
  }

  void take_indices(const Stream& from, const KeySpan& span, Range visible, int token) {
    int taken = 0;
    for (int entry = entries.begin; entry < entries.end; ++entry) {
      const Slot slot = from.resolve(span, visible, token, entry);
      stretch_starts[taken] = taken;
      slots[taken] = slot;
      taken += slot ? 1 : 0;
    }
    stretches = taken;
    find_rows(from, taken);
  }

 private:
  void find_rows(const Stream& from, int taken) {
    count = stretch_starts[stretches] = taken;
    const int padded = padded_count();
    for (int key = taken; key < padded; ++key) slots[key] = slots[taken - 1];
    for (int part = 0; part < kParts; ++part) {
      if (part_of(from, part).width == 0) continue;
      const View codes = part_of(from, part).codes;
      const Steps steps(codes.stride[1]);
      for (int i = 0; i < stretches; ++i) {
        const int key = stretch_starts[i];
        steps.write(rows[part] + key, codes.at(slots[key].page, slots[key].offset), stretch_starts[i + 1] - key);
      }
      for (int key = taken; key < padded; ++key) rows[part][key] = rows[part][taken - 1];
    }
  }
};

// Where the inner loops are in a list of cache lines. They ask for a line or two at each turn: a burst would fill the
// processor's miss buffers and stall the arithmetic.
struct Prefetches {
  const char* const* next = nullptr;
  const char* const* end = nullptr;

  template <int kLines>
  ATTNKIT_INLINE void issue() {
    if (next >= end) return;
    ATTNKIT_UNROLL
    for (int i = 0; i < kLines; ++i) prefetch(next[i]);
    next += kLines;
  }

  ATTNKIT_INLINE void finish() {
    while (next < end) issue<1>();
  }
};

// The cache lines of a tile, in the order in which they lie in memory.
class LineList {
 public:
  Prefetches list(const Stream& stream, const Tile& tile, Range heads) {
    count_ = 0;
    for (int part = 0; part < kParts; ++part) {
      const RowPart& stored = part_of(stream, part);
      if (stored.width == 0 || stored.strip_shift == 0) continue;
      const int strip = min_of(stored.width, 1 << stored.strip_shift);
      add_rows(stored.codes, tile, heads, stored.width / strip, int64_t{strip} * stored.element_size);
      if (scales_by_slot(stored)) {
        add_rows(stored.scales, tile, heads, 1,
                 ceil_div(stored.width, 1 << stored.group_shift) * size_of_scale(stored));
      }
    }
    return {lines_, lines_ + count_};
  }

 private:
  static constexpr int kCapacity = 8192;

  struct Axis {
    int extent;
    int64_t stride;

    // An axis whose stride is the span so far only makes the span longer.
    ATTNKIT_INLINE void join(int64_t& span_bytes) {
      if (stride != span_bytes) return;
      span_bytes *= extent;
      *this = {1, 0};
    }
  };

  static int64_t size_of_scale(const RowPart& part) { return part.scales.dtype == DType::kUInt8 ? 1 : 4; }

  void add_rows(const View& stored, const Tile& tile, Range heads, int strips, int64_t strip_bytes) {
    const View view = stored;
    const Steps steps(kCacheLine);
    int count = count_;
    for (int stretch = 0; stretch < tile.stretches; ++stretch) {
      const int key = tile.stretch_starts[stretch];
      Axis by_slot{tile.stretch_starts[stretch + 1] - key, view.stride[1]};
      Axis by_head{heads.size(), view.stride[2]};
      Axis by_strip{strips, view.stride[3]};
      int64_t bytes = strip_bytes;
      by_head.join(bytes);
      by_slot.join(bytes);
      by_strip.join(bytes);
      by_head.join(bytes);

      const char* origin = view.at(tile.slots[key].page, tile.slots[key].offset, heads.begin);
      const bool aligned =
          (bits_as<int64_t>(origin) | by_slot.stride | by_head.stride | by_strip.stride) % kCacheLine == 0;
      const int64_t lines = ceil_div(bytes, int{kCacheLine}) + (aligned ? 0 : 1);
      if (count + lines * by_head.extent * by_strip.extent * by_slot.extent > kCapacity) break;
      for (int head = 0; head < by_head.extent; ++head) {
        for (int strip = 0; strip < by_strip.extent; ++strip) {
          const char* span = origin + head * by_head.stride + strip * by_strip.stride;
          for (int slot = 0; slot < by_slot.extent; ++slot, span += by_slot.stride) {
            const auto touched =
                static_cast<int>(aligned ? lines : ceil_div(bits_as<uint64_t>(span) % kCacheLine + bytes, kCacheLine));
            steps.write(lines_ + count, span, touched);
            count += touched;
          }
        }
      }
    }
    count_ = count;
  }

  const char* lines_[kCapacity + 16];  // stores and prefetches may overshoot
  int count_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
