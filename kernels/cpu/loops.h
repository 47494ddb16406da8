// The part of a kernel that is generated for each op: arithmetic on float32 tiles. Formats,
// strides and threads are the core library's business, so that this compiles in a blink.
#pragma once

#include "common/functions.h"

// glibc has vector forms of these, good to 4 ulp, but declares them only under -ffast-math.
#if defined(__GLIBC__) && defined(__AVX2__) && !defined(__clang__)
#define AMP_VECTOR extern "C" __attribute__((simd("notinbranch"))) float
AMP_VECTOR sinf(float), cosf(float), powf(float, float);
#if __GLIBC_PREREQ(2, 35)
AMP_VECTOR exp2f(float), expm1f(float), log2f(float), log10f(float), log1pf(float);
AMP_VECTOR tanf(float), asinf(float), acosf(float), atanf(float), atan2f(float, float);
AMP_VECTOR sinhf(float), coshf(float), asinhf(float), acoshf(float), atanhf(float);
AMP_VECTOR cbrtf(float), hypotf(float, float);
#endif
#endif

namespace amp {

// This is fixed, so that a sum is taken in the same order whatever the width of the vectors.
constexpr int kFoldLanes = 16;

struct Loops {
  // out[i] = op(in[0][i], in[1][i], ...). `out` may be one of the inputs.
  void (*map)(const float* const* in, float* out, int count);
  // Reductions only: folds each of `rows` runs of `count` floats into kFoldLanes partial results.
  void (*fold)(const float* in, int rows, int count, float* lanes);
  // Reductions only: out[i] = op(in[2i], in[2i + 1]).
  void (*halve)(const float* in, float* out, int count);
};

constexpr int kWidestVector = 16;

template <class Op, class... Tiles>
__attribute__((noinline)) void map_vectors(unsigned vectors, float* out, Tiles... tiles) {
  const unsigned long count = vectors * (unsigned long)kWidestVector;
#pragma omp simd
  for (unsigned long i = 0; i < count; ++i) out[i] = Op::apply(tiles[i]...);
}

// The tail is padded to a whole vector, so that a value's result never depends on its position.
template <class Op, int... Operand>
void map_loop(const float* const* in, float* out, int count) {
  const int left = count % kWidestVector, done = count - left;
  map_vectors<Op>(count / kWidestVector, out, in[Operand]...);
  if (left == 0) return;
  float padded[sizeof...(Operand)][kWidestVector] = {};
  (__builtin_memcpy(padded[Operand], in[Operand] + done, left * sizeof(float)), ...);
  map_vectors<Op>(1, padded[0], static_cast<const float*>(padded[Operand])...);
  __builtin_memcpy(out + done, padded[0], left * sizeof(float));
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
