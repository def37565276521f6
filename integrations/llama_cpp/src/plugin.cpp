// What ggml calls when it loads the library that GGML_BACKEND_PATH names.
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "attnkit/context.h"
#include "host.h"
#include "self_test.h"

namespace attnkit::plugin {
namespace {

ggml_backend_reg_t refuse(const char* reason) {
  fprintf(stderr, "attnkit: inactive in ggml %s, as %s. Build the plug-in against this llama.cpp.\n", ggml_version(),
          reason);
  return nullptr;
}

ggml_backend_reg_t activate() try {
  if (const char* reason = host::mismatch()) return refuse(reason);
  const std::string kernels = devices().at(0).kernel_sets.at(0);
  if (!agrees_with_ggml()) return refuse("its results differ");
  const char* log = getenv("ATTNKIT_LLAMA_LOG");
  host::wrap_cpu_device(log && log != std::string_view() && log != std::string_view("0"));
  fprintf(stderr, "attnkit: active in ggml %s, with %s kernels\n", ggml_version(), kernels.c_str());
  return host::registry();
} catch (const std::exception& error) {
  fprintf(stderr, "attnkit: inactive: %s\n", error.what());
  return nullptr;
}

}  // namespace
}  // namespace attnkit::plugin

// Tools may load their back ends more than once.
extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg* const registry = attnkit::plugin::activate();
  return registry;
}
