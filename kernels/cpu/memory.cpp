#include "cpu/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <new>

#include "cpu/pool.h"

namespace amp::memory {
namespace {

constexpr size_t kHugePage = 2 << 20;

// Stands before each block. Idle blocks form a ring, in the order of their release.
struct alignas(64) Header {
  size_t capacity;
  Header* older;
  Header* newer;
  void* mapping;  // null if the block is from malloc
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Header ring = {0, &ring, &ring};  // ring.older is the newest block, and ring.newer the oldest
size_t idle_bytes, live_bytes, most_live_bytes;
// If `may_reserve`, the limit on idle memory rises to what the compiled programs need.
size_t usual_limit, reserved_bytes;
bool may_reserve;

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

size_t idle_limit() { return may_reserve ? max(usual_limit, reserved_bytes) : usual_limit; }

size_t mapped_size(size_t capacity) { return sizeof(Header) + capacity + kHugePage; }

// A huge block is mapped by itself, since in malloc's heap its alignment would leave holes.
Header* map_huge(size_t capacity) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  void* mapping = mmap(nullptr, mapped_size(capacity), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* start = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(start, capacity, MADV_HUGEPAGE);
#endif
  return new (start) Header{capacity, nullptr, nullptr, mapping};
}

Header* allocate(size_t capacity) {
  if (Header* huge = capacity >= kHugePage ? map_huge(capacity) : nullptr) return huge;
  void* start;
  if (posix_memalign(&start, alignof(Header), sizeof(Header) + capacity)) return nullptr;
  return new (start) Header{capacity, nullptr, nullptr, nullptr};
}

void deallocate(Header* header) {
  if (!header->mapping) return free(header);
  munmap(header->mapping, mapped_size(header->capacity));
}

void trim(size_t limit) {
  while (idle_bytes > limit) deallocate(take(ring.newer));
}

// Takes the newest idle block that fits, which is the likeliest to be in a cache still. If none
// does, it makes room, so that reserved memory never raises the process's peak.
Header* reuse(size_t capacity) {
  lock();
  Header* header = ring.older;
  while (header != &ring && header->capacity != capacity) header = header->older;
  header = header == &ring ? nullptr : take(header);
  if (!header) {
    trim(max(usual_limit, most_live_bytes - min(most_live_bytes, live_bytes + capacity)));
  }
  unlock();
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
  if (header && capacity >= kLarge) {
    lock();
    most_live_bytes = max(most_live_bytes, live_bytes += capacity);
    unlock();
  }
  return header ? header + 1 : nullptr;
}

void release(void* block) {
  if (!block) return;
  Header* header = header_of(block);
  if (header->capacity < kLarge) return deallocate(header);
  lock();
  live_bytes -= header->capacity;
  const bool is_kept = header->capacity <= idle_limit();
  if (is_kept) {
    header->older = ring.older;
    header->newer = &ring;
    ring.older = ring.older->newer = header;
    idle_bytes += header->capacity;
    trim(idle_limit());
  }
  unlock();
  if (!is_kept) deallocate(header);
}

void* resize(void* block, size_t bytes) {
  void* resized = acquire(bytes);
  if (resized && block) {
    memcpy(resized, block, min(bytes, header_of(block)->capacity));
    release(block);
  }
  return resized;
}

AMP_EXPORT void amp_start_memory(int64_t limit, bool is_default) {
  static bool started = false;
  if (!started) pthread_atfork(lock, unlock, unlock);
  started = true;
  lock();
  usual_limit = limit;
  may_reserve = is_default;
  trim(idle_limit());
  unlock();
}

// Negative `bytes` end a reservation.
AMP_EXPORT void amp_reserve_memory(int64_t bytes) {
  lock();
  reserved_bytes += bytes;
  trim(idle_limit());
  unlock();
}

AMP_EXPORT int64_t amp_idle_bytes() { return idle_bytes; }

}  // namespace amp::memory
