// Reads the steps of a compiled program, which amp/backends/cpu/encoding.py writes as 64-bit words.
//
//   launch  = function, rows, columns, a task's rows, its columns, scratch, count, count * address
//   stack   = address, format, row stride, column stride, count, count * offset
//   address = slot, bytes
#pragma once

#include "cpu/nest.h"
#include "cpu/task.h"

namespace amp {

class Words {
 public:
  Words(const int64_t* next, char* const* slots) : next_(next), slots_(slots) {}
  int64_t number() { return *next_++; }
  const int64_t* numbers(int64_t count) { return (next_ += count) - count; }
  char* address() {
    char* const base = slots_[number()];
    return base + number();
  }

 private:
  const int64_t* next_;
  char* const* slots_;
};

struct Launch {
  static constexpr int kMaxOperands = 512;

  FusedKernel kernel;
  Extent matrix, task;
  int64_t scratch, count;
  char* operands[kMaxOperands];

  explicit Launch(Words& words) {
    kernel = reinterpret_cast<FusedKernel>(words.number());
    matrix = {words.number(), words.number()};
    task = {words.number(), words.number()};
    scratch = words.number();
    count = words.number();
    for (int64_t i = 0; i < count; ++i) operands[i] = words.address();
  }
};

// Matrices of one shape and the same strides, each at an offset of its own.
struct Stack {
  View base;
  int64_t count;
  const int64_t* offsets;

  static Stack read(Words& words) {
    const View base = {words.address(), Format(words.number()), words.number(), words.number()};
    const int64_t count = words.number();
    return {base, count, words.numbers(count)};
  }
  View operator[](int64_t i) const { return base.shifted(offsets[i]); }
};

}  // namespace amp
