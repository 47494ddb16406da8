// Dropout of a contiguous array. One Philox block masks one thread's eight elements.
#pragma once

#include "common/philox.h"
#include "cuda/pack.cuh"

namespace amp {

template <class Out, class In>
AMP_INLINE void dropout(Out* out, const In* x, Index size, float scale, unsigned long long key,
                        Index threshold) {
  const Index start = thread_in_grid() * 8;
  if (start >= size) return;
  const int count = int(least(size - start, 8));
  Floats<8> values = read<8>(x + start, count);
  const Draws draws = philox(key, thread_in_grid());
  AMP_UNROLL for (int k = 0; k < 8; ++k) values[k] = draws[k] >= threshold ? values[k] * scale : 0;
  write(out + start, values, count);
}

}  // namespace amp
