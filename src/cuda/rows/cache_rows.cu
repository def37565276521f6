// write_kv, write_mla and read_cache. Memory bounds them, so the aim is many independent 16-byte accesses.
//
// The host cuts a row into pieces that each have one treatment, and a block takes one piece of some rows. Blocks that
// follow each other take the same rows, so a sector that two pieces share is still in L2 when the second fills it.
#include <algorithm>
#include <bit>
#include <span>

#include "core/cache_problem.h"
#include "cuda/rows/store_row.cuh"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorBytes = 16;
// Two caches of two parts, or two parts of which the boundary between two plain tensors cuts one.
constexpr int kMaxPieces = 4;

struct Piece {
  RowPart part;
  PlainRows plain;
  int plain_begin = 0;  // the plain rows' channel that is the part's first
  int begin = 0;        // of the part's channels
  int end = 0;
  int lane_shift = 0;  // 1 << lane_shift lanes share a row
  bool copies = false;
};

struct Transfer {
  SlotList list;
  CacheRows cache;  // for its pages, which are the same for all pieces
  Piece pieces[kMaxPieces];
  int piece_count = 0;
  int block_rows = kThreads;

  void add(const RowPart& part, const PlainRows& plain, int plain_begin, int begin, int end) {
    if (begin >= end) return;
    const bool copies = plain.dtype(plain_begin + begin) == part.codes.dtype;
    const unsigned steps = ceil_div(end - begin, copies ? kVectorBytes / part.element_size : kChunk);
    const int lane_shift = min_of<int>(std::bit_width(steps - 1), 5);
    pieces[piece_count++] = {part, plain, plain_begin, begin, end, lane_shift, copies};
    block_rows = min_of(block_rows, kThreads >> lane_shift);
  }

  bool only_copies() const {
    return std::all_of(pieces, pieces + piece_count, [](const Piece& piece) { return piece.copies; });
  }
};

struct Row {
  int token;
  int head;
  Slot slot;
  bool real;  // else its lanes only keep their warp company, on the last row's address
};

// Calls visit(piece, row) with whole warps, each lane with its row.
template <class Visitor>
__device__ __forceinline__ void with_row(const Transfer& transfer, const Visitor& visit) {
  const Piece& piece = transfer.pieces[blockIdx.x];
  const SlotList& list = transfer.list;
  const int64_t rows = int64_t{list.tokens} * list.heads;
  const auto place = static_cast<int>(threadIdx.x >> piece.lane_shift);
  ptx::wait_for_previous_kernel();
  if (static_cast<int>((threadIdx.x & ~31U) >> piece.lane_shift) >= transfer.block_rows) return;
  const int64_t first = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * transfer.block_rows;
  const bool real = place < transfer.block_rows && first + place < rows;
  const int64_t row = min_of(first + place, rows - 1);
  const int64_t token = row >> 32 ? row / list.heads : static_cast<uint32_t>(row) / static_cast<uint32_t>(list.heads);
  const auto head = static_cast<int>(row - token * list.heads);
  const Slot slot = transfer.cache.slot(list.slots.integer(token, head));
  visit(piece, Row{static_cast<int>(token), head, real ? slot : Slot{}, real});
}

__device__ __forceinline__ void copy_element(char* to, const char* from, int bytes) {
  if (bytes == 4) *reinterpret_cast<uint32_t*>(to) = *reinterpret_cast<const uint32_t*>(from);
  if (bytes == 2) *reinterpret_cast<uint16_t*>(to) = *reinterpret_cast<const uint16_t*>(from);
  if (bytes == 1) *to = *from;
}

// Copies a piece of a row bit for bit, into the cache or out of it. Such a piece lies in `plain.first`.
template <bool kWrites>
__device__ __forceinline__ void copy_piece(const Piece& piece, const Row& row) {
  const RowPart& part = piece.part;
  const View& view = piece.plain.first;
  const int size = part.element_size;
  const int step = kVectorBytes >> size / 2;
  const auto lane = static_cast<int>(threadIdx.x & ((1 << piece.lane_shift) - 1));
  for (int c = piece.begin + lane * step; c < piece.end; c += step << piece.lane_shift) {
    char* plain = view.at(row.token, row.head, piece.plain_begin + c);
    const bool whole = c + step <= piece.end && view.stride[2] == size && vector_aligned(plain, kVectorBytes);
    // A writer's load does not wait to learn the slot.
    uint4 bits{};
    if (kWrites && whole) bits = *reinterpret_cast<const uint4*>(plain);
    if (!row.slot) continue;
    char* codes = part.row(row.slot, row.head);
    char* cached = codes + part.channel_offset(c);
    if (whole && within_strip(part, c, step) && vector_aligned(cached, kVectorBytes)) {
      *reinterpret_cast<uint4*>(kWrites ? cached : plain) = kWrites ? bits : *reinterpret_cast<const uint4*>(cached);
      continue;
    }
    for (int i = c; i < min_of(c + step, piece.end); ++i, plain += view.stride[2]) {
      cached = codes + part.channel_offset(i);
      copy_element(kWrites ? cached : plain, kWrites ? plain : cached, size);
    }
  }
}

