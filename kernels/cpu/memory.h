// Large blocks of memory, kept for reuse: faulting in fresh pages costs more than filling them.
#pragma once

#include "cpu/pool.h"

namespace amp::memory {

// Below this size, malloc keeps and reuses memory by itself.
constexpr size_t kLarge = 32 << 10;

// Returns a block aligned to a cache line, or null.
void* acquire(size_t bytes);
void release(void* block);
void* resize(void* block, size_t bytes);

// A block that lasts as long as its scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t count) : data_(static_cast<T*>(pool.acquire(count * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { pool.release(data_); }
  T* data() const { return data_; }

 private:
  T* data_;
};

}  // namespace amp::memory
