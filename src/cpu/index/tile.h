// Finds a group's keys a tile at a time, and a tile ahead, so that they can be prefetched.
#pragma once

#include "cpu/index/kernel.h"
#include "cpu/rows/addresses.h"
#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {

struct alignas(kVectorBytes) KeyTile {
  const char* rows[kIndexTile + kSpareLanes];  // beyond `count`, they repeat the first key
  const char* scales[kIndexTile + kSpareLanes];
  int32_t positions[kIndexTile + kSpareLanes];
  float terms[kIndexTile];  // if there is a mask
  int count = 0;
  bool one_run = false;  // whether it is full of adjacent slots

  // For scales of four bytes.
  ATTNKIT_INLINE void copy_scales(const RowPart& part, void* to) const {
    constexpr int kBytes = 4;
    if (one_run && part.scales.stride[1] == kBytes)
      return static_cast<void>(memcpy(to, scales[0], sizeof(char[kIndexTile][kBytes])));
    for (int key = 0; key < kIndexTile; ++key) memcpy(static_cast<char*>(to) + key * kBytes, scales[key], kBytes);
  }
};

class KeyWalk {
 public:
  KeyWalk(const Stream& stream, const IndexGroup& group, Range entries)
      : stream_(stream),
        query_(group.members[0].query),
        searched_(group.searched),
        mask_(stream.mask ? stream.mask.row(query_.keys.request, query_.token, 0) : nullptr),
        rest_(entries) {}

  // Takes the next keys that the mask does not hide.
  void fill(KeyTile& tile) {
    int count = 0;
    int taken = 0;
    int next = next_;
    while (count < kIndexTile) {
      if (next == found_) {
        next = 0;
        if (!find_runs()) break;
      }
      Run run = runs_[next];
      if (mask_) run.skip(first_shown(run.keys) - run.keys.begin);
      if (run.keys.size() > 0) {
        taken = take(run, tile, count);
        count += taken;
        run.skip(taken);
      }
      if (run.keys.size() > 0) {
        runs_[next] = run;
      } else {
        ++next;
      }
    }
    next_ = next;
    tile.count = count;
    tile.one_run = taken == kIndexTile;
    for (int key = count; count > 0 && key < kIndexTile; ++key) {
      tile.rows[key] = tile.rows[0];
      tile.scales[key] = tile.scales[0];
      tile.positions[key] = kMaxLength;
      tile.terms[key] = 0;
    }
  }

 private:
  static constexpr int kRuns = 64;  // found at once
  // In a run, on average. Shorter ones miss so often that the misses must overlap with the products instead.
  static constexpr int kLeastTouchedKeys = 4;

  // Keys in adjacent slots.
  struct Run {
    Range keys;
    Slot slot;  // of the first

    ATTNKIT_INLINE void skip(int count) {
      keys.begin += count;
      slot.offset += count;
    }
  };

  // Each run misses the TLB, and a listed one the page table's line too. In loops this short, those misses overlap.
  bool find_runs() {
    int found = 0;
    Range rest = rest_;
    while (found < kRuns && rest.size() > 0) {
      const int first = searched_.position(rest.begin);
      const int size = searched_.block_size;
      Range keys{first, first + (searched_.blocks ? min_of(size - rest.begin % size, rest.size()) : rest.size())};
      if (mask_) keys.begin = first_shown(keys);
      if (keys.size() > 0) {
        const Slot slot = stream_.locate(query_.keys, keys.begin);
        keys.end = keys.begin + min_of(keys.size(), stream_.keys.page_size - slot.offset);
        runs_[found++] = {keys, slot};
      }
      rest.begin += keys.end - first;
    }
    if (rest.begin - rest_.begin >= kLeastTouchedKeys * found) touch_runs(found);
    rest_ = rest;
    found_ = found;
    return found > 0;
  }

