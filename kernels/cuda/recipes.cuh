// Rounds a contiguous matrix by a recipe, in groups along its rows. One launch finds each group's
// largest magnitude, and a second applies the scales. A warp takes 256 columns of one row.
#pragma once

#include "common/recipes.h"
#include "cuda/pack.cuh"

namespace amp {

// A group is `height` rows by `width` columns. The width is 16, 32, 128, or a multiple of 256.
struct Groups {
  Index rows, columns, height, width;
};

// This is the run of eight elements that one thread takes. It may be empty.
struct GroupRun {
  Index start, group;
  int count;

  AMP_INLINE GroupRun(const Groups& g) {
    const Index per_row = (g.columns + 255) / 256 * 32, thread = thread_in_grid();
    const Index row = thread / per_row, column = thread % per_row * 8;
    start = row * g.columns + column;
    group = row / g.height * ((g.columns + g.width - 1) / g.width) + column / g.width;
    count = row < g.rows && column < g.columns ? int(least(g.columns - column, 8)) : 0;
  }
};

// `maxima` starts as zeros. It gets the bits of each group's maximum, after the whole matrix's.
template <class In>
AMP_INLINE void find_maxima(int* maxima, const In* x, const Groups& groups) {
  const GroupRun run(groups);
  int largest = 0;
  if (run.count) {
    const Floats<8> values = read<8>(x + run.start, run.count);
    AMP_UNROLL for (int k = 0; k < 8; ++k) {
      if (k < run.count && magnitude_bits(values[k]) > largest) largest = magnitude_bits(values[k]);
    }
  }
  const int lanes = int(least(groups.width / 8, 32));
  AMP_UNROLL for (int gap = 1; gap < 32; gap *= 2) {
    const int other = __shfl_xor_sync(0xffffffff, largest, gap);
    largest = other > largest ? other : largest;
    const bool leads_group = 2 * gap == lanes && threadIdx.x % lanes == 0;
    if (leads_group && run.count) atomicMax(maxima + 1 + run.group, largest);
  }
  if (threadIdx.x % 32 == 0 && largest > *maxima) atomicMax(maxima, largest);
}

// Unless `given` is null, its maximum for each row takes the place of a finite measured one.
template <class In>
AMP_INLINE void round_groups(float* out, const In* x, const int* maxima, const float* given,
                             const Groups& groups, Scaling scaling, Element element) {
  const GroupRun run(groups);
  if (!run.count) return;
  float largest = from_bits(maxima[1 + run.group]);
  if (given && largest < INFINITY) largest = given[run.group];
  const Scale scale = scale_of(scaling, element.largest, largest, from_bits(*maxima));
  Floats<8> values = read<8>(x + run.start, run.count);
  AMP_UNROLL for (int k = 0; k < 8; ++k) {
    const float code = nearest(values[k] * scale.into, element);
    values[k] = value_of(scaling, code, scale.into, scale.outer * scale.inner);
  }
  write(out + run.start, values, run.count);
}

}  // namespace amp
