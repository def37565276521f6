// The steps for LIGHTNING_INDEXER, which scores every key for DeepSeek's sparse attention and its relatives.
#pragma once

#include "graph.h"
#include "step.h"

// Not every ggml has it.
extern "C" [[gnu::weak, gnu::visibility("default")]] ggml_tensor* ggml_lightning_indexer(ggml_context*, ggml_tensor* q,
                                                                                         ggml_tensor* k,
                                                                                         ggml_tensor* weights,
                                                                                         ggml_tensor* mask);

namespace attnkit::plugin {

// Its number in the running ggml, or -1.
int indexer_operator();

// Throws ArgumentError if attnkit would refuse the call.
Verdict judge_indexer(const Graph& graph, int index);

}  // namespace attnkit::plugin
