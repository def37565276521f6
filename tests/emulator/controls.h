// What tests can ask of the emulator.
#pragma once

#include <string>

namespace emulator {

// Whether the Python binding takes host arrays for memory of cuda:0. Without it they go to the CPU's kernels.
inline bool host_is_gpu = true;

// Like a CUDA graph: between these two, work is recorded and not done, and waiting for it is an error.
void begin_capture();
void end_capture();
// Does the work that was recorded last. Returns what went wrong, or nothing.
std::string replay();

}  // namespace emulator
