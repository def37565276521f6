// Chooses an attention kernel and a schedule from what the host knows, and launches them.
#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/attention/launch.h"
#include "cuda/attention/sm90_kernels.h"

namespace attnkit::cuda {
namespace {

bool aligned_rows(const View& view) {
  return (reinterpret_cast<intptr_t>(view.data) | view.stride[0] | view.stride[1] | view.stride[2]) % 16 == 0;
}

// Whether rows of 16-bit channels can be moved 16 bytes at a time.
bool vector_rows(const View& view, int width) { return aligned_rows(view) && view.stride[3] == 2 && width % 8 == 0; }

bool queries_are_clean(const AttentionProblem& p) {
  return p.q.dtype == p.compute_type && vector_rows(p.q, p.q_width) &&
         (!p.q_rope || vector_rows(p.q_rope, p.key_width - p.q_width));
}

bool chunk_strides(const View& view) {
  return aligned_rows(view) &&
         std::ranges::all_of(view.stride, [](int64_t stride) { return std::in_range<int>(stride / 16); });
}

// Sixteen codes must share a scale or each have one, and a row's scales must fit the room beside it.
bool decodes_in_place(const RowPart& part, int scale_room) {
  if (!part.writer_picks_scales()) return true;
  const DType type = part.scales.dtype;
  const int groups = ceil_div(part.width, 1 << part.group_shift);
  return part.group_shift >= 4 && (type == DType::kFloat32 || type == kExponentByte) &&
         (groups == 1 || part.scales.stride[3] == size_of(type)) && groups * size_of(type) <= scale_room;
}

// `place` is the part's first channel in a tile.
Fetch choose_fetch(const RowPart& part, int place, int scale_room, DType compute_type) {
  if (part.width == 0) return Fetch::kNone;
  // Eight lanes copy 128 bytes at a time, which must be whole strips or lie within one.
  const int64_t strip_bytes = int64_t{part.element_size} << part.strip_shift;
  const bool chunks = part.contiguous() || (strip_bytes >= 16 && strip_bytes <= 128 && part.codes.stride[3] % 16 == 0);
  if (!chunks || !chunk_strides(part.codes) || part.bytes(part.width) % 16 != 0 || place % 8 != 0)
    return Fetch::kElements;
  if (part.nibbles != Nibbles::kNone) return Fetch::kNibbles;
  if (part.scaling != Scaling::kNone) return decodes_in_place(part, scale_room) ? Fetch::kDecode : Fetch::kElements;
  return part.codes.dtype == compute_type ? Fetch::kCopy : Fetch::kElements;
}

PartChunks describe_chunks(const RowPart& part, Fetch fetch) {
  if (fetch == Fetch::kNone || fetch == Fetch::kElements) return {.fetch = fetch};
  const auto stride = [&](int axis) { return static_cast<int>(part.codes.stride[axis] / 16); };
  PartChunks chunks{reinterpret_cast<const uint4*>(part.codes.data), stride(0), stride(1), stride(2),
                    static_cast<int>(part.bytes(part.width) / 16)};
  chunks.fetch = fetch;
  if (!part.contiguous()) {
    chunks.strip_stride = stride(3);
    chunks.strip_shift = static_cast<uint8_t>(part.strip_shift - (part.element_size == 2 ? 3 : 4));
  }
  return chunks;
}

void add_lookup(Launch& launch, const View& view, int64_t i, int64_t j = 1, int64_t k = 1) {
  if (view && launch.lookup_count < Launch::kMostLookups)
    launch.lookups[launch.lookup_count++] = {view.data, view.at(i - 1, j - 1, k - 1) - view.data + 4};
}

void add_lookups(Launch& launch) {
  const AttentionProblem& p = launch.problem;
  const int requests = p.queries.requests;
  for (const Stream& stream : std::span(p.streams, p.stream_count)) {
    add_lookup(launch, stream.table, requests, p.kv_heads, ceil_div(stream.capacity, max_of(stream.keys.page_size, 1)));
    add_lookup(launch, stream.indices, requests, p.queries.extent, stream.topk);
    for (const View& view : {stream.lens, stream.offsets, stream.residual}) add_lookup(launch, view, requests);
  }
  for (const View& view : {p.queries.offsets, p.queries.lens}) add_lookup(launch, view, requests);
  add_lookup(launch, p.sinks, p.heads);
}

// Of the 16 spare bytes of a tile's row.
int scale_room(int which, const Stream& stream) { return which == kValues ? 4 : stream.values.width != 0 ? 12 : 16; }

Launch describe_access(const AttentionProblem& p) {
  Launch launch{.problem = p};
  for (int s = 0; s < p.stream_count; ++s) {
    launch.by_page_size[s] = Divisor(max_of(p.streams[s].keys.page_size, 1));
    launch.by_block_size[s] = Divisor(p.streams[s].block_size);
    for (int which = 0; which < kParts; ++which) {
      const int place = which == kKeyRope ? p.streams[s].keys.main.width : 0;
      const Fetch fetch = choose_fetch(launch.part(s, which), place, scale_room(which, p.streams[s]), p.compute_type);
      launch.chunks[s][which] = describe_chunks(launch.part(s, which), fetch);
      launch.finishes_tiles |= fetch > Fetch::kCopy;
    }
  }
  add_lookups(launch);
  constexpr int kDraftTokens = 8;
  launch.streams_keys = p.queries.total() <= int64_t{kDraftTokens} * p.queries.requests;
  launch.has_holes = p.has_holes() || p.streams[0].mask;
  launch.scores_by_position = p.alibi_slopes || p.streams[0].mask;
  launch.modified = p.modifies_scores() || p.request_scale || p.scale <= 0;
  launch.to_log2 = launch.modified ? kLog2E : p.scale * kLog2E;
  launch.slack = p.max_scores ? 0 : min_of(8 / launch.to_log2, 1e30F);  // weights stay below 2^8, well within float16
  launch.vector_out = p.out.dtype == p.compute_type && vector_rows(p.out, p.value_width);
  launch.partial_width = round_up(p.value_width, 16);
  return launch;
}

bool loads_elements(const Launch& launch) {
  return std::ranges::any_of(launch.chunks, [](const auto& parts) {
    return std::ranges::count(parts, Fetch::kElements, &PartChunks::fetch) > 0;
  });
}

// The query rows that share keys in a typical request.
int64_t typical_rows(const AttentionProblem& p) {
  if (p.batch_invariant || !p.tokens_share_keys()) return p.group();
  return p.group() * ceil_div(p.queries.total(), max_of(p.queries.requests, 1));
}

// The most steps that one query can take. As in the planner, each stream starts a step of its own.
int most_steps(const AttentionProblem& p) {
  int steps = 0;
  for (const Stream& stream : std::span(p.streams, p.stream_count)) {
    const bool band = stream.left >= 0 && stream.right >= 0;
    const int keys = stream.indices ? stream.listed_keys()
                     : band         ? min_of(stream.left + stream.right + 1, stream.capacity)
                                    : stream.capacity;
    steps += ceil_div(keys, kStepKeys);
  }
  return steps;
}

// Whether the shapes alone say about how many keys each request has.
bool lengths_are_known(const AttentionProblem& p) {
  return std::ranges::all_of(std::span(p.streams, p.stream_count), [](const Stream& stream) {
    constexpr int kShortWindow = 16 * kStepKeys;
    const bool short_band = stream.left >= 0 && stream.right >= 0 && stream.left + stream.right < kShortWindow;
    return stream.indices || short_band || (!stream.lens && !stream.offsets);
  });
}

// Of the narrowest kernels that fit, the one with the fewest rows that holds a request's, or else the most.
const Kernel& choose_mma_kernel(const AttentionProblem& p, int64_t rows) {
  const bool bfloat16 = p.compute_type == DType::kBFloat16;
  const std::span<const Kernel> families[] = {
      bfloat16 ? head_kernels<DType::kBFloat16>() : head_kernels<DType::kFloat16>(),
      bfloat16 ? latent_kernels<DType::kBFloat16>() : latent_kernels<DType::kFloat16>()};
  const Kernel* best = nullptr;
  for (const auto& family : families) {
    for (const Kernel& kernel : family) {
      const bool fits = kernel.key_width >= p.key_width && kernel.value_width >= p.value_width &&
                        (kernel.own_values || p.streams[0].values.width == 0);
      const bool same_widths = best && kernel.key_width == best->key_width && kernel.value_width == best->value_width;
      if (fits && (!best || (same_widths && best->rows < rows))) best = &kernel;
    }
  }
  return *best;  // the last kernel takes every width
}

Features features_of(const Launch& launch) {
  const AttentionProblem& p = launch.problem;
  Features needed = 0;
  const auto need = [&](Feature feature, bool if_so) { needed |= if_so ? bit(feature) : 0; };
  need(Feature::kModifiedScores, launch.modified);
  need(Feature::kHoles, launch.has_holes);
  need(Feature::kOddRotaryPart, p.q_width % 64 != 0 || p.key_width - p.q_width > 64);
  for (int s = 0; s < p.stream_count; ++s) {
    const auto& [main, rope, pages, page_size, heads] = p.streams[s].keys;
    const auto fetch = [&](Part which) { return launch.chunks[s][which].fetch; };
    const bool simple_float8 = main.codes.dtype == DType::kFloat8E4M3 && !main.scaled_by_channel() &&
                               main.group_shift >= 6 && main.contiguous() &&
                               std::in_range<int>(main.scales.stride[0]) && std::in_range<int>(main.scales.stride[1]);
    need(Feature::kOddRotaryPart, rope.width != 0 && rope.width != 64);
    need(Feature::kGeneralLists,
         p.streams[s].block_size > 1 || (p.streams[s].indices && p.streams[s].values.width != 0));
    need(Feature::kPlainKeys, fetch(kKeyMain) == Fetch::kCopy);
    need(simple_float8 ? Feature::kFloat8Keys : Feature::kOtherCodes, fetch(kKeyMain) == Fetch::kDecode);
    need(Feature::kOtherCodes, fetch(kValues) == Fetch::kDecode);
    need(Feature::kOtherCodes, fetch(kKeyMain) == Fetch::kNibbles || fetch(kValues) == Fetch::kNibbles);
  }
  need(Feature::kElements, loads_elements(launch));
  return needed;
}

const Kernel& choose_kernel(const Gpu& gpu, const Launch& launch, std::string_view& declined) {
  const AttentionProblem& p = launch.problem;
  const int64_t rows = typical_rows(p);
  if (loads_elements(launch)) declined = reason(bit(Feature::kElements));
  if constexpr (ATTNKIT_WITH_HOPPER) {
    const bool latent = p.streams[0].values.width == 0;
    const bool decodes = latent && launch.chunks[0][kKeyMain].fetch == Fetch::kDecode;
    // With few rows memory is the limit, and the mma.sync kernels keep more of it in flight.
    if (gpu.kernel_set().hopper && rows > 16) {
      for (const Kernel& kernel :
           latent ? sm90::latent_kernels(p.compute_type, decodes) : sm90::prefill_kernels(p.compute_type)) {
        if (kernel.key_width != p.key_width || kernel.value_width != p.value_width) continue;
        const Features lacking = features_of(launch) & ~kernel.takes;
        if (lacking == 0) return kernel;
        declined = reason(lacking);
        // The stand-in keeps the size of a block, so that a plan does not depend on formats or alignment.
        return choose_mma_kernel(p, kernel.rows);
      }
      declined = "no wgmma kernel has these widths of keys and values";
    }
  }
  return choose_mma_kernel(p, rows);
}

int shared_bytes(const Kernel& kernel, int stages) { return kernel.fixed_bytes + stages * kernel.stage_bytes; }

// As many blocks to a multiprocessor as the kernel wants, and then as many stages as fit.
void fit_to_card(const Gpu& gpu, const Kernel& kernel, Launch& launch) {
  const int blocks = min_of(kernel.most_blocks, gpu.blocks_that_fit(shared_bytes(kernel, kernel.least_stages)));
  launch.stages = kernel.most_stages;
  while (gpu.blocks_that_fit(shared_bytes(kernel, launch.stages)) < blocks) --launch.stages;
  launch.schedule.workers = blocks * gpu.multiprocessors();
}

void cut_into_blocks(const AttentionProblem& p, int block_rows, Schedule& schedule) {
  schedule.block_rows = block_rows;
  schedule.group = p.group();
  schedule.token_blocks = p.tokens_share_keys() ? 0 : ceil_div(p.group(), block_rows);
  schedule.section = p.kv_heads % 8 == 0 ? 8 : p.kv_heads;
  schedule.by_block_rows = Divisor(block_rows);
  schedule.by_group = Divisor(max_of(schedule.group, 1));
  schedule.by_token_blocks = Divisor(max_of(schedule.token_blocks, 1));
  schedule.by_section = Divisor(schedule.section);
}

// The splits for a batch of equal requests.
int choose_splits(const Schedule& schedule, const RequestLoad& load) {
  int best = 1;
  float least_steps = kInfinity;
  for (int candidate = 0; candidate < kChunkCandidates; ++candidate) {
    const int chunk = candidate_chunk(candidate, static_cast<float>(load.items) * load.mean, schedule.workers);
    Estimate estimate;
    estimate.add(load, chunk);
    if (estimate.steps(schedule) < least_steps) {
      least_steps = estimate.steps(schedule);
      best = load.splits(chunk);
    }
  }
  return best;
}

// One call, from the choice of kernel to its launches.
class Dispatch {
 public:
  Dispatch(const CudaCall& call, const AttentionProblem& problem)
      : call_(call),
        gpu_(call),
        p_(problem),
        launch_(describe_access(problem)),
        kernel_(choose_kernel(gpu_, launch_, declined_)) {
    fit_to_card(gpu_, kernel_, launch_);
    choose_schedule();
    const size_t partial_rows = static_cast<size_t>(launch_.schedule.max_partials) * kernel_.rows;
    partial_values_ = layout_.add<float>(partial_rows * launch_.partial_width);
    partial_totals_ = layout_.add<PartialTotal>(partial_rows);
    own_plan_ = layout_.add<PlanEntry>(planned_ ? p_.queries.requests + size_t{1} : 0);
    clean_queries_ = layout_.add<char>(queries_are_clean(p_) ? 0 : clean_query_bytes(p_));
  }

