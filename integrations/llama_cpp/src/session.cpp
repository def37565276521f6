#include "session.h"

#include <cstdio>
#include <cstring>

#include "attention.h"
#include "attnkit/error.h"
#include "ggml-cpp.h"
#include "indexer.h"

namespace attnkit::plugin {

Session::Session(bool logs) : indexer_(indexer_operator()) {
  alignas(GGML_MEM_ALIGN) char memory[4 * sizeof(ggml_tensor)];
  const ggml_context_ptr context(ggml_init({sizeof memory, memory, true}));
  custom_ = *ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, enter, GGML_N_TASKS_MAX, nullptr);
  custom_.flags = GGML_TENSOR_FLAG_COMPUTE;
  if (logs) log_.emplace();
}

ggml_status Session::compute(Compute stock, ggml_backend_t backend, ggml_cgraph* graph) {
  if (aside_) return stock(backend, graph);
  const Graph nodes(graph);
  try {
    choose(nodes);
  } catch (const std::exception&) {  // no memory, perhaps, and ggml may still manage
    stand_ins_.clear();
  }

  struct Restorer {  // ggml's own allocations may throw
    const Graph& nodes;
    std::deque<StandIn>& stand_ins;
    ~Restorer() {
      for (const StandIn& stand_in : stand_ins) nodes[stand_in.index] = stand_in.original;
      stand_ins.clear();
    }
  } restorer{nodes, stand_ins_};
  for (StandIn& stand_in : stand_ins_) nodes[stand_in.index] = &stand_in.custom;
  status_ = GGML_STATUS_SUCCESS;
  const ggml_status status = stock(backend, graph);
  return status_ == GGML_STATUS_SUCCESS ? status : status_;
}

void Session::choose(const Graph& graph) {
  plans_.clear();
  for (int index = 0; index < graph.size(); ++index) {
    const ggml_tensor& node = *graph[index];
    if (!Graph::is_computed(node)) continue;
    if (node.op == GGML_OP_FLASH_ATTN_EXT || node.op == indexer_) {
      judge(graph, index);
    } else if (node.view_src && !Graph::is_view(node)) {
      plans_.forget(*node.view_src);
    }
  }
}

void Session::judge(const Graph& graph, int index) {
  const ggml_tensor& node = *graph[index];
  try {
    Verdict verdict = node.op == indexer_ ? judge_indexer(graph, index) : judge_attention(graph, index, plans_);
    if (log_) log_->add(node, verdict.step != nullptr, verdict.note);
    if (verdict.step) stand_in(graph, index, std::move(verdict.step));
    if (verdict.partner >= 0) stand_in(graph, verdict.partner, std::move(verdict.partner_step));
  } catch (const ArgumentError& error) {
    if (log_) log_->add(node, false, error.what());
  }
}

void Session::stand_in(const Graph& graph, int index, std::unique_ptr<Step> step) {
  StandIn& added = stand_ins_.emplace_back();
  added.custom = custom_;
  added.custom.data = &added;
  if (!step) added.custom.op = GGML_OP_NONE;
  added.original = graph[index];
  added.index = index;
  added.step = std::move(step);
  added.session = this;
}

void Session::enter(ggml_tensor* custom, int thread, int threads, void*) {
  auto& stand_in = *static_cast<StandIn*>(custom->data);
  if (thread != 0) return stand_in.team.serve();
  stand_in.team.lead(threads);
  stand_in.session->run(stand_in);
  stand_in.team.dismiss();
}

void Session::run(StandIn& stand_in) {
  if (status_ == GGML_STATUS_SUCCESS) {
    try {
      const auto workspace = [this](size_t bytes) { return workspace_.reserve(bytes); };
      stand_in.step->run({{.executor = &stand_in.team, .allocate = workspace}, scratch_});
      ++steps_run_;
      return;
    } catch (const std::bad_alloc&) {
      status_ = GGML_STATUS_ALLOC_FAILED;
    } catch (const std::exception& error) {
      fprintf(stderr, "attnkit: %s\n", error.what());
      status_ = GGML_STATUS_FAILED;
    }
  }
  // The graph runs to its end before the failure is reported, and ggml aborts on an index that is out of range.
  memset(stand_in.original->data, 0, ggml_nbytes(stand_in.original));
}

}  // namespace attnkit::plugin
