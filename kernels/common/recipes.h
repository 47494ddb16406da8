// The arithmetic of the recipes below 16 bits. amp/base/rounding.py is its reference.
#pragma once

#include "common/scalar.h"

namespace amp {

// The values are those of `Scaling` in amp/base/recipes.py.
enum class Scaling : int { per_tensor, power_of_two, per_block, mx_up, mx_down, two_levels, integer };

// A narrow format, described by the values that it holds.
struct Element {
  float largest, smallest_normal;
  int mantissa;
};

// A group's elements are multiplied by `into` and rounded, which gives their codes. A code stands
// for code * (outer * inner). `outer` is constant along the axis that a product sums over.
struct Scale {
  float into, inner, outer;
};

constexpr unsigned kExponentBits = 0x7f800000;

// As integers these are ordered like the magnitudes, with NaN above inf.
AMP_INLINE int magnitude_bits(float x) { return int(to_bits(x) & 0x7fffffff); }

AMP_INLINE float power_below(float x) { return from_bits(to_bits(x) & kExponentBits); }

// Both return `bound` for a NaN.
AMP_INLINE float at_least(float x, float bound) { return x > bound ? x : bound; }
AMP_INLINE float at_most(float x, float bound) { return x < bound ? x : bound; }

// Clips to the format's range, and rounds to its nearest value, with ties to even.
AMP_INLINE float nearest(float x, Element element) {
  const float size = at_most(fabsf(x), element.largest);
  // Floats from `shift` up are spaced like the format's values at `size`, so the addition rounds.
  const unsigned binade = to_bits(at_least(power_below(size), element.smallest_normal));
  const float shift = from_bits(binade + ((23 - element.mantissa) << 23));
  return copysignf(size + shift - shift, x);
}

// Returns the scale of a group whose largest magnitude is `a`. The whole tensor's is `overall`.
AMP_INLINE Scale finite_scale(Scaling scaling, float limit, float a, float overall) {
  if (scaling == Scaling::integer) return {1 / at_least(a / limit, 1e-12f), 1, a / limit};
  if (scaling == Scaling::two_levels) {
    const float outer = at_least(overall / (limit * 448), 0x1p-120f);
    const float inner = nearest(at_least(a / limit / outer, 0x1p-6f), {448, 0x1p-6f, 3});
    return {1 / outer / inner, inner, outer};
  }
  if (scaling == Scaling::mx_up || scaling == Scaling::mx_down) {
    const float above = a / limit > 0x1p-127f ? power_below(from_bits(to_bits(a / limit) + 0x7fffff)) : 0;
    const float power = scaling == Scaling::mx_up ? above : power_below(a) / 4;
    const float step = a == 0 ? 1 : at_least(power, 0x1p-127f);  // a subnormal factor is slow
    return {1 / step, step, 1};
  }
  const float most = float(limit * 1e12);
  if (scaling == Scaling::per_tensor) {
    const float into = at_most(limit / overall, most);
    return {into, 1, 1 / into};
  }
  const float ratio = at_most(limit / a, most);
  const float into = scaling == Scaling::power_of_two ? power_below(ratio) : ratio;
  return {into, 1 / into, 1};
}

// An inf or a NaN makes its whole group NaN, so that clipping never hides an overflow.
AMP_INLINE Scale scale_of(Scaling scaling, float limit, float a, float overall) {
  const bool is_shared = scaling == Scaling::per_tensor || scaling == Scaling::two_levels;
  const bool has_outer = is_shared || scaling == Scaling::integer;
  const bool is_finite = (is_shared ? overall : a) < INFINITY;
  const Scale scale = finite_scale(scaling, limit, a, overall);
  return {is_finite ? scale.into : NAN, is_finite ? scale.inner : has_outer ? 1 : NAN,
          is_finite || !has_outer ? scale.outer : NAN};
}

// Returns what a code stands for. `back` is its scale's outer * inner.
AMP_INLINE float value_of(Scaling scaling, float code, float into, float back) {
  if (scaling == Scaling::per_tensor) return code / into;
  return (scaling == Scaling::integer ? code + 0.0f : code) * back;  // an integer has no -0
}

}  // namespace amp
