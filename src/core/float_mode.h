// A host such as torch may have changed its threads' rounding, or have them flush subnormal numbers. Whatever computes
// on the host sets a mode of its own, so that a result depends on neither the caller nor the thread.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <pmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace attnkit {

// x86 processors take a hundred cycles over each subnormal operand or result, unless it may count as 0.
enum class Subnormals : uint8_t { kKept, kFlushed };

// While it lives, this thread rounds to nearest and traps nothing.
class FloatMode {
 public:
  explicit FloatMode(Subnormals subnormals = Subnormals::kKept) { set(subnormals == Subnormals::kFlushed); }
  ~FloatMode() { restore(); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  void set(bool flush) {
    saved_ = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | (flush ? _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON : 0));
  }
  void restore() const { _mm_setcsr(saved_); }
  unsigned saved_ = 0;
#elif defined(__aarch64__)
  // Arm computes with subnormal numbers at full speed, so it never flushes them.
  void set(bool /*flush*/) { asm volatile("mrs %0, fpcr\n msr fpcr, xzr" : "=r"(saved_) : : "memory"); }
  void restore() const { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
  uint64_t saved_ = 0;
#else
  void set(bool /*flush*/) {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  void restore() const { std::fesetenv(&saved_); }
  std::fenv_t saved_{};
#endif
};

}  // namespace attnkit
