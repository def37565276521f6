#include "cpu/attention/mask_summary.h"

#include "core/token_chunks.h"
#include "cpu/runtime/threads.h"

namespace attnkit::cpu {
namespace {

constexpr int64_t kTermsPerItem = 1 << 17;

Range words_of(Range keys) {
  return keys.size() > 0 ? Range{keys.begin / kWordKeys, ceil_div(keys.end, kWordKeys)} : Range{};
}

}  // namespace

// A stream with index lists looks up the few terms that it needs.
MaskSummary::MaskSummary(const AttentionProblem& problem, int stream)
    : problem_(&problem), stream_(&problem.streams[stream]) {
  const Mask& mask = stream_->mask;
  if (!mask || stream_->indices) return;
  keys_ = min_of(mask.width, stream_->capacity);
  by_token_ = mask.terms.stride[1] != 0;
  rows_ = by_token_ ? problem.queries.total() : problem.queries.requests;
  planes_ = mask.terms.stride[2] != 0 || stream_->lens.stride[1] != 0 ? problem.kv_heads : 1;
  row_size_ = SummaryRow::kHeaderSize + int64_t{SummaryRow::kWordSize} * ceil_div(keys_, kWordKeys);
}

SummaryRow MaskSummary::row(int request, int token, int kv_head) const {
  if (rows_ == 0) return SummaryRow();
  const Tokens& queries = problem_->queries;
  const int64_t index = !by_token_ ? request : queries.offsets ? token : int64_t{request} * queries.extent + token;
  return SummaryRow(data_ + (index * planes_ + kv_head % planes_) * row_size_);
}

template <class Visit>
void MaskSummary::for_rows(int64_t begin, int64_t end, const Visit& visit) const {
  for (auto index = static_cast<int>(begin); index < end; ++index) {
    const auto [request, i] = by_token_ ? TokenChunks{problem_->queries, 1}[index] : TokenChunk{index, 0};
    const TokenSpan tokens = problem_->queries.span(request);
    for (int plane = 0; i < tokens.used && plane < planes_; ++plane) visit(request, tokens, i, plane);
  }
}

Range MaskSummary::needed(int request, const TokenSpan& tokens, int i, int plane) const {
  const KeySpan keys = stream_->span(request, plane);
  return intersect(by_token_ ? stream_->select(keys, tokens, i).visible : Range{keys.start, keys.length}, {0, keys_});
}

void MaskSummary::summarise(KernelSet set, int request, const TokenSpan& tokens, int i, int plane,
                            SummaryRow to) const {
  const Mask& mask = stream_->mask;
  const int position = stream_->select(stream_->span(request, plane), tokens, i).position;
  const Range planes = mask.planes_of({plane * problem_->group(), (plane + 1) * problem_->group()});
  const char* terms = mask.row(request, tokens.first + i, position);
  ATTNKIT_KERNEL(set, summarise_row)(mask, terms, planes, needed(request, tokens, i, plane), to);
}

void MaskSummary::make(const CpuCall& call) const {
  const KernelSet set = kernel_set(call);
  const int64_t least = ceil_div(kTermsPerItem, (int64_t{keys_} + kWordKeys) * max_of(planes_, stream_->mask.planes));
  parallel_ranges(call, thread_count(call), rows_, least, [&](int64_t begin, int64_t end, int /*worker*/) {
    for_rows(begin, end, [&](int request, const TokenSpan& tokens, int i, int plane) {
      summarise(set, request, tokens, i, plane, row(request, tokens.first + i, plane));
    });
  });
}

bool MaskSummary::fits(const CpuCall& call, int32_t* spare) const {
  bool same = true;
  for_rows(0, rows_, [&](int request, const TokenSpan& tokens, int i, int plane) {
    const SummaryRow stored = row(request, tokens.first + i, plane);
    const auto [scanned, extent] = stored.header();
    same = same && scanned == needed(request, tokens, i, plane) && extent == intersect(extent, scanned);
    if (!same || (by_token_ && i < tokens.used - 1 && !call.context.check_values)) return;
    const SummaryRow fresh(spare);
    summarise(kernel_set(call), request, tokens, i, plane, fresh);
    same = fresh.header().extent == extent;
    for (int w = words_of(extent).begin; same && w < words_of(extent).end; ++w) {
      same = fresh.word(w).visible == stored.word(w).visible && fresh.word(w).plain == stored.word(w).plain;
    }
  });
  return same;
}

uint64_t MaskSummary::checksum() const {
  uint64_t sum = 0;
  uint64_t sum_of_sums = 0;  // which makes the order count
  for_rows(0, rows_, [&](int request, const TokenSpan& tokens, int i, int plane) {
    const SummaryRow stored = row(request, tokens.first + i, plane);
    const Range extent = stored.header().extent;
    sum += bits_as<uint64_t>(extent);
    for (int w = words_of(extent).begin, end = words_of(extent).end; w < end; ++w) {
      sum_of_sums += sum += stored.word(w).visible;
      sum_of_sums += sum += stored.word(w).plain;
    }
  });
  return sum * 0x9E3779B97F4A7C15 + sum_of_sums;
}

}  // namespace attnkit::cpu
