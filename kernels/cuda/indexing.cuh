// Reading and adding by arrays of indices. The walk is over the picked elements, and its innermost
// axis is one along which no index changes.
#pragma once

#include "cuda/walk.cuh"

namespace amp {

// An array of indices into one axis. Those out of bounds wrap around, as they do in CuPy.
template <class T, int Rank>
struct Picker {
  Tensor<const T, Rank> indices;
  Index length, stride;

  template <int N>
  AMP_INLINE Index offset(const Run<N, Rank>& run) const {
    Index i = Index(*run.first(indices));
    if (i < 0 || i >= length) i = (i % length + length) % length;
    return i * stride;
  }
};

template <class T, int Rank>
AMP_INLINE Picker<T, Rank> picker(const Tensor<const T, Rank>& indices, Index length, Index stride) {
  return {indices, length, stride};
}

template <int Rank, class T, class... Pickers>
AMP_INLINE void gather(const Longs<Rank>& shape, const Tensor<T, Rank>& out,
                       const Tensor<const T, Rank>& x, const Pickers&... pickers) {
  const Run<8, Rank> run(shape, thread_in_grid());
  if (!run.count) return;
  const T* first = run.first(x) + (pickers.offset(run) + ...);
  store(run.first(out), load<8>(first, run.count, x.strides[0]), run.count, out.strides[0]);
}

// Each thread adds one element, so that a warp's additions go to neighbouring addresses.
template <int Rank, class T, class... Pickers>
AMP_INLINE void scatter_add(const Longs<Rank>& shape, const Tensor<float, Rank>& out,
                            const Tensor<const T, Rank>& x, const Pickers&... pickers) {
  const Run<1, Rank> run(shape, thread_in_grid());
  if (run.count) atomicAdd(run.first(out) + (pickers.offset(run) + ...), widen(*run.first(x)));
}

}  // namespace amp
