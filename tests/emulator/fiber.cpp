#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <new>

#ifdef __x86_64__
// Saves the callee-saved registers and the stack pointer in *from, and resumes the stack `to`.
extern "C" void emulator_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .type emulator_switch_stacks, @function
emulator_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
#endif

namespace emulator {
namespace {

constexpr size_t kGuardBytes = 64 << 10;
constexpr size_t kStackBytes = 512 << 10;

[[maybe_unused]] Fiber* departed = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : stack_bytes_(kStackBytes) {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<char*>(mapping);
  char* stack = mapping_ + kGuardBytes;
  if (mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  stack_ = stack;
#ifdef __x86_64__
  // Stacks that all began at one offset in a page would evict each other from the same few cache sets.
  static size_t created = 0;
  void** top = reinterpret_cast<void**>(stack + kStackBytes - created++ % 32 * 320);
  top[-2] = reinterpret_cast<void*>(entry);  // below a null return address, and above six registers
  stack_pointer_ = top - 8;
#else
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack, .ss_size = kStackBytes};
  makecontext(&context_, entry, 0);
#endif
}

Fiber::~Fiber() {
  if (!mapping_) return;
  ASAN_UNPOISON_MEMORY_REGION(stack_, stack_bytes_);  // of frames that never returned
  munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack = nullptr;
  departed = this;
  __sanitizer_start_switch_fiber(&fake_stack, next.stack_, next.stack_bytes_);
#endif
#ifdef __x86_64__
  emulator_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, &departed->stack_, &departed->stack_bytes_);
#endif
}

void Fiber::started() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &departed->stack_, &departed->stack_bytes_);
#endif
}

}  // namespace emulator
