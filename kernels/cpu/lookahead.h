// Prefetches matrices into L2 a few lines at a time, from a loop that leaves the memory bus idle.
// All at once, the prefetches would fill the queue of misses, and the loop would wait for them.
#pragma once

#include "cpu/nest.h"

namespace amp {

class Lookahead {
 public:
  static constexpr int kCapacity = 5;

  // Matrices are fetched in the reverse of the order in which they are added.
  void add(const View& x, Extent extent) {
    if (extent.rows <= 0) return;
    if (x.row_stride == 1 && x.column_stride != 1) {
      return add(x.transposed(), {extent.columns, extent.rows});
    }
    if (x.column_stride != 1) return;
    const int64_t size = size_of(x.format);
    regions_[count_++] = {x.data, x.row_stride * size, extent.columns * size, extent.rows};
    bytes_ += extent.size() * size;
  }

  // Sets the pace for this many calls of `advance`. What does not fit in them is left out.
  void spread_over(int64_t calls) { pace_ = min(round_up(ceil_div(bytes_, calls), 64), kMostPace); }

  AMP_INLINE void advance() {
    if (count_ == 0) return;
    Region& x = regions_[count_ - 1];
    const int64_t end = min(x.row_bytes, offset_ + pace_);
    for (int64_t i = offset_; i < end; i += 64) __builtin_prefetch(x.row + i, 0, 2);
    offset_ = end;
    if (end < x.row_bytes) return;
    offset_ = 0;
    x.row += x.stride;
    if (--x.rows == 0) --count_;
  }

 private:
  static constexpr int64_t kMostPace = 12 * 64;

  struct Region {
    const char* row;
    int64_t stride, row_bytes, rows;
  } regions_[kCapacity];
  int64_t count_ = 0, bytes_ = 0, pace_ = 0, offset_ = 0;
};

}  // namespace amp
