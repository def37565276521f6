// A step computes one of ggml's nodes with attnkit.
#pragma once

#include <algorithm>
#include <memory>

#include "attnkit/context.h"
#include "ggml.h"

namespace attnkit::plugin {

// Memory that is kept from graph to graph. It loses its contents when it grows.
class Buffer {
 public:
  template <class T = char>
  T* reserve(size_t count) {
    if (const size_t bytes = count * sizeof(T); bytes > size_) {
      *this = {};
      memory_ = std::make_unique_for_overwrite<char[]>(bytes);
      size_ = bytes;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  std::unique_ptr<char[]> memory_;
  size_t size_ = 0;
};

struct Resources {
  Context context;  // with ggml's threads and a workspace
  Buffer& scratch;  // the step's own
};

class Step {
 public:
  virtual ~Step() = default;
  virtual void run(const Resources& resources) = 0;
};

// What becomes of a node. Without a step, ggml computes it.
struct Verdict {
  const char* note;  // how it is computed, or why it is declined
  std::unique_ptr<Step> step{};
  int partner = -1;                      // the index of a node that is fused with this one
  std::unique_ptr<Step> partner_step{};  // what runs in the partner's place, if anything
};

// Calls body(0) ... body(count - 1), which must not throw, on the context's threads.
template <class Body>
void parallel_for(const Context& context, int64_t count, const Body& body) {
  const auto workers = static_cast<int>(std::min<int64_t>(context.executor->threads(), count));
  const auto share = [&](int worker) {
    for (int64_t i = count * worker / workers; i < count * (worker + 1) / workers; ++i) body(i);
  };
  context.executor->run(workers, std::cref(share));
}

}  // namespace attnkit::plugin
