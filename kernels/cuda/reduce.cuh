// Reductions of one strided axis, in a fixed order. A long axis is cut into segments, which are one
// more axis of the walk, and a further launch reduces their results.
#pragma once

#include "cuda/row.cuh"
#include "cuda/walk.cuh"

namespace amp {

template <int Rank>
struct Reduced {
  Index length, stride, segment;
  Longs<Rank> starts;  // the "strides" that give each place the start of its segment
  float divisor;

  template <int N>
  AMP_INLINE Index length_at(const Run<N, Rank>& run) const {
    return run.count ? least(length - run.offset(starts), segment) : 0;
  }
};

// Reduces an axis that is innermost in memory. `Threads` threads share each result.
template <class Fold, int Threads, int Rank, class Out, class In>
AMP_INLINE void reduce_along(const Longs<Rank>& shape, const Reduced<Rank>& axis,
                             const Tensor<Out, Rank>& out, const Tensor<const In, Rank>& x) {
  const Run<1, Rank> run(shape, thread_in_grid() / Threads);
  Row<Threads, 0> row(0, 0);
  row.length = axis.length_at(run);
  const float total = row.fold(Fold(), row.read(run.first(x), axis.stride));
  if (run.count && threadIdx.x % Threads == 0) *run.first(out) = narrow<Out>(total / axis.divisor);
}

// Reduces any other axis. `Lanes` threads share each run of 8 results, and take turns along it.
template <class Fold, int Lanes, int Rank, class Out, class In>
AMP_INLINE void reduce_across(const Longs<Rank>& shape, const Reduced<Rank>& axis,
                              const Tensor<Out, Rank>& out, const Tensor<const In, Rank>& x) {
  constexpr int kWidth = 8, kRuns = 256 / Lanes;
  const int slot = threadIdx.x % kRuns, lane = threadIdx.x / kRuns;
  const Run<kWidth, Rank> run(shape, Index(blockIdx.x) * kRuns + slot);
  const In* first = run.first(x);
  Floats<kWidth> acc;
  AMP_UNROLL for (int k = 0; k < kWidth; ++k) acc[k] = Fold::identity();
  for (Index i = lane, length = axis.length_at(run); i < length; i += Lanes) {
    const auto values = read<kWidth>(first + i * axis.stride, run.count, x.strides[0]);
    AMP_UNROLL for (int k = 0; k < kWidth; ++k) acc[k] = Fold::apply(acc[k], values[k]);
  }
  if constexpr (Lanes > 1) {
    __shared__ float partial[Lanes][kWidth][kRuns];
    AMP_UNROLL for (int k = 0; k < kWidth; ++k) partial[lane][k][slot] = acc[k];
    __syncthreads();
    if (lane) return;
    for (int other = 1; other < Lanes; ++other) {
      AMP_UNROLL for (int k = 0; k < kWidth; ++k) {
        acc[k] = Fold::apply(acc[k], partial[other][k][slot]);
      }
    }
  }
  AMP_UNROLL for (int k = 0; k < kWidth; ++k) acc[k] /= axis.divisor;
  write(run.first(out), acc, run.count, out.strides[0]);
}

}  // namespace amp
