// While a tile is computed, the inner loops ask for the memory that comes next.
#pragma once

#include "cpu/attention/tile.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct Span {
  const char* begin;  // on a cache line's boundary
  const char* end;
};

// Ice Lake's own prefetcher follows each page of memory apart, and delivers a fifth more with four pages under way. So
// there a long span is taken in windows, a line from each page in turn.
constexpr int kWindowPages = kForIceLake ? 4 : 1;
constexpr int64_t kMemoryPage = 4096;
constexpr uint64_t kWindow = kWindowPages * kMemoryPage;

// Where the inner loops are in a list of spans. They ask for a few lines at each turn: a burst would fill the
// processor's miss buffers and stall the arithmetic.
struct Prefetches {
  const Span* next = nullptr;
  const Span* last = nullptr;
  Span rest{};
  const char* windows_end = nullptr;  // of the whole windows with which `rest` began

  template <int kLines, Level kLevel = Level::kSecond>
  ATTNKIT_INLINE void issue() {
    if (rest.begin >= rest.end) {
      if (next == last) return;
      rest = *next++;
      windows_end = rest.end - bits_as<uint64_t>(rest.end - rest.begin) % kWindow;
    }
    if (kWindowPages > 1 && rest.begin < windows_end) {
      // A turn that straddles two rounds of the pages repeats or misses a line, which a hint may.
      const uint64_t offset = bits_as<uint64_t>(rest.begin - windows_end) % kWindow;
      const uint64_t line = offset / kCacheLine;
      const char* first = rest.begin - offset + line / kWindowPages * kCacheLine;
      if constexpr (kLines < kWindowPages) first += line % kWindowPages * kMemoryPage;
      ATTNKIT_UNROLL
      for (int i = 0; i < kLines; ++i) {
        prefetch<kLevel>(first + i % kWindowPages * kMemoryPage + i / kWindowPages * kCacheLine);
      }
    } else {
      ATTNKIT_UNROLL
      for (int i = 0; i < kLines; ++i) prefetch<kLevel>(rest.begin + i * kCacheLine);
    }
    rest.begin += kLines * kCacheLine;
  }

  ATTNKIT_INLINE void finish() {
    while (rest.begin < rest.end || next != last) issue<1>();
  }
};

// How far prefetches run ahead of the arithmetic, in bytes of codes.
constexpr int64_t kWholeTile = INT64_MAX;

// The memory of one tile after another, in the order in which it lies.
class SpanQueue {
 public:
  // Adds a tile, and returns all that is due before work on it starts: the rest of the previous tile, and this one's
  // scales and first `lead` bytes.
  Prefetches add(const Stream& stream, const Tile& tile, Range heads, int64_t lead) {
    count_ -= due_;
    memmove(spans_, spans_ + due_, count_ * sizeof(Span));
    for (int part = 0; tile.count > 0 && part < kParts; ++part) {
      const RowPart& stored = part_of(stream, part);
      if (stored.width == 0 || !scales_by_slot(stored)) continue;
      const int64_t size = size_of(stored.scales.dtype);
      add_rows(stored.scales, tile.scale_rows[part], tile, heads, 1,
               ceil_div(stored.width, 1 << stored.group_shift) * size);
    }
    due_ = count_;
    const bool joined = values_follow_keys(stream);
    for (int part = 0; tile.count > 0 && part < (joined ? kValues : kParts); ++part) {
      const RowPart& stored = part_of(stream, part);
      if (stored.width == 0 || stored.strip_shift == 0) continue;
      // With their scales, ggml's blocks follow each other without a gap.
      const bool blocks = stored.scales_among_codes();
      const int strip = min_of(stored.width, 1 << stored.strip_shift);
      int64_t strip_bytes = blocks ? stored.codes.stride[3] * (stored.width / strip) : stored.bytes(strip);
      if (joined && part == kMain) strip_bytes += stream.values.bytes(stream.values.width);
      const int together = heads_lie_apart(stored) ? 1 : heads.size();
      for (int head = heads.begin; head < heads.end; head += together) {
        add_rows(stored.codes, tile.rows[part], tile, {head, head + together}, blocks ? 1 : stored.width / strip,
                 strip_bytes);
      }
    }
    // Scattered rows each miss the TLB. Asked for together, their translations overlap.
    const bool scattered = tile.is_scattered() || tile.stretches > kFewStretches;
    for (int i = due_; scattered && i < count_; ++i) prefetch(spans_[i].begin);
    make_due(lead);
    return {spans_, spans_ + due_};
  }

  // In place of a tile that is at hand already.
  Prefetches restart() {
    count_ = due_ = 0;
    return {spans_, spans_};
  }

  // Adds memory that is due at once.
  void add(Prefetches& due, const void* at, int64_t bytes) {
    if (due_ < count_ || count_ == kCapacity) return;
    spans_[count_++] = span_at(static_cast<const char*>(at), bytes);
    due.last = spans_ + (due_ = count_);
  }

 private:
  static constexpr int kCapacity = 2048;
  static constexpr int kFewStretches = 8;  // in a tile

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

  ATTNKIT_INLINE static Span span_at(const char* at, int64_t bytes) {
    return {at - bits_as<uint64_t>(at) % kCacheLine, at + bytes};
  }

  // `rows` has each key's address in KV head 0.
  void add_rows(const View& stored, const char* const* rows, const Tile& tile, Range heads, int strips,
                int64_t strip_bytes) {
    const View view = stored;
    const int64_t head_offset = heads.begin * view.stride[2];
    int count = count_;
    // Adds the stretches of `slots` slots that start at some adjacent keys.
    const auto add_stretches = [&](Range keys, int slots) {
      Axis by_slot{slots, view.stride[1]};
      Axis by_head{heads.size(), view.stride[2]};
      Axis by_strip{strips, view.stride[3]};
      int64_t bytes = strip_bytes;
      by_head.join(bytes);
      by_slot.join(bytes);
      by_strip.join(bytes);
      by_head.join(bytes);
      if (count + keys.size() * by_head.extent * by_strip.extent * by_slot.extent > kCapacity) return;

      for (int head = 0; head < by_head.extent; ++head) {
        for (int strip = 0; strip < by_strip.extent; ++strip) {
          int64_t offset = head_offset + head * by_head.stride + strip * by_strip.stride;
          for (int slot = 0; slot < by_slot.extent; ++slot, offset += by_slot.stride) {
            for (int key = keys.begin; key < keys.end; ++key) spans_[count++] = span_at(rows[key] + offset, bytes);
          }
        }
      }
    };
    if (tile.is_scattered()) {
      add_stretches({0, tile.count}, 1);
    } else {
      for (int stretch = 0; stretch < tile.stretches; ++stretch) {
        const int key = tile.stretch_starts[stretch];
        add_stretches({key, key + 1}, tile.stretch_starts[stretch + 1] - key);
      }
    }
    count_ = count;
  }

  // The span in which these bytes end is cut in two.
  void make_due(int64_t bytes) {
    if (bytes == kWholeTile) due_ = count_;
    for (; bytes > 0 && due_ < count_; ++due_) bytes -= spans_[due_].end - spans_[due_].begin;
    if (bytes >= 0 || count_ == kCapacity) return;
    memmove(spans_ + due_ + 1, spans_ + due_, (count_++ - due_) * sizeof(Span));
    spans_[due_] = span_at(spans_[due_ - 1].end + bytes, -bytes);
    spans_[due_ - 1].end = spans_[due_].begin;
  }

  Span spans_[kCapacity];
  int due_ = 0;
  int count_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
