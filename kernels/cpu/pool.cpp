// The thread pool. It is written on pthreads because std::thread would tie the library to the
// compiler's libstdc++, and Python may already have loaded an older one.
#include "cpu/pool.h"

#include "cpu/memory.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>

namespace amp {
namespace {

// Long enough to bridge the Python between two ops, since a wake-up costs more than most ops do.
constexpr int64_t kSpinNanoseconds = 200'000;

// Each thread starts on its own run of tasks, and so meets in its cache what it wrote in the last
// op. When that is done it helps with the others'.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER;  // held by the caller whose job is running
pthread_t workers[kMaxThreads];
int started = 1;  // thread 0 is the caller
Share shares[kMaxThreads];
int share_count;

alignas(64) std::atomic<uint64_t> announcements;
std::atomic<const Job*> open_job;
std::atomic<bool> stopping;
alignas(64) std::atomic<int> helping;

pthread_mutex_t bed = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t bell = PTHREAD_COND_INITIALIZER;
std::atomic<int> sleeping;

int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

// Polls for a few microseconds, and then yields in case the awaited thread needs this core.
template <class Condition>
bool poll(Condition holds) {
  for (int i = 0; i < 256; ++i) {
    if (holds()) return true;
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  sched_yield();
  return false;
}

void announce() {
  ++announcements;
  if (sleeping == 0) return;
  pthread_mutex_lock(&bed);
  pthread_cond_broadcast(&bell);
  pthread_mutex_unlock(&bed);
}

void await_announcement(uint64_t seen) {
  const auto announced = [&] { return announcements != seen; };
  for (const int64_t deadline = nanoseconds() + kSpinNanoseconds; nanoseconds() < deadline;) {
    if (poll(announced)) return;
  }
  pthread_mutex_lock(&bed);
  ++sleeping;
  while (!announced()) pthread_cond_wait(&bell, &bed);
  --sleeping;
  pthread_mutex_unlock(&bed);
}

void drain(const Job& job, int thread) {
  for (int i = 0; i < share_count; ++i) {
    Share& share = shares[(thread + i) % share_count];
    for (int64_t task; share.next < share.end && (task = share.next++) < share.end;) {
      job.run(job.body, task, thread);
    }
  }
}

void* work(void* index) {
  const int thread = int(reinterpret_cast<intptr_t>(index));
  for (;;) {
    const uint64_t seen = announcements;
    if (stopping) return nullptr;
    // Counted before the job is read, so that its caller cannot return while we hold it.
    ++helping;
    if (const Job* job = open_job; job && thread < share_count) drain(*job, thread);
    --helping;
    await_announcement(seen);
  }
}

// If the system refuses a thread, those that exist take over its share.
void start_workers(int threads) {
  for (; started < threads; ++started) {
    void* index = reinterpret_cast<void*>(intptr_t{started});
    if (pthread_create(&workers[started], nullptr, work, index) != 0) return;
  }
}

void execute(const Job& job) {
  const int threads = int(min(pool.threads, job.tasks));
  // A caller that finds the pool taken works alone: the cores are busy anyway.
  if (threads < 2 || pthread_mutex_trylock(&owner) != 0) {
    for (int64_t task = 0; task < job.tasks; ++task) job.run(job.body, task, 0);
    return;
  }
  start_workers(threads);
  share_count = threads;
  for (int i = 0; i < threads; ++i) {
    shares[i].next.store(job.tasks * i / threads, std::memory_order_relaxed);
    shares[i].end = job.tasks * (i + 1) / threads;
  }
  open_job = &job;
  announce();
  drain(job, 0);
  open_job = nullptr;  // a worker that wakes late is not waited for
  while (!poll([] { return helping == 0; })) {
  }
  pthread_mutex_unlock(&owner);
}

// Threads do not survive a fork, so they end before it. Both sides start new ones on demand.
void before_fork() {
  pthread_mutex_lock(&owner);
  stopping = true;
  announce();
  while (started > 1) pthread_join(workers[--started], nullptr);
  stopping = false;
}

void after_fork() { pthread_mutex_unlock(&owner); }

}  // namespace

AMP_EXPORT const Pool* amp_start_pool(int64_t threads) {
  if (!pool.execute) pthread_atfork(before_fork, after_fork, after_fork);
  pool = {int(min(threads, kMaxThreads)), execute, memory::acquire, memory::release};
  return &pool;
}

}  // namespace amp
