// The steps for FLASH_ATTN_EXT. Making one throws ArgumentError if attnkit would refuse its call.
#pragma once

#include "attention_node.h"
#include "graph.h"
#include "mask_plans.h"
#include "step.h"

namespace attnkit::plugin {

Verdict judge_attention(const Graph& graph, int index, MaskPlans& plans);

// DeepSeek-V4 copies its window and its whole compressed cache into one tensor before each attention. If the node's
// keys are such a copy, and leaving it out changes nothing else, returns the index of the node that makes it; or -1.
int find_needless_join(const Graph& graph, int index);
// Attends to the two sources of that copy.
std::unique_ptr<Step> attend_to_halves(const AttentionNode& node);

// For the cache types that only ggml can decode.
bool is_widened(ggml_type type);
std::unique_ptr<Step> attend_widened(const AttentionNode& node);

}  // namespace attnkit::plugin