__device__ __forceinline__ void encode_piece(const Piece& piece, const Row& row) {
  const PlainRows& plain = piece.plain;
  store_channels(piece.part, row.slot, row.head, piece.begin, piece.end, 1 << piece.lane_shift, [&](int at, int count) {
    const int c = piece.plain_begin + at;
    if (c + count > plain.first_width)
      return gather(count, [&](int i) { return plain.load(row.token, row.head, c + i); });
    return load_strided(plain.first.at(row.token, row.head, c), plain.first.stride[2], plain.first.dtype, count);
  });
}

// No slot gives zeros.
__device__ __forceinline__ void decode_piece(const Piece& piece, const Row& row) {
  const RowPart& part = piece.part;
  const View& out = piece.plain.first;
  const auto lane = static_cast<int>(threadIdx.x & ((1 << piece.lane_shift) - 1));
  for (int c = lane * kChunk; c < piece.end; c += kChunk << piece.lane_shift) {
    const int count = min_of(piece.end - c, kChunk);
    Chunk chunk{};
    if (row.slot) {
      const Chunk scales = load_scales(part, row.slot, row.head, c, count);
      const char* codes = part.row(row.slot, row.head);
      const auto address = [&](int i) { return codes + part.channel_offset(c + i); };
      chunk = part.nibbles == Nibbles::kNone
                  ? load_chunk(part.codes.dtype, count, within_strip(part, c, kChunk), address)
                  : gather(count, [&](int i) { return part.code(row.slot, row.head, c + i); });
      const Chunk offsets = load_offsets(part, row.head, c, count);
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        chunk.x[i] = (part.offsets ? chunk.x[i] + offsets.x[i] : chunk.x[i]) * scales.x[i];
    }
    store_strided(out.at(row.token, row.head, piece.plain_begin + c), out.stride[2], out.dtype, count, chunk);
  }
}

// Leaving out the conversions leaves few enough registers to fill a multiprocessor with threads.
template <bool kOnlyCopies>
__global__ void __launch_bounds__(kThreads) write_cache(const __grid_constant__ Transfer transfer) {
  with_row(transfer, [](const Piece& piece, const Row& row) {
    if (kOnlyCopies || piece.copies) return copy_piece<true>(piece, row);
    encode_piece(piece, row);
  });
}

__global__ void __launch_bounds__(kThreads) read_cache(const __grid_constant__ Transfer transfer) {
  with_row(transfer, [](const Piece& piece, const Row& row) {
    if (piece.copies && row.slot) return copy_piece<false>(piece, row);
    if (row.real) decode_piece(piece, row);
  });
}

// Each piece sees the plain tensor that holds it as `first`. Only a part that picks scales is not cut between two.
void add_part(Transfer& transfer, const RowPart& part, const PlainRows& plain, int plain_begin) {
  const int cut = clamp_to(plain.first_width - plain_begin, 0, part.width);
  if (part.writer_picks_scales()) return transfer.add(part, plain, plain_begin, 0, part.width);
  transfer.add(part, plain, plain_begin, 0, cut);
  transfer.add(part, {.first = plain.second, .first_width = kMaxRowWidth}, plain_begin - plain.first_width, cut,
               part.width);
}

CallInfo launch(const CudaCall& call, std::string_view name, void (*kernel)(Transfer), const Transfer& transfer) {
  constexpr int64_t kMaxExtent = 65535;
  const Gpu gpu(call);
  const int64_t tiles = ceil_div(int64_t{transfer.list.tokens} * transfer.list.heads, transfer.block_rows);
  const int64_t layers = ceil_div(tiles, kMaxExtent);
  if (layers > kMaxExtent) call.fail("slots", "names more rows than a GPU can hold");
  if (call.context.stage == Stage::kRun && tiles > 0) {
    const dim3 blocks(transfer.piece_count, ceil_div(tiles, layers), layers);
    gpu.launch(kernel, {.blocks = blocks, .threads = kThreads, .overlap = true}, transfer);
  }
  return {gpu.kernel_name(name)};
}

}  // namespace
}  // namespace attnkit::cuda

namespace attnkit {

CallInfo run(const CudaCall& call, const CacheWriteProblem& problem) {
  cuda::Transfer transfer{.list = static_cast<const SlotList&>(problem), .cache = problem.targets[0].cache};
  for (const auto& [rows, cache] : std::span(problem.targets, problem.target_count)) {
    add_part(transfer, cache.main, rows, 0);
    add_part(transfer, cache.rope, rows, cache.main.width);
  }
  const auto kernel = transfer.only_copies() ? cuda::write_cache<true> : cuda::write_cache<false>;
  return launch(call, "write_cache", kernel, transfer);
}

CallInfo run(const CudaCall& call, const CacheReadProblem& problem) {
  const CacheRows& cache = problem.cache;
  cuda::Transfer transfer{.list = static_cast<const SlotList&>(problem), .cache = cache};
  const PlainRows out{.first = problem.out, .first_width = cache.width()};
  add_part(transfer, cache.main, out, 0);
  add_part(transfer, cache.rope, out, cache.main.width);
  return launch(call, "read_cache", cuda::read_cache, transfer);
}

}  // namespace attnkit
