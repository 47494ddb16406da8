// How the core library calls a fused kernel.
#pragma once

#include "cpu/vector.h"

namespace amp {

// A matmul's epilogue takes this many columns at a time. It is often one long chain of roundings,
// whose latency takes four registers to hide.
constexpr int kEpilogueTile = simd::kLanes == 16 ? 64 : 32;

// A rectangle of the kernel's matrix. Its columns start at a whole tile.
struct Task {
  int64_t first_row, end_row, first_column, end_column;
  int64_t block;   // which block of rows this is, for a kernel that sums down columns
  float* scratch;  // for the values that a row keeps from one pass to the next
};

using FusedKernel = void (*)(char* const* operands, const Task& task);

}  // namespace amp
