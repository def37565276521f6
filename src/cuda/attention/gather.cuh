// From a unit's tiles to cache slots, and from slots to asynchronous copies.
#pragma once

#include "cuda/attention/unit.cuh"

namespace attnkit::cuda {

// An int32 or int64 on its way from memory. Widening it at once would wait for it, and so serialise the loads.
class PendingInteger {
 public:
  __device__ __forceinline__ void load(const View& view, const char* row, int i) {
    const auto* words = reinterpret_cast<const int32_t*>(row + static_cast<uint32_t>(i) * view.stride[2]);
    low_ = words[0];
    if (view.dtype == DType::kInt64) high_ = words[1];
  }

  __device__ __forceinline__ int64_t value(const View& view) const {
    return view.dtype == DType::kInt64 ? int64_t{high_} << 32 | static_cast<uint32_t>(low_) : int64_t{low_};
  }

 private:
  int32_t low_ = -1;
  int32_t high_ = -1;
};

// The slots of kTiles tiles. They are found well ahead of the copies, to hide the latency of lists and tables.
template <int kKeys, int kTiles>
struct alignas(16) SlotRing {
  Slot slots[kTiles][kKeys];
  KeyBits bits[kTiles][kKeys / 32];

  // Stream::follow for one warp and kWords groups of 32 keys, with the loads of each step in flight together. The
  // first group begins `first_key` keys into the unit, whose tile 0 is tile `first_use` of the ring. Tiles past the
  // unit's last are left alone. Holes and lists of blocks need kGeneral.
  template <int kWords, bool kGeneral = false, class Unit>
  __device__ __forceinline__ void find(const Launch& launch, const Unit& unit, int first_key, unsigned first_use) {
    const auto tile_of = [&](int word) { return quotient(first_key + 32 * word, kKeys); };
    int entries[kWords];
    PendingInteger loaded[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int s = unit.stream_of(tile_of(i));
      const View& indices = launch.problem.streams[s].indices;
      entries[i] = unit.first_entries[s] + first_key + 32 * i + lane_index();
      if (tile_of(i) >= unit.tiles || entries[i] >= unit.streams[s].entries.end) entries[i] = -1;
      const int place = kGeneral ? entries[i] / launch.by_block_size[s] : entries[i];
      if (indices && entries[i] >= 0) loaded[i].load(indices, unit.streams[s].indices, place);
    }
    Slot found[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int s = unit.stream_of(tile_of(i));
      const Stream& stream = launch.problem.streams[s];
      const auto& share = unit.streams[s];
      int64_t index = stream.indices ? loaded[i].value(stream.indices) : entries[i];
      if (kGeneral && stream.block_size > 1 && entries[i] >= 0) index = listed_key(launch, s, entries[i], index);
      if (kGeneral && launch.has_holes && !unit.any_row_sees(launch.problem, s, entries[i], index)) index = -1;
      const auto position = static_cast<int>(index);
      const int page = position / launch.by_page_size[s];
      const Slot in_page{page, position - page * stream.keys.page_size};
      loaded[i] = {};
      if (stream.addressing == Addressing::kPhysical) {
        if (index >= 0 && index < stream.keys.slots()) found[i] = index == position ? in_page : stream.keys.slot(index);
      } else if (stream.indices ? share.visible.contains(index) : position >= 0) {
        if (stream.addressing == Addressing::kPaged) loaded[i].load(stream.table, share.table, page);
        const int own_page = stream.addressing == Addressing::kDense ? unit.request : 0;
        found[i] = stream.addressing == Addressing::kPaged ? in_page : Slot{own_page, share.base + position};
      }
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int s = unit.stream_of(tile_of(i));
      const Stream& stream = launch.problem.streams[s];
      if (stream.addressing == Addressing::kPaged) {
        const int64_t page = loaded[i].value(stream.table);
        found[i].page = page >= 0 && page < stream.keys.pages ? static_cast<int>(page) : -1;
      }
      const Range common = unit.streams[s].common;
      const bool for_all = found[i] && common.begin <= entries[i] && entries[i] < common.end;
      const KeyBits found_bits{__ballot_sync(kWholeWarp, bool{found[i]}), __ballot_sync(kWholeWarp, for_all)};
      if (tile_of(i) >= unit.tiles) continue;
      const unsigned at = (first_use + tile_of(i)) % kTiles;
      const unsigned key = static_cast<unsigned>(first_key + 32 * i) % kKeys;
      slots[at][key + lane_index()] = found[i];
      if (lane_index() == 0) bits[at][key / 32] = found_bits;
    }
  }
};

__device__ __forceinline__ int64_t slot_place(Slot slot, int page_stride, int slot_stride) {
  return ptx::wide_product(slot.page, page_stride, ptx::wide_product(slot.offset, slot_stride));
}

// Eight lanes copy a row, 128 bytes at a time. This is where one of them finds its chunks.
class ChunkSource {
 public:
  __device__ __forceinline__ ChunkSource(const PartChunks& part, int kv_head, int lane)
      : first_(part.first + ptx::wide_product(kv_head, part.head_stride,
                                              ptx::wide_product(lane >> part.strip_shift, part.strip_stride,
                                                                lane & ((1 << part.strip_shift) - 1)))),
        page_stride_(part.page_stride),
        slot_stride_(part.slot_stride),
        step_(int64_t{part.strip_stride} << (3 - part.strip_shift)) {}

  // Of no slot, an address that must not be read.
  __device__ __forceinline__ const uint4* row(Slot slot) const {
    return first_ + slot_place(slot, page_stride_, slot_stride_);
  }

  // From one chunk to the lane's next. In contiguous rows it is 8, and kernels have code for that constant.
  __device__ __forceinline__ int64_t step() const { return step_; }

 private:
  const uint4* first_;
  int page_stride_;
  int slot_stride_;
  int64_t step_;
};

}  // namespace attnkit::cuda
