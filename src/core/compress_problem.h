// The compressor runs in two phases, as both use the state: first it pools rows, then it saves the newest tokens.
#pragma once

#include "core/backend.h"
#include "core/rope_problem.h"
#include "core/token_chunks.h"

namespace attnkit {

constexpr int kMaxCompressedWidth = kMaxHadamardWidth;

// One request's share of a call.
struct CompressSpan {
  KeySpan keys;
  Range fresh;       // the positions of this call's tokens; empty if the request is skipped
  int to_token = 0;  // added to one of them, gives its place on the token axis
  int state_slot = 0;
  TokenSpan own;
};

// A run of floats.
struct Channels {
  const char* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kNone;
};

// What one token gives to a row.
struct PoolTerm {
  Channels values;
  Channels gates;
  Channels bias;
};

struct CompressProblem {
  Tokens tokens;
  View values;  // [request, token, -, channel]
  View gates;   // likewise
  int width = 0;
  int groups = 1;  // that a row pools

  View position_bias;  // [token of its group, channel], or none
  View gain;           // [channel], or no norm
  View cos;            // [position, pair]
  View sin;
  int table_rows = 0;
  int pairs = 0;
  int first_rotary = 0;
  Pairing pairing = Pairing::kAdjacent;
  float epsilon = 0;
  bool hadamard = false;

  View state;        // [slot, row, channel]: values, then gates
  View state_slots;  // [request]
  View state_table;  // [request, column]; with it, a slot is a page and not a ring
  int slot_count = 0;
  int state_rows = 0;
  int state_columns = 0;

  Stream stream;
  View latents;  // [request, token, -, channel]

  ATTNKIT_INLINE int token_width() const { return groups * width; }

  ATTNKIT_INLINE CompressSpan span(int request) const {
    const TokenSpan own = tokens.span(request);
    const KeySpan keys = stream.span(request, 0);
    const int64_t slot = state_slots ? state_slots.integer(request) : state_table ? 0 : request;
    if (slot < 0 || slot >= slot_count || own.used > keys.tokens) return {.keys = keys, .own = own};
    const int first = keys.tokens - own.used;
    return {keys, {first, keys.tokens}, own.first - first, static_cast<int>(slot), own};
  }

  // The rows whose last token is fresh. There are no more of them than chunks of `ratio` tokens.
  ATTNKIT_INLINE Range completed_rows(const CompressSpan& span) const {
    return {span.fresh.begin / stream.ratio, span.fresh.end / stream.ratio};
  }

  ATTNKIT_INLINE Range pooled_positions(int row) const {
    return {max_of(row + 1 - groups, 0) * stream.ratio, (row + 1) * stream.ratio};
  }

  // The fresh positions that the state has room for.
  ATTNKIT_INLINE Range saved_positions(const CompressSpan& span) const {
    return state_table ? span.fresh : Range{max_of(span.fresh.begin, span.fresh.end - state_rows), span.fresh.end};
  }

  // Where the state keeps a position. No slot if its table entry is not a page.
  ATTNKIT_INLINE Slot state_row(const CompressSpan& span, int position) const {
    if (!state_table) return {span.state_slot, position % state_rows};
    const int column = position / state_rows;
    const int64_t page = column < state_columns ? state_table.integer(span.keys.request, column) : -1;
    return page >= 0 && page < slot_count ? Slot{static_cast<int>(page), position % state_rows} : Slot{};
  }

  ATTNKIT_INLINE char* latent(const CompressSpan& span, int row) const {
    return latents.at(span.keys.request, (row + 1) * stream.ratio - 1 + span.to_token);
  }

  // The latent of the request's token i, padding included, if no row goes there. Otherwise null.
  ATTNKIT_INLINE char* blank_latent(const CompressSpan& span, int i) const {
    const bool completes = i < span.fresh.size() && (span.fresh.begin + i + 1) % stream.ratio == 0;
    return completes ? nullptr : latents.at(span.keys.request, span.own.first + i);
  }

  ATTNKIT_INLINE Channels fresh_channels(const View& input, const CompressSpan& span, int position, int first) const {
    return {input.at(span.keys.request, position + span.to_token, 0, first), input.stride[3], input.dtype};
  }

  ATTNKIT_INLINE PoolTerm term(const CompressSpan& span, int row, int position) const {
    const int in_own_group = position - row * stream.ratio;
    const int first = in_own_group < 0 ? 0 : token_width() - width;
    const Channels bias{position_bias.at(in_own_group + (in_own_group < 0 ? stream.ratio : 0), first),
                        position_bias.stride[1], position_bias.dtype};
    if (position >= span.fresh.begin) {
      return {fresh_channels(values, span, position, first), fresh_channels(gates, span, position, first), bias};
    }
    const Slot slot = state_row(span, position);
    const char* saved = state.at(max_of(slot.page, 0), slot.offset, first);
    return {{saved, state.stride[2], state.dtype},
            {saved + token_width() * state.stride[2], state.stride[2], state.dtype},
            bias};
  }

  ATTNKIT_INLINE int table_row(int row) const { return min_of(row * stream.ratio, table_rows - 1); }
};

CallInfo run(const CpuCall& call, const CompressProblem& problem);
CallInfo run(const CudaCall& call, const CompressProblem& problem);

}  // namespace attnkit
