// A 16-bit float with 16 more bits of significand, and the two ways to train without a master copy
// that it gives. Extended bfloat16 is float32 itself. Extended float16 holds every float32 from
// 2^-17 up to where float16 ends, and smaller ones in steps of 2^-40.
#pragma once

#include "common/rounding.h"

namespace amp {

AMP_INLINE unsigned extend(float x, BFloat16) { return x != x ? 0x7fc00000u : to_bits(x); }

AMP_INLINE unsigned extend(float x, Float16) {
  const float size = fabsf(x);
  const unsigned normal = (to_bits(size) - ((127 - 15) << 23)) << 3;
  const unsigned subnormal = int((size < 0x1p-14f ? size : 0.0f) * 0x1p40f);
  unsigned bits = size < 0x1p-14f ? subnormal : normal;
  bits = size >= 65536.0f ? 0x7c000000u : bits;
  return x != x ? 0x7e000000u : (to_bits(x) & 0x80000000u) | bits;
}

AMP_INLINE float contract(unsigned bits, BFloat16) { return from_bits(bits); }

AMP_INLINE float contract(unsigned bits, Float16) {
  const int magnitude = bits & 0x7fffffff;
  const unsigned rebias = magnitude >= 0x7c000000 ? 255 - 31 : 127 - 15;
  const unsigned normal = ((unsigned(magnitude) + 4) >> 3) + (rebias << 23);
  const unsigned subnormal = to_bits(float(magnitude) * 0x1p-40f);
  return from_bits((bits & 0x80000000u) | (magnitude < 0x04000000 ? subnormal : normal));
}

// Kahan summation carries each rounding error into the next addition. Held in fixed point, in
// 2^-16 of the weight's last place, the error is exact. Only a tie that rounded down is one short.
AMP_INLINE int rounding_error(unsigned bits, unsigned rounded) {
  const int error = int(bits - (rounded << 16));
  return error < 0x7fff ? error : 0x7fff;
}

// MurmurHash3's finalizer.
AMP_INLINE unsigned scramble(unsigned x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Rounds away from zero with a probability equal to the fraction that is dropped.
AMP_INLINE unsigned round_at_random(unsigned bits, unsigned key, unsigned position) {
  return (bits + (scramble(position * 0x9e3779b9u + key) >> 16)) >> 16;
}

}  // namespace amp
