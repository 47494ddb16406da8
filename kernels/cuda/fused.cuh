// Declares what generated fused kernels need beyond cuda/row.cuh.
#pragma once

#include "cuda/row.cuh"
#include "cuda/walk.cuh"

namespace amp {

using Boolean = bool;

// Hides a value from the optimiser, and costs no instruction.
AMP_INLINE float opaque(float x) {
  unsigned bits = to_bits(x);
  asm("" : "+r"(bits));
  return from_bits(bits);
}

// Applies an op that calls the math library. NVRTC would evaluate the call itself wherever it knows
// the operands, and not to the same last bit as the GPU does when the value is recomputed.
template <class Op, class... Operands>
AMP_INLINE float call(Operands... operands) {
  return Op::template apply<float>(opaque(operands)...);
}

// Stands in for a `Row` where no value is shared along it: each thread has one piece, by itself.
struct Strip {
  struct Piece {
    Index start;
    int count;
  };

  Index index;
  bool exists;
  Piece piece;

  AMP_INLINE Strip(Index rows, Index columns) {
    const Index pieces = (columns + 7) / 8, start = thread_in_grid() % pieces * 8;
    exists = thread_in_grid() / pieces < rows;
    index = exists ? thread_in_grid() / pieces : 0;
    piece = {start, exists ? int(least(columns - start, 8)) : 0};
  }

  template <class Visit>
  AMP_INLINE void each(Visit visit) const {
    visit(piece);
  }
};

// These load and store elements that are not evenly spaced. `at(k)` is the address of the `k`th.
template <class At>
AMP_INLINE Floats<8> read_each(At at, int count) {
  Floats<8> x;
  AMP_UNROLL for (int k = 0; k < 8; ++k) x[k] = k < count ? widen(*at(k)) : 0;
  return x;
}

template <class T, class At>
AMP_INLINE void write_each(At at, const Floats<8>& x, int count) {
  AMP_UNROLL for (int k = 0; k < 8; ++k) if (k < count) *at(k) = narrow<T>(x[k]);
}

}  // namespace amp
