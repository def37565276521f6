#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace attnkit::python {

// Reads aligned GPU memory as fast as it can, on the default stream. A tail of under 16 KiB is left out.
cudaError_t read_gpu_memory(void* memory, size_t bytes);

}  // namespace attnkit::python