  // Ends come after all beginnings, since an end would only wait for the same line of the system's page table.
  // Inline, or GCC drops the call as having no effect.
  ATTNKIT_INLINE void touch_runs(int count) const {
    const RowPart& part = stream_.keys.main;
    for (int i = 0; i < count; ++i) prefetch(part.codes.at(runs_[i].slot.page, runs_[i].slot.offset));
    const View& last = part.scales ? part.scales : part.codes;
    for (int i = 0; i < count; ++i)
      prefetch(last.at(runs_[i].slot.page, runs_[i].slot.offset + runs_[i].keys.size() - 1));
  }

  // The first of some keys that the mask does not hide, or their end.
  int first_shown(Range keys) const {
    const Mask& mask = stream_.mask;
    const bool flags = mask.terms.dtype == DType::kBool;
    const int64_t stride = mask.terms.stride[3];
    for (; keys.size() > 0 && mask.term(mask_, keys.begin) == -kInfinity; ++keys.begin) {
      for (float terms[kLanes]; keys.size() > kLanes; keys.begin += kLanes) {
        load_floats(mask_ + (keys.begin + 1) * stride, flags ? DType::kInt8 : mask.terms.dtype, stride, kLanes, terms);
        if (const uint32_t shown = lane_bits(load(terms) != (flags ? 0 : -kInfinity)))
          return keys.begin + 1 + __builtin_ctz(shown);
      }
    }
    return keys.begin;
  }

  // Puts a run's keys in a tile from `first` on, up to its end or a hidden key. Returns how many.
  ATTNKIT_INLINE int take(Run run, KeyTile& tile, int first) const {
    const RowPart& part = stream_.keys.main;
    const Range keys = run.keys;
    int count = min_of(keys.size(), kIndexTile - first);
    for (int i = 0; mask_ && i < count; ++i) {
      if ((tile.terms[first + i] = stream_.mask.term(mask_, keys.begin + i)) == -kInfinity) count = i;
    }
    if (count == 1) {
      tile.rows[first] = part.codes.at(run.slot.page, run.slot.offset);
      tile.scales[first] = part.scales.at(run.slot.page, run.slot.offset);
      tile.positions[first] = keys.begin;
      return 1;
    }
    Steps(part.codes.stride[1]).write(tile.rows + first, part.codes.at(run.slot.page, run.slot.offset), count);
    Steps(part.scales.stride[1]).write(tile.scales + first, part.scales.at(run.slot.page, run.slot.offset), count);
    for (int i = 0; i < count; i += kLanes) store_as(tile.positions + first + i, keys.begin + i + lane_indices());
    return count;
  }

  const Stream& stream_;
  const IndexQuery& query_;
  const SearchedKeys searched_;
  const char* const mask_;
  Range rest_;  // of the entries, beyond the runs
  Run runs_[kRuns];
  int next_ = 0;
  int found_ = 0;
};

// Spreads the prefetches of a tile over the work on the one before it, which comes in turns of like length.
// MXFP4 rows are one line and a scale. Their products are so quick that finding that out here would cost a tenth.
template <bool kMxfp4>
class Lookahead {
 public:
  Lookahead(const RowPart& part, int turns)
      : bytes_(static_cast<int>(part.bytes(part.width))), scaled_(part.scales), keys_(ceil_div(kIndexTile, turns)) {}

  void aim(const KeyTile& tile) {
    tile_ = &tile;
    done_ = 0;
  }

  // A loop works on a copy, which can live in registers.
  ATTNKIT_INLINE void follow(const Lookahead& copy) { done_ = copy.done_; }

  ATTNKIT_INLINE void turn() {
    for (const int stop = min_of(done_ + keys_, tile_->count); done_ < stop; ++done_) {
      for (int byte = 0; byte < (kMxfp4 ? 64 : bytes_); byte += 64) prefetch(tile_->rows[done_] + byte);
      if (kMxfp4 || scaled_) prefetch(tile_->scales[done_]);
    }
  }

 private:
  const int bytes_;
  const bool scaled_;
  const int keys_;  // in a turn
  const KeyTile* tile_ = nullptr;
  int done_ = 0;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