  CallInfo info() const {
    char name[64];
    snprintf(name, sizeof name, "%s%s", kernel_.name, loads_elements(launch_) ? "_unaligned" : "");
    return {gpu_.kernel_name(name), layout_.bytes(), plan_size(), declined_};
  }

  void fill_plan() const {
    check_plan_size();
    launch_planner(gpu_, launch_, reinterpret_cast<PlanEntry*>(p_.plan));
  }

  void run() {
    check_plan_size();
    if (p_.queries.total() == 0) return;
    char* workspace = gpu_.workspace(layout_);
    launch_.partial_values = partial_values_.in(workspace);
    launch_.partial_totals = partial_totals_.in(workspace);
    if (planned_) use_plan(own_plan_.in(workspace));
    if (!queries_are_clean(p_)) launch_clean_queries(gpu_, launch_.problem, clean_queries_.in(workspace));

    // With a block to an item the card balances uneven ones itself. Blocks loop over any further units.
    const Schedule& schedule = launch_.schedule;
    int64_t blocks = planned_ ? clamp_to<int64_t>(schedule.workers, items_, schedule.units) : schedule.units;
    if (kernel_.persistent && (!planned_ || lengths_are_known(p_))) blocks = min_of<int64_t>(blocks, schedule.workers);
    gpu_.launch(kernel_.entry, {dim3(blocks), kernel_.threads, shared_bytes(kernel_, launch_.stages), true}, launch_);
    if (schedule.max_partials > 0 || p_.queries.offsets || p_.queries.lens) launch_merge(gpu_, launch_, items_);
  }

