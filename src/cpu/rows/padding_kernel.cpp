#include "cpu/isa/simd.h"
#include "cpu/rows/padding.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Allocators align to 16 bytes, and the processor joins a line's pieces before they leave.
using Piece = uint32_t __attribute__((vector_size(16)));
constexpr int kPieceBytes = sizeof(Piece);

ATTNKIT_INLINE bool can_stream(const char* to, int64_t bytes) {
  return bytes >= 256 && (reinterpret_cast<intptr_t>(to) | bytes) % kPieceBytes == 0;
}

#ifdef __AVX2__
ATTNKIT_INLINE void stream(char* to, Piece x) { _mm_stream_si128(reinterpret_cast<__m128i*>(to), bits_as<__m128i>(x)); }
// Streamed stores are not ordered by the atomics that end a task.
ATTNKIT_INLINE void finish_streaming() { _mm_sfence(); }
#else
ATTNKIT_INLINE void stream(char* to, Piece x) { store_as(to, x); }
ATTNKIT_INLINE void finish_streaming() {}
#endif

// A null source is zeros.
ATTNKIT_INLINE void copy(char* to, const char* from, int64_t bytes, bool streams) {
  if (streams && can_stream(to, bytes)) {
    for (int64_t at = 0; from && at < bytes; at += kPieceBytes) stream(to + at, load_as<Piece>(from + at));
    for (int64_t at = 0; !from && at < bytes; at += kPieceBytes) stream(to + at, Piece{});
  } else if (from) {
    memcpy(to, from, bytes);
  } else {
    memset(to, 0, bytes);
  }
}

// bfloat16 to float16, for adjacent channels.
ATTNKIT_INLINE void convert(char* to, const char* from, int width, bool streams) {
  constexpr int kStep = 2 * kLanes;
  int c = 0;
  for (; c + kStep <= width; c += kStep) {
    Piece pieces[2 * kStep / kPieceBytes];
    store_float16(pieces, load<DType::kBFloat16>(from + 2 * c));
    store_float16(reinterpret_cast<char*>(pieces) + kStep, load<DType::kBFloat16>(from + 2 * c + kStep));
    ATTNKIT_UNROLL
    for (int i = 0; i < 2 * kStep / kPieceBytes; ++i) {
      if (streams) {
        stream(to + 2 * c + i * kPieceBytes, pieces[i]);
      } else {
        store_as(to + 2 * c + i * kPieceBytes, pieces[i]);
      }
    }
  }
  for (; c < width; c += kLanes) {
    store_first<DType::kFloat16>(to + 2 * c, load_first<DType::kBFloat16>(from + 2 * c, width - c), width - c);
  }
}

void move(const PaddingProblem& problem, const int64_t* starts, int64_t begin, int64_t end, bool streams) {
  const RowRuns& runs = problem.runs;
  for (int64_t row = begin; row < end; ++row) {
    const PaddingProblem::Move next = problem.move(starts, row);
    if (problem.padding_offsets) *problem.padding_offsets.at<int32_t>(row) = static_cast<int32_t>(next.padding_offset);
    for (int64_t run = 0; run < runs.count; ++run) {
      const RowRuns::Offsets at = runs.offsets(run);
      copy(next.to + at.to, next.from ? next.from + at.from : nullptr, runs.bytes, streams);
    }
  }
  finish_streaming();
}

// Stores go head by head through a few tokens, so that they run on. Meanwhile the next few tokens are prefetched, in
// the order in which they lie.
void transpose_part(const LaPreprocessProblem::Part& part, int64_t entry, int begin, int end, bool streams) {
  constexpr int kGroupTokens = 8;
  const View source = part.source;
  const View out = part.out;
  const int heads = part.heads;
  const int width = part.width;
  const int64_t bytes = int64_t{2} * width;
  const bool adjacent = source.stride[3] == 2 && out.stride[3] == 2;
  const bool converts = source.dtype == DType::kBFloat16;
  const int present = min_of(part.tokens, end);
  int next_token = begin + kGroupTokens;
  int next_head = 0;
  for (int first = begin; first < end; first += kGroupTokens) {
    for (int head = 0; head < heads; ++head) {
      for (int token = first; token < min_of(first + kGroupTokens, end); ++token) {
        const char* ahead = source.at(entry, next_token, next_head);
        for (int64_t at = 0; next_token < present && at < bytes; at += 64) prefetch(ahead + at);
        if (++next_head == heads) {
          next_head = 0;
          ++next_token;
        }

        char* to = out.at(entry, token, head);
        const char* from = token < present ? source.at(entry, token, head) : nullptr;
        if (!adjacent) {
          for (int c = 0; c < width; ++c) {
            const uint16_t x = from ? load_as<uint16_t>(from + c * source.stride[3]) : 0;
            store_as(to + c * out.stride[3], converts ? to_float16(from_bfloat16(x)) : x);
          }
        } else if (from && converts) {
          convert(to, from, width, streams && width % (2 * kLanes) == 0 && can_stream(to, bytes));
        } else {
          copy(to, from, bytes, streams);
        }
      }
    }
  }
  finish_streaming();
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void move_rows<ATTNKIT_ISA::kThisSet>(const PaddingProblem& problem, const int64_t* starts, int64_t begin, int64_t end,
                                      bool streams) {
  ATTNKIT_ISA::move(problem, starts, begin, end, streams);
}

template <>
void transpose_tokens<ATTNKIT_ISA::kThisSet>(const LaPreprocessProblem::Part& part, int64_t entry, int begin, int end,
                                             bool streams) {
  ATTNKIT_ISA::transpose_part(part, entry, begin, end, streams);
}

}  // namespace attnkit::cpu
