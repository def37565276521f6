// Cooperative threads of execution. A kernel switches once per lane per warp instruction, so a switch must cost
// nanoseconds: swapcontext, which makes a system call, serves only the processors that have no code here.
#pragma once

#include <ucontext.h>

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // Stands for whoever first switches away from it.
  Fiber() = default;
  // Has a stack of its own, on which it calls `entry`. That must call Fiber::started() first, and never return.
  explicit Fiber(void (*entry)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Leaves this fiber, which must be the running one. Returns when another switches back.
  void switch_to(Fiber& next);
  static void started();

 private:
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
  char* mapping_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace emulator
