#include "cpu/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu/pool.h"

namespace amp::memory {
namespace {

constexpr size_t kHugePage = 2 << 20;

// Stands before each block. Idle blocks form a ring, in the order of their release.
struct alignas(64) Header {
  size_t capacity;
  Header* older;
  Header* newer;
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Header ring = {0, &ring, &ring};  // ring.older is the newest block, and ring.newer the oldest
size_t idle_bytes, idle_limit;

void lock() { pthread_mutex_lock(&mutex); }
void unlock() { pthread_mutex_unlock(&mutex); }

Header* header_of(void* block) { return static_cast<Header*>(block) - 1; }

// Rounds up to one of eight sizes per doubling, so that arrays of similar size share blocks.
size_t capacity_for(size_t bytes) {
  size_t step = 64;
  while (step * 16 < bytes) step *= 2;
  return (bytes + step - 1) / step * step;
}

Header* take(Header* header) {
  header->older->newer = header->newer;
  header->newer->older = header->older;
  idle_bytes -= header->capacity;
  return header;
}

void trim(size_t limit) {
  while (idle_bytes > limit) free(take(ring.newer));
}

// Takes the newest idle block that fits, which is the likeliest to be in a cache still.
Header* reuse(size_t capacity) {
  lock();
  Header* header = ring.older;
  while (header != &ring && header->capacity != capacity) header = header->older;
  header = header == &ring ? nullptr : take(header);
  unlock();
  return header;
}

Header* allocate(size_t capacity) {
  const bool huge = capacity >= kHugePage;
  void* start;
  if (posix_memalign(&start, huge ? kHugePage : alignof(Header), sizeof(Header) + capacity)) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (huge) madvise(start, capacity, MADV_HUGEPAGE);
#endif
  Header* header = static_cast<Header*>(start);
  header->capacity = capacity;
  return header;
}

}  // namespace

void* acquire(size_t bytes) {
  if (bytes > SIZE_MAX / 4) return nullptr;
  const size_t capacity = capacity_for(bytes);
  Header* header = capacity >= kLarge ? reuse(capacity) : nullptr;
  if (!header) header = allocate(capacity);
  if (!header) {
    lock();
    trim(0);
    unlock();
    header = allocate(capacity);
  }
  return header ? header + 1 : nullptr;
}

void release(void* block) {
  if (!block) return;
  Header* header = header_of(block);
  if (header->capacity < kLarge || header->capacity > idle_limit) return free(header);
  lock();
  header->older = ring.older;
  header->newer = &ring;
  ring.older = ring.older->newer = header;
  idle_bytes += header->capacity;
  trim(idle_limit);
  unlock();
}

void* resize(void* block, size_t bytes) {
  void* resized = acquire(bytes);
  if (resized && block) {
    memcpy(resized, block, min(bytes, header_of(block)->capacity));
    release(block);
  }
  return resized;
}

AMP_EXPORT void amp_start_memory(int64_t limit) {
  static bool started = false;
  if (!started) pthread_atfork(lock, unlock, unlock);
  started = true;
  lock();
  trim(idle_limit = limit);
  unlock();
}

AMP_EXPORT int64_t amp_idle_bytes() { return idle_bytes; }

}  // namespace amp::memory
