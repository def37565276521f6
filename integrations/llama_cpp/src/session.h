#pragma once

#include <deque>
#include <optional>

#include "ggml-backend.h"
#include "graph.h"
#include "log.h"
#include "mask_plans.h"
#include "step.h"
#include "team.h"

namespace attnkit::plugin {

// The plug-in's side of one CPU back end. Sessions share nothing, so each may compute on a thread of its own.
//
// For the length of one computation, the graph's list names custom nodes in place of those that attnkit takes. ggml
// runs them like any other, on its own threads, and the model's own nodes are never written to.
class Session {
 public:
  using Compute = ggml_status (*)(ggml_backend_t, ggml_cgraph*);

  explicit Session(bool logs);

  ggml_status compute(Compute stock, ggml_backend_t backend, ggml_cgraph* graph);

  // Leaves every node to ggml.
  void stand_aside(bool aside) { aside_ = aside; }
  int64_t steps_run() const { return steps_run_; }

 private:
  struct StandIn {
    Team team;
    ggml_tensor custom;
    ggml_tensor* original;  // which takes turns with `custom` in the graph
    int index;
    std::unique_ptr<Step> step;
    Session* session;
  };

  void choose(const Graph& graph);
  void judge(const Graph& graph, int index);
  void stand_in(const Graph& graph, int index, std::unique_ptr<Step> step);
  static void enter(ggml_tensor* custom, int thread, int threads, void*);
  void run(StandIn& stand_in);

  ggml_tensor custom_;
  int indexer_;
  std::deque<StandIn> stand_ins_;
  MaskPlans plans_;
  Buffer workspace_, scratch_;
  std::optional<Log> log_;
  ggml_status status_ = GGML_STATUS_SUCCESS;
  bool aside_ = false;
  int64_t steps_run_ = 0;
};

}  // namespace attnkit::plugin
