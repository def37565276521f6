// A tile is the next few selected rows of one stream, as addresses.
#pragma once

#include "cpu/attention/schedule.h"
#include "cpu/rows/addresses.h"
#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kMaxTile = 96;

// The products and the softmax work on whole groups of keys. This is a multiple of every group's size.
constexpr int kKeyGroups = 24;

enum Part : uint8_t { kMain, kRope, kValues, kParts };

ATTNKIT_INLINE const RowPart& part_of(const Stream& stream, int part) {
  return part == kMain ? stream.keys.main : part == kRope ? stream.keys.rope : stream.values;
}

// Whether each slot has scales of its own, apart from its codes.
ATTNKIT_INLINE bool scales_by_slot(const RowPart& part) {
  return part.writer_picks_scales() && !part.scales_among_codes();
}

// Whether a KV head's rows lie together, as in BNSD and NZ, rather than a slot's heads.
ATTNKIT_INLINE bool heads_lie_apart(const RowPart& part) {
  const auto distance = [&](int axis) { return max_of(part.codes.stride[axis], -part.codes.stride[axis]); };
  const int slot_axis = distance(1) == 0 ? 0 : 1;  // pages of one slot have no stride within them
  return distance(2) == 0 || distance(2) > distance(slot_axis);
}

// Whether each value starts where its key ends, as in vLLM's caches. The two are then one run of memory.
ATTNKIT_INLINE bool values_follow_keys(const Stream& stream) {
  const RowPart& keys = stream.keys.main;
  const View& values = stream.values.codes;
  bool same_strides = keys.contiguous() && stream.values.contiguous();
  for (int axis = 0; axis < 3; ++axis) same_strides = same_strides && values.stride[axis] == keys.codes.stride[axis];
  return same_strides && values.data == keys.codes.data + keys.bytes(keys.width);
}

struct Tile {
  int stream = 0;
  int count = 0;        // of keys
  bool cut = false;     // whether a row's range may leave out some of them
  bool joined = false;  // whether `owners` says which, and not the ranges
  bool masked = false;  // whether the mask may hide some, or add to their scores
  int positions[kMaxTile + kLanes];
  uint32_t owners[2][kMaxTile + kLanes];  // from ListedKeys

  // Past `count`, these repeat the last key up to a whole group, so that no unselected row is ever read.
  Slot slots[kMaxTile];
  const char* rows[kParts][kMaxTile + kAddresses];        // of KV head 0
  const char* scale_rows[kParts][kMaxTile + kAddresses];  // likewise, where each slot has scales of its own

  // The keys again, as stretches of consecutive slots. Stretch i starts at key stretch_starts[i].
  int stretches = 0;
  int stretch_starts[kMaxTile + 1];

  // As with index lists, and pages of one slot.
  ATTNKIT_INLINE bool is_scattered() const { return stretches == count; }
  ATTNKIT_INLINE int padded_count() const { return round_up(count, kKeyGroups); }

  void take_range(const Stream& from, const KeySpan& span, Range range) {
    for (int key = 0; key < range.size(); key += kLanes) store_as(positions + key, lane_indices() + range.begin + key);
    take_positions(from, span, range.size(), true);
  }

  // Takes the first `wanted` of `positions`.
  void take_positions(const Stream& from, const KeySpan& span, int wanted, bool adjacent = false) {
    int taken = 0;
    for (stretches = 0; taken < wanted; ++stretches) {
      const Slot slot = from.locate(span, positions[taken]);
      if (!slot) break;
      stretch_starts[stretches] = taken;
      const int room = min_of(wanted - taken, from.keys.page_size - slot.offset);
      int length = adjacent ? room : 1;
      while (length < room && positions[taken + length] == positions[taken] + length) ++length;
      for (int i = 0; i < length; ++i) slots[taken + i] = {slot.page, slot.offset + i};
      taken += length;
    }
    find_rows(from, taken);
  }

  // Takes those of some entries of a token's list of single keys that are not to be skipped.
  void take_indices(const Stream& from, const KeySpan& span, Range visible, int token, Range entries) {
    int taken = 0;
    for (int entry = entries.begin; entry < entries.end; ++entry) {
      const int64_t index = from.listed(span, token, entry);
      const Slot slot = from.follow(span, visible, index);
      stretch_starts[taken] = taken;
      slots[taken] = slot;
      positions[taken] = static_cast<int>(index);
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
      const RowPart& stored = part_of(from, part);
      if (stored.width == 0) continue;
      find_addresses(stored.codes, rows[part]);
      if (scales_by_slot(stored)) find_addresses(stored.scales, scale_rows[part]);
    }
  }

  void find_addresses(const View& stored, const char** to) const {
    const View view = stored;  // a copy cannot alias the stores, so it stays in registers
    const auto address = [&](int key) { return view.at(slots[key].page, slots[key].offset); };
    if (is_scattered()) {
      for (int key = 0, end = count; key < end; ++key) to[key] = address(key);
    } else {
      const Steps steps(view.stride[1]);
      for (int i = 0, end = stretches; i < end; ++i) {
        const int key = stretch_starts[i];
        steps.write(to + key, address(key), stretch_starts[i + 1] - key);
      }
    }
    for (int key = count, end = padded_count(); key < end; ++key) to[key] = to[count - 1];
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
