// The way in through LD_PRELOAD. A llama.cpp that links its CPU back end, as a default build does, reads
// GGML_BACKEND_PATH in llama-bench alone. But every tool calls this function before it loads a model.
#include <dlfcn.h>
#include <ggml-backend.h>

namespace {

void load_self() {
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(load_self), &self)) ggml_backend_load(self.dli_fname);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void llama_backend_init() {
  reinterpret_cast<void (*)()>(dlsym(RTLD_NEXT, "llama_backend_init"))();
  load_self();
}
