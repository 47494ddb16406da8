// Moves runs of elements between their storage format and float32 tiles that stay in L1, so that
// arithmetic is written once, over floats. A source and its destination must not overlap.
#pragma once

#include "cpu/simd.h"

namespace amp {

constexpr int kTile = 1024;

constexpr int size_of(Format format) {
  if (format == Format::boolean || format == Format::int8) return 1;
  AMP_DISPATCH_FLOAT(format, return sizeof(T));
}

// Calls `body` with a value of the format's element type.
template <class Body>
AMP_INLINE void with_type(Format format, Body body) {
  if (format == Format::boolean) return body(Boolean{});
  AMP_DISPATCH_FLOAT(format, body(T{}));
}

template <class To, class From>
AMP_INLINE To convert(From x) {
  if constexpr (std::is_same_v<From, To>) return x;
  else return narrow<To>(widen(x));
}

// ml_dtypes drops a NaN's payload on this path, where NumPy would keep it.
template <>
AMP_INLINE Float16 convert<Float16>(BFloat16 x) {
  const float wide = widen(x);
  return narrow<Float16>(wide != wide ? copysignf(NAN, wide) : wide);
}

template <class From, class To>
__attribute__((noinline)) void convert_each(const From* __restrict from, To* __restrict to,
                                            int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
}

template <class From, class To>
inline void convert(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(to, from, count * sizeof(To));
#ifdef AMP_SIMD
  } else if constexpr (sizeof(From) > 1 && sizeof(To) > 1) {
    constexpr int kStep = 2 * simd::kLanes;
    if (count < kStep) return convert_each(from, to, count);
    const auto convert_step = [from, to](int64_t i) {
      const simd::Floats a = simd::load(from + i), b = simd::load(from + i + simd::kLanes);
      // The processor's NaN payloads are not NumPy's.
      if (__builtin_expect(simd::any_nan(a, b), 0)) return convert_each(from + i, to + i, kStep);
      simd::store_numbers(to + i, a, b);
    };
    const int64_t last = count - kStep;  // overlaps its neighbour, in place of a tail
#pragma GCC unroll 2
    for (int64_t i = 0; i < last; i += kStep) convert_step(i);
    convert_step(last);
#endif
  } else {
    convert_each(from, to, count);
  }
}

// Widens `count` contiguous elements into `tile`.
inline void load(Format format, const void* from, float* tile, int64_t count) {
  with_type(format, [&](auto type) {
    convert(static_cast<const decltype(type)*>(from), tile, count);
  });
}

// Rounds `count` floats into contiguous elements.
inline void store(Format format, const float* tile, void* to, int64_t count) {
  with_type(format, [&](auto type) { convert(tile, static_cast<decltype(type)*>(to), count); });
}

}  // namespace amp
