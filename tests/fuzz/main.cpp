// The libFuzzer target. The first byte picks an operator, and the rest make its call.
#include "trial.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace attnkit::fuzz;
  if (size == 0) return 0;
  SerialExecutor executor;
  Trial trial({data + 1, size - 1}, executor);
  // A Fault is left uncaught, so that the report shows where it was found.
  try {
    operators()[data[0] % operators().size()].fuzz(trial);
  } catch (const TooLarge&) {
    return -1;  // keeps the input out of the corpus
  }
  return 0;
}
