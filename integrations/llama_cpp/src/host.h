// All that the plug-in knows of ggml's private structures. Other files use only ggml's public headers.
#pragma once

#include "ggml-backend.h"

namespace attnkit::plugin {

class Session;

namespace host {

// What differs between the running ggml and the headers that this was built with, or null. It changes nothing, and
// must pass before anything else is used.
const char* mismatch();

// Sends one CPU back end's graphs through a session, which lasts until the back end is freed.
Session& wrap(ggml_backend_t backend, bool logs);

// Does so for every CPU back end that is made from now on.
void wrap_cpu_device(bool logs);

// What ggml's loader expects. It has no devices: with one, llama.cpp would split its graph at every layer, and
// `-fa auto` would turn flash attention off.
ggml_backend_reg_t registry();

// How many operands name a tensor in the whole graph, of which `graph` may be one back end's part. 0 if unknown.
int use_count(const ggml_cgraph* graph, const ggml_tensor* tensor);

}  // namespace host
}  // namespace attnkit::plugin