 private:
  int64_t plan_size() const { return (int64_t{p_.queries.requests} + 1) * (sizeof(PlanEntry) / sizeof(int32_t)); }

  // A plan costs a launch, or at least a search, so it is used only where the shapes do not tell enough.
  void choose_schedule() {
    Schedule& schedule = launch_.schedule;
    const Tokens& queries = p_.queries;
    const bool ragged = queries.offsets && queries.requests > 1;
    if (const int64_t rows = int64_t{queries.extent} * p_.group(); rows > kMaxLength)
      call_.fail("q", "has ", rows, " rows for one KV head, but the limit is ", kMaxLength);
    cut_into_blocks(p_, kernel_.rows, schedule);
    int64_t blocks = schedule.blocks_for(queries.extent);
    if (ragged && p_.tokens_share_keys())
      blocks += (queries.requests - 1) * int64_t{kernel_.rows - 1} / kernel_.rows + 1;
    items_ = blocks * p_.kv_heads * (ragged ? 1 : queries.requests);
    if (items_ > kMaxLength) call_.fail("q", "has ", items_, " blocks of rows, but the limit is ", kMaxLength);

    const int steps = most_steps(p_);
    const bool may_split = !p_.batch_invariant && steps > 1;
    if (may_split)
      schedule.max_partials =
          static_cast<int>(min_of<int64_t>(int64_t{kMaxSplitWaves} * schedule.workers, items_ * steps));
    planned_ = ragged || (may_split && queries.requests > 1 && !lengths_are_known(p_));
    schedule.units = static_cast<int>(items_) + schedule.max_partials;
    if (planned_) return;
    schedule.blocks = static_cast<int>(blocks);
    schedule.splits = choose_splits(schedule, {static_cast<int>(items_), steps, static_cast<float>(steps)});
    schedule.max_partials = schedule.splits > 1 ? static_cast<int>(items_) * schedule.splits : 0;
    schedule.units = static_cast<int>(items_) * schedule.splits;
    const int request_items = max_of(schedule.blocks * p_.kv_heads, 1);
    schedule.by_request_items = Divisor(request_items);
    schedule.by_request_units = Divisor(request_items * schedule.splits);
  }

