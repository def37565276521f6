#include "cpu/rows/cache_rows.h"
#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr size_t kAscendStripBytes = 32;

// The channels of a part that come from one of the caller's tensors.
struct Piece {
  const char* from = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kNone;
  int begin = 0;
  int end = 0;
};

void copy_piece(const RowPart& part, char* row, const Piece& piece) {
  const int shift = piece.stride == part.element_size ? part.strip_shift : 0;
  for (int c = piece.begin, end = 0; c < piece.end; c = end) {
    end = min_of(((c >> shift) + 1) << shift, piece.end);
    char* to = row + part.channel_offset(c);
    const char* from = piece.from + (c - piece.begin) * piece.stride;
    const size_t bytes = static_cast<size_t>(end - c) * part.element_size;
    // With its size known, the copy is one move instead of a call.
    if (bytes == kAscendStripBytes) {
      memcpy(to, from, kAscendStripBytes);
    } else {
      memcpy(to, from, bytes);
    }
  }
}

// The part holds the row's channels from `first` on.
void write_part(const RowPart& part, int first, Slot slot, const PlainRows& rows, int token, int head) {
  const int seam = rows.first_width - first;
  const auto piece = [&](int begin, int end) {
    const View& source = first + begin < rows.first_width ? rows.first : rows.second;
    return Piece{rows.at(token, head, first + begin), source.stride[2], source.dtype, begin, end};
  };
  const bool divided = seam > 0 && seam < part.width;
  const Piece front = piece(0, divided ? seam : part.width);
  const Piece back = divided ? piece(seam, part.width) : Piece{.dtype = part.codes.dtype};
  if (front.dtype != part.codes.dtype || back.dtype != part.codes.dtype) {
    float floats[kMaxRowWidth];
    load_floats(front.from, front.dtype, front.stride, front.end, floats);
    if (divided) load_floats(back.from, back.dtype, back.stride, back.end - seam, floats + seam);
    encode_part(part, slot, head, floats);
  }
  if (front.dtype == part.codes.dtype) copy_piece(part, part.row(slot, head), front);
  if (back.dtype == part.codes.dtype) copy_piece(part, part.row(slot, head), back);
}

void write(const CacheWriteProblem& problem, int token) {
  for (int i = 0; i < problem.target_count; ++i) {
    const auto& [rows, cache] = problem.targets[i];
    for (int head = 0; head < problem.heads; ++head) {
      const Slot slot = cache.slot(problem.slots.integer(token, head));
      if (!slot) continue;
      write_part(cache.main, 0, slot, rows, token, head);
      if (cache.rope.width != 0) write_part(cache.rope, cache.main.width, slot, rows, token, head);
    }
  }
}

void read_part(const RowPart& part, Slot slot, int head, const View& out, char* to) {
  const bool same_type = out.dtype == part.codes.dtype && out.stride[2] == part.element_size;
  if (slot && same_type && part.contiguous()) {
    memcpy(to, part.row(slot, head), static_cast<size_t>(part.width) * part.element_size);
    return;
  }
  float floats[kMaxRowWidth];
  if (slot) {
    decode_part(part, slot, head, floats);
  } else {
    memset(floats, 0, part.width * sizeof(float));
  }
  store_floats(to, out.dtype, out.stride[2], part.width, floats);
}

void read(const CacheReadProblem& problem, int token) {
  const CacheRows& cache = problem.cache;
  const View& out = problem.out;
  for (int head = 0; head < problem.heads; ++head) {
    const Slot slot = cache.slot(problem.slots.integer(token, head));
    read_part(cache.main, slot, head, out, out.at(token, head));
    if (cache.rope.width != 0) read_part(cache.rope, slot, head, out, out.at(token, head, cache.main.width));
  }
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void write_tokens<ATTNKIT_ISA::kThisSet>(const CacheWriteProblem& problem, int begin, int end) {
  for (int token = begin; token < end; ++token) ATTNKIT_ISA::write(problem, token);
}

template <>
void read_tokens<ATTNKIT_ISA::kThisSet>(const CacheReadProblem& problem, int begin, int end) {
  for (int token = begin; token < end; ++token) ATTNKIT_ISA::read(problem, token);
}

}  // namespace attnkit::cpu
