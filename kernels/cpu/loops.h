// The part of a kernel that is generated for each op: arithmetic on float32 tiles. Formats,
// strides and threads are the core library's business, so that this compiles in a blink.
#pragma once

#include "common/functions.h"

namespace amp {

// Fixed, so that a sum is taken in the same order whatever the width of the vectors.
constexpr int kFoldLanes = 16;

struct Loops {
  // out[i] = op(in[0][i], in[1][i], ...). `out` may be one of the inputs.
  void (*map)(const float* const* in, float* out, int count);
  // Reductions only: folds each of `rows` runs of `count` floats into kFoldLanes partial results.
  void (*fold)(const float* in, int rows, int count, float* lanes);
  // Reductions only: out[i] = op(in[2i], in[2i + 1]).
  void (*halve)(const float* in, float* out, int count);
};

template <class Op, int... Operand>
void map_loop(const float* const* in, float* out, int count) {
  const float* const tiles[] = {in[Operand]...};
#pragma omp simd
  for (int i = 0; i < count; ++i) out[i] = Op::apply(tiles[Operand][i]...);
}

template <class Op>
void fold_loop(const float* __restrict in, int rows, int count, float* __restrict lanes) {
  for (int row = 0; row < rows; ++row, in += count, lanes += kFoldLanes) {
    float acc[kFoldLanes];
    for (float& lane : acc) lane = Op::identity;
    int i = 0;
    for (; i + kFoldLanes <= count; i += kFoldLanes) {
#pragma omp simd
      for (int lane = 0; lane < kFoldLanes; ++lane) acc[lane] = Op::apply(acc[lane], in[i + lane]);
    }
    for (int lane = 0; lane < kFoldLanes; ++lane) lanes[lane] = acc[lane];
    for (int lane = 0; i + lane < count; ++lane) lanes[lane] = Op::apply(lanes[lane], in[i + lane]);
  }
}

template <class Op>
void halve_loop(const float* in, float* out, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) out[i] = Op::apply(in[2 * i], in[2 * i + 1]);
}

}  // namespace amp
