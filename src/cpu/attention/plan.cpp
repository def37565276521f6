#include "cpu/attention/plan.h"

#include <algorithm>

#include "cpu/attention/listed_keys.h"
#include "cpu/attention/schedule.h"
#include "cpu/attention/seen_keys.h"

namespace attnkit::cpu {
namespace {

// The header's fields. The entries follow it.
enum Field : uint8_t { kMagic, kShapes, kLengths, kLengthsHigh, kChecksum, kMaskChecksum, kHeaderSize };
constexpr int32_t kCpuPlanMagic = 0x31555043;  // "CPU1"

class Hash {
 public:
  template <class... Numbers>
  void add(Numbers... numbers) {
    for (const int number : {int{numbers}...}) {
      state_ = (state_ ^ static_cast<uint32_t>(number)) * 0x9E3779B97F4A7C15;
      state_ ^= state_ >> 29;
    }
  }
  int32_t low() const { return static_cast<int32_t>(state_); }
  int32_t high() const { return static_cast<int32_t>(state_ >> 32); }

 private:
  uint64_t state_ = 1;
};

int distinct_heads(const AttentionProblem& problem, const Stream& stream) {
  return stream.lens.stride[1] != 0 ? problem.kv_heads : 1;
}

// A stream with index lists counts by their width alone, here and below, so one plan serves both index modes.
Hash hash_shapes(const AttentionProblem& problem) {
  Hash hash;
  hash.add(problem.queries.requests, problem.heads, problem.kv_heads, problem.key_width);
  for (int i = 0; i < problem.stream_count; ++i) {
    const Stream& stream = problem.streams[i];
    stream.indices ? hash.add(stream.listed_keys()) : hash.add(stream.left, stream.right, stream.ratio);
    if (problem.mask_in_plan)
      hash.add(static_cast<int>(MaskSummary(problem, i).size()), stream.mask.planes, stream.mask.plane_heads);
  }
  return hash;
}

Hash hash_lengths(const AttentionProblem& problem) {
  Hash hash;
  for (int request = 0; request < problem.queries.requests; ++request) {
    hash.add(problem.queries.span(request).used);
    for (int i = 0; i < problem.stream_count; ++i) {
      const Stream& stream = problem.streams[i];
      for (int head = 0; !stream.indices && head < distinct_heads(problem, stream); ++head) {
        const KeySpan keys = stream.span(request, head);
        hash.add(keys.start, keys.length, keys.tokens);
      }
    }
  }
  return hash;
}

int32_t checksum(const PlanEntry* entries, int requests) {
  Hash hash;
  for (int i = 0; i < requests; ++i)
    hash.add(entries[i].request, entries[i].keys, entries[i].tokens_apart, entries[i].heads_apart);
  return hash.low();
}

int typical_keys(const AttentionProblem& problem, int request) {
  const TokenSpan tokens = problem.queries.span(request);
  int keys = 0;
  for (int i = 0; tokens.used > 0 && i < problem.stream_count; ++i) {
    const Stream& stream = problem.streams[i];
    int most = stream.listed_keys();
    for (int head = 0; !stream.indices && head < distinct_heads(problem, stream); ++head) {
      most = max_of(most, stream.select(stream.span(request, head), tokens, tokens.used / 2).entries.size());
    }
    keys += most;
  }
  return keys;
}

// The tokens of a block in the middle of the request, by which the whole is judged.
Range sample_of(const AttentionProblem& problem, const TokenSpan& tokens) {
  const int count = tokens_may_share(problem) ? clamp_to(kBlockRows / problem.group(), 1, tokens.used) : 1;
  return {(tokens.used - count) / 2, (tokens.used + count) / 2};
}

// From the keys that some tokens select together, and the sum of those that each does.
PlanEntry share_or_part(const AttentionProblem& problem, int request, int tokens, int64_t together, int64_t apart) {
  const auto cost = [&](int count) { return padded_rows(count * problem.group()) + kRowsWorthOfReading; };
  // Blocks of few rows compute less efficiently, hence the margin.
  const bool tokens_apart = tokens > 1 && 5 * apart * cost(1) < 4 * together * cost(tokens);
  return {request, static_cast<int32_t>(tokens_apart ? apart / tokens : together), tokens_apart};
}

PlanEntry weigh_lists(const AttentionProblem& problem, int request) {
  const TokenSpan tokens = problem.queries.span(request);
  const Range sample = sample_of(problem, tokens);
  ListedKeys keys;
  keys.set(problem, 0, request, tokens, sample, 0);
  return share_or_part(problem, request, sample.size(), keys.count(), keys.count_apart());
}

PlanEntry weigh_around_holes(const AttentionProblem& problem, const Summaries& summaries, int request) {
  const TokenSpan tokens = problem.queries.span(request);
  const Range sample = sample_of(problem, tokens);
  const int count = sample.size();
  int64_t together = 0;
  int64_t apart = 0;
  bool heads_apart = false;
  for (int s = 0; s < problem.stream_count; ++s) {
    const Stream& stream = problem.streams[s];
    SeenKeys first;
    SeenKeys other;
    const auto seen = [&](SeenKeys& keys, Range which, int kv_head) {
      keys.set(stream, summaries.streams[s], request, tokens, which, {kv_head, kv_head + 1});
      return keys.count();
    };
    together += stream.indices ? stream.listed_keys() : seen(first, sample, 0);
    for (int i = sample.begin; count > 1 && i < sample.end; ++i) apart += seen(other, {i, i + 1}, 0);
    // Only a few tokens leave room in a block for a second head.
    const bool planes = summaries.streams[s].has_planes();
    heads_apart = heads_apart || (planes && tokens.used > count);
    for (int i = 0; planes && !heads_apart && i < tokens.used; ++i) {
      seen(first, {i, i + 1}, 0);
      for (int kv_head = 1; !heads_apart && kv_head < problem.kv_heads; ++kv_head) {
        heads_apart = (seen(other, {i, i + 1}, kv_head), !other.matches(first));
      }
    }
  }
  PlanEntry entry = share_or_part(problem, request, count, together, apart);
  entry.heads_apart = heads_apart;
  return entry;
}

int32_t checksum(const Summaries& summaries) {
  const uint64_t sum = summaries.streams[0].checksum() + summaries.streams[1].checksum();
  Hash hash;
  hash.add(static_cast<int>(sum), static_cast<int>(sum >> 32));
  return hash.low();
}

int64_t size_without_masks(const AttentionProblem& problem) {
  return kHeaderSize + int64_t{sizeof(PlanEntry) / sizeof(int32_t)} * problem.queries.requests;
}

PlanEntry* entries_of(const CpuCall& call, const AttentionProblem& problem) {
  if (problem.plan_size < plan_size(problem)) {
    call.fail("plan", "has ", problem.plan_size, " elements, but this call needs ", plan_size(problem));
  }
  return reinterpret_cast<PlanEntry*>(problem.plan + kHeaderSize);
}

}  // namespace

int64_t plan_size(const AttentionProblem& problem) {
  return size_without_masks(problem) + (problem.mask_in_plan ? Summaries(problem).size() : 0);
}

void order_requests(const AttentionProblem& problem, const Summaries* summaries, PlanEntry* entries) {
  const int requests = problem.queries.requests;
  for (int request = 0; request < requests; ++request) {
    const bool looks = summaries && problem.queries.span(request).used > 0;
    if (looks && problem.has_holes()) {
      entries[request] = weigh_around_holes(problem, *summaries, request);
    } else if (looks && ListedKeys::can_join(problem, kBlockRows)) {
      entries[request] = weigh_lists(problem, request);
    } else {
      entries[request] = {request, typical_keys(problem, request)};
    }
  }
  const auto rank = [&](PlanEntry entry) {
    const int64_t rows = int64_t{problem.queries.span(entry.request).used} * problem.group();
    return std::pair(-min_of<int64_t>(rows, kBlockRows) * entry.keys, entry.request);
  };
  std::sort(entries, entries + requests, [&](PlanEntry a, PlanEntry b) { return rank(a) < rank(b); });
}

void write_plan(const CpuCall& call, const AttentionProblem& problem) {
  PlanEntry* entries = entries_of(call, problem);
  order_requests(problem, nullptr, entries);
  problem.plan[kMaskChecksum] = 0;
  if (Summaries summaries(problem); problem.mask_in_plan) {
    summaries.place(problem.plan + size_without_masks(problem));
    for (const MaskSummary& summary : summaries.streams) summary.make(call);
    problem.plan[kMaskChecksum] = checksum(summaries);
  }
  const Hash lengths = hash_lengths(problem);
  problem.plan[kMagic] = kCpuPlanMagic;
  problem.plan[kShapes] = hash_shapes(problem).low();
  problem.plan[kLengths] = lengths.low();
  problem.plan[kLengthsHigh] = lengths.high();
  problem.plan[kChecksum] = checksum(entries, problem.queries.requests);
}

const PlanEntry* read_plan(const CpuCall& call, const AttentionProblem& problem) {
  const PlanEntry* entries = entries_of(call, problem);
  const int requests = problem.queries.requests;
  if (problem.plan[kMagic] != kCpuPlanMagic) call.fail("plan", "holds no plan for the CPU: make one first");
  if (problem.plan[kShapes] != hash_shapes(problem).low()) {
    call.fail("plan", "was made for another batch size, head count, width, window, ratio, top-k or kind of mask");
  }
  const Hash lengths = hash_lengths(problem);
  if (problem.plan[kLengths] != lengths.low() || problem.plan[kLengthsHigh] != lengths.high()) {
    call.fail("plan", "is stale: it was made for other lengths");
  }
  const auto sound = [&](PlanEntry entry) { return Range{0, requests}.contains(entry.request) && entry.keys >= 0; };
  if (problem.plan[kChecksum] != checksum(entries, requests) || !std::all_of(entries, entries + requests, sound)) {
    call.fail("plan", "was changed after it was made");
  }
  return entries;
}

void read_summaries(const CpuCall& call, const AttentionProblem& problem, Summaries& summaries, int32_t* spare) {
  summaries.place(problem.plan + size_without_masks(problem));
  const auto fits = [&](const MaskSummary& summary) { return summary.fits(call, spare); };
  if (!std::ranges::all_of(summaries.streams, fits))
    call.fail("plan", "is stale: it was made for another mask, or other ranges");
  if (problem.plan[kMaskChecksum] != checksum(summaries)) call.fail("plan", "was changed after it was made");
}

}  // namespace attnkit::cpu
