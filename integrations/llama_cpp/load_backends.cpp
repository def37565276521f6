// Linked into the pinned llama.cpp's tools, so that they read GGML_BACKEND_PATH as its released binaries do.
#include <ggml-backend.h>

[[gnu::constructor]] static void load_backends() { ggml_backend_load_all(); }
