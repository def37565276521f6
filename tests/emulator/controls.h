// What tests can ask of the emulator.
#pragma once

#include <functional>
#include <string>

namespace emulator {

// Whether the Python binding takes host arrays for memory of cuda:0. Without it they go to the CPU's kernels.
inline bool host_is_gpu = true;

// Like a CUDA graph: between these two, work is recorded and not done, and waiting for it is an error.
void begin_capture();
void end_capture();
// Does the work that was recorded last. Returns what went wrong, or nothing.
std::string replay();
// That work, to keep. The function returns whether all went well.
std::function<bool()> captured();

// The next launch never returns.
void plant_hang();
// The next launch fails, and as on a card so does all that the process asks of the GPU after it.
void plant_fault();

}  // namespace emulator
