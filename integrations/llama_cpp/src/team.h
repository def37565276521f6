#pragma once

#include <atomic>
#include <thread>

#include "attnkit/context.h"

namespace attnkit::plugin {

// ggml enters a node on all its threads at once. The first calls attnkit with this executor, and the others serve it.
// Each task has a ticket, which any thread may claim, so a thread that comes late holds up nobody.
class alignas(64) Team final : public Executor {
 public:
  // For the first thread.
  void lead(int threads) { threads_ = threads; }
  void dismiss() { dismissed_.store(true, std::memory_order_release); }

  // For the others. Returns once they are dismissed.
  void serve() {
    work_until([&] { return dismissed_.load(std::memory_order_acquire); });
  }

  int threads() const override { return threads_; }

  void run(int workers, const std::function<void(int)>& task) override {
    task_ = &task;
    first_ticket_ = issued_.load(std::memory_order_relaxed);
    const int end = first_ticket_ + workers;
    issued_.store(end, std::memory_order_release);
    work_until([&] { return finished_.load(std::memory_order_acquire) == end; });
  }

 private:
  template <class Condition>
  void work_until(const Condition& done) {
    for (int64_t idle = 0; !done();) {
      int ticket = claimed_.load(std::memory_order_relaxed);
      if (ticket < issued_.load(std::memory_order_acquire) && claimed_.compare_exchange_weak(ticket, ticket + 1)) {
        // While a ticket is held, `run` cannot return, so its task stays.
        (*task_)(ticket - first_ticket_);
        finished_.fetch_add(1, std::memory_order_release);
        idle = 0;
      } else {
        wait(++idle);
      }
    }
  }

  // With more threads than cores, the thread that is waited for may need this core.
  static void wait(int64_t idle) {
    constexpr int kSpins = 1024;
    if (idle > kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  int threads_ = 1;
  const std::function<void(int)>* task_ = nullptr;
  int first_ticket_ = 0;
  std::atomic<int> issued_ = 0, claimed_ = 0, finished_ = 0;
  std::atomic<bool> dismissed_ = false;
};

}  // namespace attnkit::plugin
