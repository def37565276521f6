// What `attnkit bench` and `attnkit verify` need beyond the library: probes of a machine's ceilings, and enough of the
// CUDA runtime to work without torch. It is the private submodule attnkit._native.bench.
#pragma once

#include <nanobind/nanobind.h>

namespace attnkit::python {

void bind_cpu_probes(nanobind::module_& module);
void bind_gpu_runtime(nanobind::module_& module);

inline void bind_bench(nanobind::module_ module) {
  bind_cpu_probes(module);
#ifdef ATTNKIT_BENCH_CUDA_LIBRARIES
  bind_gpu_runtime(module);
#endif
}

}  // namespace attnkit::python
