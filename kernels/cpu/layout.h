// NumPy's rules for the shape and the memory order of a result.
#pragma once

#include "cpu/nest.h"

namespace amp {

// Gives `array` leading axes of length 1, up to `rank`.
inline void raise_rank(Array& array, int rank) {
  const int added = rank - array.rank;
  for (int axis = rank - 1; axis >= 0; --axis) {
    array.shape[axis] = axis < added ? 1 : array.shape[axis - added];
    array.strides[axis] = axis < added ? 0 : array.strides[axis - added];
  }
  array.rank = rank;
}

// Brings the operands to one rank, and gives `result` the shape to which they broadcast, except
// along the last `core_rank` axes. Returns false if they do not broadcast.
inline bool broadcast(Array* operands, int count, Array& result, int core_rank = 0) {
  result.rank = 0;
  for (int i = 0; i < count; ++i) result.rank = int(max(result.rank, operands[i].rank));
  for (int i = 0; i < count; ++i) raise_rank(operands[i], result.rank);
  for (int axis = 0; axis < result.rank - core_rank; ++axis) {
    result.shape[axis] = 1;
    for (int i = 0; i < count; ++i) {
      const int64_t length = operands[i].shape[axis];
      if (length == 1) continue;
      if (result.shape[axis] != 1 && result.shape[axis] != length) return false;
      result.shape[axis] = length;
    }
  }
  return true;
}

// A ufunc's order="K", over the first `rank` axes. An axis moves inside another if every operand
// that steps along both takes smaller steps along it. Where none does, C order stands.
inline AxisOrder ufunc_order(const Array* operands, int count, int rank) {
  AxisOrder order(operands[0].rank);
  for (int from = rank - 2; from >= 0; --from) {
    const int axis = order.axes[from];
    int to = from;
    for (int i = from + 1; i < rank; ++i) {
      bool compared = false, smaller = true;
      for (const Array* x = operands; x < operands + count; ++x) {
        const int64_t own = magnitude(x->strides[axis]);
        const int64_t other = magnitude(x->strides[order.axes[i]]);
        if (own == 0 || other == 0) continue;
        compared = true;
        smaller &= own < other;
      }
      if (!smaller) break;
      if (compared) to = i;
    }
    for (int i = from; i < to; ++i) order.axes[i] = order.axes[i + 1];
    order.axes[to] = axis;
  }
  return order;
}

// The order="K" of `astype` and `copy`: by falling stride, so a broadcast axis goes innermost.
inline AxisOrder copy_order(const Array& array) {
  AxisOrder order(array.rank);
  const auto step = [&](int axis) {
    return array.shape[axis] == 1 ? INT64_MAX : magnitude(array.strides[axis]);
  };
  for (int axis = 1; axis < array.rank; ++axis) {
    int i = axis;
    for (; i > 0 && step(order.axes[i - 1]) < step(axis); --i) order.axes[i] = order.axes[i - 1];
    order.axes[i] = axis;
  }
  return order;
}

}  // namespace amp
