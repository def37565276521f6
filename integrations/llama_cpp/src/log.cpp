#include "log.h"

#include <cinttypes>
#include <cstdio>
#include <sstream>

namespace attnkit::plugin {

Log::~Log() {
  for (const auto& [line, count] : counts_) fprintf(stderr, "attnkit: %" PRId64 " times %s\n", count, line.c_str());
}

// Lengths are left out, so that a model has only a few kinds.
void Log::add(const ggml_tensor& node, bool taken, std::string_view note) {
  const ggml_tensor &q = *node.src[0], &k = *node.src[1], &v = *node.src[2];
  std::ostringstream line;
  line << (taken ? "took " : "declined ") << ggml_op_name(node.op) << " (";
  if (node.op == GGML_OP_FLASH_ATTN_EXT) {
    line << q.ne[2] << '/' << k.ne[2] << " heads of " << k.ne[0] << '/' << v.ne[0] << ", " << ggml_type_name(k.type)
         << '/' << ggml_type_name(v.type);
  } else {
    line << q.ne[1] << " heads of " << k.ne[0] << ", " << ggml_type_name(k.type);
  }
  line << "): " << note;
  if (++counts_[line.str()] == 1) fprintf(stderr, "attnkit: %s\n", line.str().c_str());
}

}  // namespace attnkit::plugin
