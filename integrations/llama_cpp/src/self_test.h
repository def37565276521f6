#pragma once

namespace attnkit::plugin {

// Computes a small graph with ggml's own kernels and with attnkit's, to catch a node whose meaning has changed.
bool agrees_with_ggml();

}  // namespace attnkit::plugin