  void check_plan_size() const {
    if (p_.plan_size >= 0 && p_.plan_size < plan_size()) {
      call_.fail("plan", "has ", p_.plan_size, " elements, but this call needs ", plan_size());
    }
  }

  void use_plan(PlanEntry* own) {
    const auto* given = reinterpret_cast<const PlanEntry*>(p_.plan);
    if (!given || call_.context.check_values) launch_planner(gpu_, launch_, own);
    if (given && call_.context.check_values && copy_of(given) != copy_of(own)) {
      call_.fail("plan", "was made for other lengths, shapes or options");
    }
    launch_.schedule.plan = given ? given : own;
  }

  std::vector<int32_t> copy_of(const PlanEntry* plan) const {
    std::vector<int32_t> copy(plan_size());
    copy_to_host(call_, copy.data(), plan, copy.size() * sizeof(int32_t));
    return copy;
  }

  const CudaCall& call_;
  Gpu gpu_;
  const AttentionProblem& p_;
  Launch launch_;
  std::string_view declined_;
  const Kernel& kernel_;
  int64_t items_ = 0;  // at most
  bool planned_ = false;
  WorkspaceLayout layout_;
  Region<float> partial_values_;
  Region<PartialTotal> partial_totals_;
  Region<PlanEntry> own_plan_;
  Region<char> clean_queries_;
};

}  // namespace
}  // namespace attnkit::cuda

namespace attnkit {

CallInfo run(const CudaCall& call, const AttentionProblem& problem) {
  if (problem.compute_type == DType::kFloat32) {
    call.fail("q", "has type float32, which attention takes only on the CPU; on CUDA use float16 or bfloat16");
  }
  cuda::Dispatch dispatch(call, problem);
  if (call.context.stage == Stage::kPlan) dispatch.fill_plan();
  if (call.context.stage == Stage::kRun) dispatch.run();
  return dispatch.info();
}

}  // namespace attnkit
