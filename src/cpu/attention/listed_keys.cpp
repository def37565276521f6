#include "cpu/attention/listed_keys.h"

#include <algorithm>
#include <bit>

namespace attnkit::cpu {

bool ListedKeys::can_join(const AttentionProblem& problem, int rows) {
  const Stream& stream = problem.streams[0];
  const int64_t most_tokens = ceil_div(rows - 1, problem.group()) + 1;
  return problem.stream_count == 1 && stream.block_size > 1 && 2 * problem.group() <= rows &&
         most_tokens * stream.topk <= kCapacity && most_tokens * stream.listed_keys() <= kMaxLength;
}

void ListedKeys::set(const AttentionProblem& problem, int stream, int request, const TokenSpan& tokens, Range which,
                     int kv_head) {
  stream_ = &problem.streams[stream];
  span_ = stream_->span(request, kv_head);
  first_token_ = tokens.first + which.begin;
  query_count_ = which.size();
  common_ = {0, kMaxLength};
  planes_ = stream_->mask.planes_of({kv_head * problem.group(), (kv_head + 1) * problem.group()});
  count_apart_ = joined_ = 0;
  if (query_count_ > 1) {
    table_bits_ = static_cast<int>(std::bit_width(2U * max_of(query_count_ * stream_->topk, 1) - 1));
    std::fill_n(table_, 1 << table_bits_, 0);
  }
  for (int i = 0; i < query_count_; ++i) {
    const auto [position, visible, entries] = stream_->select(span_, tokens, which.begin + i);
    queries_[i] = {visible, stream_->mask ? stream_->mask.row(request, first_token_ + i, position) : nullptr};
    common_ = intersect(common_, visible);
    if (query_count_ > 1) join(i, entries.size() / stream_->block_size);
    count_ = query_count_ > 1 ? joined_ * stream_->block_size : entries.size();
  }
}

// A block that one token lists twice counts twice, so it then gets a second number.
void ListedKeys::join(int token, int places) {
  const uint64_t own = uint64_t{1} << token;
  for (int place = 0; place < places; ++place) {
    const int64_t index = stream_->listed(span_, first_token_ + token, place);
    if (stream_->block_keys(index, queries_[token].visible).size() == 0) continue;
    const auto taken = [&](int number) { return blocks_[number] != index || (owners_[number] & own) != 0; };
    uint32_t at = static_cast<uint32_t>(index) * 0x9E3779B1U >> (32 - table_bits_);
    while (table_[at] != 0 && taken(table_[at] - 1)) at = (at + 1) % (1U << table_bits_);
    if (table_[at] == 0) {
      blocks_[joined_] = static_cast<int>(index);
      owners_[joined_] = 0;
      table_[at] = static_cast<uint16_t>(++joined_);
    }
    owners_[table_[at] - 1] |= own;
    count_apart_ += stream_->block_size;
  }
}

uint64_t ListedKeys::those_who_see(uint64_t tokens, int key) const {
  for (uint64_t rest = tokens; rest != 0; rest &= rest - 1) {
    const auto& [visible, terms] = queries_[std::countr_zero(rest)];
    if (!visible.contains(key) || (stream_->mask && !stream_->mask.shows(terms, planes_, key))) tokens ^= rest & -rest;
  }
  return tokens;
}

ListedKeys::Taken ListedKeys::take(Range entries, int* positions, uint32_t* const (&owners)[2]) const {
  const int size = stream_->block_size;
  const uint64_t everyone = ~uint64_t{0} >> (kMostTokens - query_count_);
  const Range unquestioned = stream_->mask ? Range{} : common_;
  Taken taken;
  for (int place = entries.begin / size; place * size < entries.end; ++place) {
    const int64_t index = query_count_ > 1 ? blocks_[place] : stream_->listed(span_, first_token_, place);
    const int64_t start = stream_->block_start(index);
    if (start < 0 || start >= span_.length) continue;
    const uint64_t listers = query_count_ > 1 ? owners_[place] : everyone;
    const int shift = static_cast<int>(start) - place * size;
    const Range own = intersect(entries, {place * size, (place + 1) * size});
    for (int key = own.begin + shift; key < own.end + shift; ++key) {
      const uint64_t seers = unquestioned.contains(key) ? listers : those_who_see(listers, key);
      if (seers == 0) continue;
      positions[taken.count] = key;
      owners[0][taken.count] = static_cast<uint32_t>(seers);
      owners[1][taken.count] = static_cast<uint32_t>(seers >> 32);
      taken = {taken.count + 1, taken.by_all && seers == everyone};
    }
  }
  return taken;
}

}  // namespace attnkit::cpu
