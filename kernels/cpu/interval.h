// Interval arithmetic over a fused kernel's ops, by which a chain proves that a tile is masked.
#pragma once

#include "common/rounding.h"

namespace amp {

// A value lies from `low` to `high`, or else is NaN if `has_nan`. The default holds nothing.
struct Interval {
  float low = INFINITY, high = -INFINITY;
  int has_nan = 0;

  static Interval of(float x) { return Interval{}.with(x); }
  static Interval anything() { return {-INFINITY, INFINITY, 1}; }

  Interval with(Interval x) const {
    return {x.low < low ? x.low : low, x.high > high ? x.high : high, has_nan | x.has_nan};
  }
  Interval with(float x) const { return with(Interval{x, x, x != x}); }
  bool holds(float x) const { return low <= x && x <= high; }
  bool is_finite() const { return !has_nan && -INFINITY < low && high < INFINITY; }
  // A NaN is let through. It would only have spread from the masked place to a whole result.
  bool is_zero() const { return low == 0 && high == 0; }
};

// Whether a tile with these ranges of loads and folds stores zeros and changes no fold.
using Proof = bool (*)(const Interval* ranges);

namespace interval {

// The points at which an op takes its extremes, if it is monotonic on each side of zero.
struct Corners {
  float at[4];
  int count = 0;

  explicit Corners(Interval x) {
    if (x.low <= x.high) at[count++] = x.low;
    if (x.low < x.high) at[count++] = x.high;
    if (x.low < 0 && 0 < x.high) at[count++] = 0;
    if (x.has_nan) at[count++] = NAN;
  }
};

template <class Op, int Arity, class... Chosen>
Interval extend(Interval so_far, const Corners* rest, Chosen... chosen) {
  if constexpr (sizeof...(Chosen) == Arity) {
    return so_far.with(Op::template apply<float>(chosen...));
  } else {
    for (int i = 0; i < rest->count; ++i) {
      so_far = extend<Op, Arity>(so_far, rest + 1, chosen..., rest->at[i]);
    }
    return so_far;
  }
}

// The range of an op that is monotonic in each operand on each side of zero.
template <class Op, class... Operands>
__attribute__((noinline)) Interval monotonic(Operands... operands) {
  const Corners corners[] = {Corners(operands)...};
  return extend<Op, sizeof...(Operands)>({}, corners);
}

template <class Op>
Interval quotient(Interval x, Interval y) {
  return y.holds(0) && !x.is_zero() ? Interval::anything() : monotonic<Op>(x, y);
}

// Whether `equal` and `not_equal` are constant is not seen at the corners.
template <class Op>
Interval comparison(Interval x, Interval y) {
  const Interval corners = monotonic<Op>(x, y);
  return x.high < y.low || y.high < x.low ? corners : corners.with(Op::apply(0.0f, 0.0f));
}

// Rounding to a boolean.
struct Truth {
  template <class T>
  static T apply(T x) { return x != 0; }
};

template <class T>
Interval rounded(Interval x) {
  return {widen(narrow<T>(x.low)), widen(narrow<T>(x.high)), x.has_nan};
}

}  // namespace interval
}  // namespace amp
