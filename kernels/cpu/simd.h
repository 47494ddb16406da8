// Declares the core library's vector operations, beyond the conversions in cpu/vector.h.
#pragma once

#include "cpu/vector.h"

#ifdef AMP_SIMD
#include <immintrin.h>

namespace amp::simd {

#ifdef __AVX512BW__
AMP_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
AMP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
AMP_INLINE float sum(Floats x) { return _mm512_reduce_add_ps(x); }
AMP_INLINE bool any_nan(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
AMP_INLINE Words truncate(Words a, Words b) {
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words even = 4 * lane | (4 * lane + 2) << 16;  // the 16-bit indices 0, 2, 4, ...
  return Words(_mm512_permutex2var_epi16(__m512i(a), __m512i(even), __m512i(b)));
}

// Interleaves two vectors: the first half of the result replaces a, and the second b.
AMP_INLINE void zip(Floats& a, Floats& b) {
  const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  const Floats first = _mm512_permutex2var_ps(a, __m512i(low), b);
  b = _mm512_permutex2var_ps(a, __m512i(low + 8), b);
  a = first;
}
#else
AMP_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
AMP_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
AMP_INLINE float sum(Floats x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}
AMP_INLINE bool any_nan(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
}
AMP_INLINE Words truncate(Words a, Words b) {
  return Words(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0xd8));
}

AMP_INLINE void zip(Floats& a, Floats& b) {
  const Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  a = _mm256_permute2f128_ps(low, high, 0x20);
  b = _mm256_permute2f128_ps(low, high, 0x31);
}
#endif

// Stores two vectors side by side. Neither may hold a NaN.
template <class T>
AMP_INLINE void store_numbers(T* to, Floats a, Floats b) {
  store(to, a);
  store(to + kLanes, b);
}

AMP_INLINE void store_numbers(BFloat16* to, Floats a, Floats b) {
  write(to, truncate(shift_to_nearest_even<16>(Words(a)), shift_to_nearest_even<16>(Words(b))));
}

AMP_INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int gap = kLanes / 2; gap > 0; gap /= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (!(i & gap)) zip(rows[i], rows[i + gap]);
    }
  }
}

}  // namespace amp::simd

#endif
