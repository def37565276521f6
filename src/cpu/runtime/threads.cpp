#include "cpu/runtime/threads.h"

#include <omp.h>
#include <pthread.h>

#include <fstream>
#include <thread>

namespace attnkit::cpu {
namespace {

// Linux marks a process that was forked and has not called exec, in the ninth field of this file.
bool born_by_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// A forked child inherits OpenMP's record of its pool but not the threads, and would wait for them for ever. The fork
// may also have come before this library was loaded.
bool forked = (pthread_atfork(nullptr, nullptr, [] { forked = true; }), born_by_fork());

void run_on_new_threads(int workers, void (*task)(const void*, int), const void* state) {
  std::vector<std::thread> threads;
  int worker = 1;
  try {
    for (; worker < workers; ++worker) threads.emplace_back(task, state, worker);
  } catch (const std::exception&) {  // no more threads to be had
    for (; worker < workers; ++worker) task(state, worker);
  }
  task(state, 0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int thread_count(const CpuCall& call) {
  // OpenMP aborts the process when it cannot start a thread.
  constexpr int kMaxThreads = 1024;
  const Context& context = call.context;
  const int pool = context.executor ? max_of(context.executor->threads(), 1) : omp_get_max_threads();
  return context.threads == 0 ? pool : min_of(context.threads, context.executor ? pool : kMaxThreads);
}

void run_workers(const CpuCall& call, int workers, void (*task)(const void*, int), const void* state) {
  if (workers <= 1) {
    if (workers == 1) task(state, 0);
  } else if (call.context.executor) {
    call.context.executor->run(workers, [task, state](int worker) { task(state, worker); });
  } else if (forked) {
    run_on_new_threads(workers, task, state);
  } else {
    // The team keeps one size from call to call: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(thread_count(call))
    for (int worker = 0; worker < workers; ++worker) task(state, worker);
  }
}

}  // namespace attnkit::cpu
