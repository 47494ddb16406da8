// The one thread pool and its scratch memory, as every library sees them. The core library
// implements them, and the loader hands them to the others through `amp_attach`.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define AMP_EXPORT extern "C" __attribute__((visibility("default")))

namespace amp {

constexpr int kMaxThreads = 256;

struct Job {
  int64_t tasks;
  void (*run)(const void* body, int64_t task, int thread);
  const void* body;
};

struct Pool {
  int threads;
  void (*execute)(const Job&);
  void* (*acquire)(size_t bytes);
  void (*release)(void* block);
};

inline Pool pool;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t step) { return ceil_div(a, step) * step; }
constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

// Calls body(task, thread) for each task in [0, tasks), and returns when all are done.
// `thread` is below both `tasks` and pool.threads, and no two tasks hold it at once, so it can
// index scratch memory. Which thread gets a task varies: a result must depend on `task` alone.
template <class Body>
void parallel_for(int64_t tasks, const Body& body) {
  const auto run = [](const void* erased, int64_t task, int thread) {
    (*static_cast<const Body*>(erased))(task, thread);
  };
  pool.execute({tasks, run, &body});
}

// Calls body(begin, end, thread) on [0, count) in pieces of `grain`.
template <class Body>
void parallel_ranges(int64_t count, int64_t grain, const Body& body) {
  parallel_for(ceil_div(count, grain), [&](int64_t task, int thread) {
    body(task * grain, min(count, (task + 1) * grain), thread);
  });
}

}  // namespace amp

// Weak, because each file that includes this header defines it.
AMP_EXPORT __attribute__((weak)) void amp_attach(const amp::Pool* pool) { amp::pool = *pool; }
