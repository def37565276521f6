// A tile is the next few selected rows of one stream, as addresses. While one is computed, the next is prefetched.
#pragma once

#include "cpu/attention_schedule.h"
#include "cpu/isa/rows.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Every tile size divides this, and segments start at its multiples.
constexpr int kMaxTile = 96;

// The products and the softmax work on whole groups of keys. This is a multiple of every group's size.
constexpr int kKeyGroups = 24;

enum Part : uint8_t { kMain, kRope, kValues, kParts };

ATTNKIT_INLINE const RowPart& part_of(const Stream& stream, int part) {
  return part == kMain ? stream.keys.main : part == kRope ? stream.keys.rope : stream.values;
}

ATTNKIT_INLINE bool scales_by_slot(const RowPart& part) {
  return part.scales.stride[0] != 0 || part.scales.stride[1] != 0;
}

struct Tile {
  int stream = 0;
  int first = 0;  // the first key's position, if the stream has no index lists
  int count = 0;

  // Past `count`, these repeat the last key up to a whole group, so that no unselected row is ever read.
  Slot slots[kMaxTile];
  const char* rows[kParts][kMaxTile];  // of KV head 0

  ATTNKIT_INLINE int padded_count() const { return round_up(count, kKeyGroups); }

  void take_positions(const Stream& from, const KeySpan& span, Range positions) {
    count = 0;
    while (count < positions.size()) {
      Slot slot = from.locate(span, positions.begin + count);
      if (!slot) break;
      const int end = count + min_of(positions.size() - count, from.keys.page_size - slot.offset);
      for (; count < end; ++slot.offset) slots[count++] = slot;
    }
    find_rows(from);
  }

  void take_indices(const Stream& from, const KeySpan& span, Range visible, int token, Range entries) {
    count = 0;
    for (int entry = entries.begin; entry < entries.end; ++entry) {
      slots[count] = from.resolve(span, visible, token, entry);
      count += slots[count] ? 1 : 0;
    }
    find_rows(from);
  }

 private:
  void find_rows(const Stream& from) {
    const int padded = padded_count();
    for (int key = count; key < padded; ++key) slots[key] = slots[count - 1];
    for (int part = 0; part < kParts; ++part) {
      const RowPart stored = part_of(from, part);
      for (int key = 0; stored.width != 0 && key < padded; ++key) rows[part][key] = stored.row(slots[key], 0);
    }
  }
};

// Where the inner loops are in a list of cache lines. They ask for a line or two at each turn: a burst would fill the
// processor's miss buffers and stall the arithmetic.
struct Prefetches {
  const uintptr_t* next = nullptr;
  const uintptr_t* end = nullptr;

  template <int kLines>
  ATTNKIT_INLINE void issue() {
    if (next >= end) return;
    ATTNKIT_UNROLL
    for (int i = 0; i < kLines; ++i) prefetch(bits_as<const void*>(next[i]));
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
  static constexpr int kCapacity = 4096;
  static constexpr int kPerStore = kVectorBytes / 8;
  using Addresses = uint64_t __attribute__((vector_size(kVectorBytes)));

  struct Axis {
    int extent;
    int64_t stride;
  };

  static int64_t size_of_scale(const RowPart& part) { return part.scales.dtype == DType::kUInt8 ? 1 : 4; }

  void add_rows(const View& view, const Tile& tile, Range heads, int strips, int64_t strip_bytes) {
    for (int key = 0, slots = 0; key < tile.count; key += slots) {
      const Slot slot = tile.slots[key];
      const auto follows = [&](Slot other) { return other.page == slot.page && other.offset == slot.offset + slots; };
      for (slots = 1; key + slots < tile.count && follows(tile.slots[key + slots]);) ++slots;

      // An axis whose stride is the span so far only makes the span longer.
      Axis axes[3] = {{slots, view.stride[1]}, {heads.size(), view.stride[2]}, {strips, view.stride[3]}};
      int64_t bytes = strip_bytes;
      for (const int index : {1, 0, 2, 1}) {
        Axis& axis = axes[index];
        if (axis.stride != bytes) continue;
        bytes *= axis.extent;
        axis.extent = 1;
      }
      const char* origin = view.at(slot.page, slot.offset, heads.begin);
      for (int i = 0; i < axes[1].extent; ++i) {
        for (int j = 0; j < axes[2].extent; ++j) {
          const char* line = origin + i * axes[1].stride + j * axes[2].stride;
          for (int k = 0; k < axes[0].extent; ++k) add_span(bits_as<uintptr_t>(line + k * axes[0].stride), bytes);
        }
      }
    }
  }

  ATTNKIT_INLINE void add_span(uintptr_t begin, int64_t bytes) {
    const auto spanned = static_cast<int64_t>(ceil_div(begin % kCacheLine + bytes, kCacheLine));
    const int end = static_cast<int>(min_of<int64_t>(count_ + spanned, kCapacity));
    Addresses addresses;
    for (int i = 0; i < kPerStore; ++i) addresses[i] = i * kCacheLine;
    addresses += begin;
    for (int i = count_; i < end; i += kPerStore, addresses += kPerStore * kCacheLine) store_as(lines_ + i, addresses);
    count_ = end;
  }

  uintptr_t lines_[kCapacity + 16];  // stores and prefetches may overshoot
  int count_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
