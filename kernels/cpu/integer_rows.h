// Quantises contiguous rows to int8, as `Groups` would. Each row is measured, rounded and summed
// while it is in L1, so an activation is read from memory once.
#pragma once

#include "cpu/scaled.h"
#include "cpu/span.h"

namespace amp {
namespace simd {

// Rounds four vectors to nearest even, and narrows them to bytes. Larger values saturate.
AMP_INLINE Words to_codes(const Floats (&x)[4]) {
  // The packing instructions work within each 128 bits, which the permutation undoes.
#ifdef __AVX512BW__
  const auto pair = [&](int i) { return _mm512_packs_epi32(_mm512_cvtps_epi32(x[i]), _mm512_cvtps_epi32(x[i + 1])); };
  const Words order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Words(_mm512_permutexvar_epi32(__m512i(order), _mm512_packs_epi16(pair(0), pair(2))));
#else
  const auto pair = [&](int i) { return _mm256_packs_epi32(_mm256_cvtps_epi32(x[i]), _mm256_cvtps_epi32(x[i + 1])); };
  const Words order = {0, 4, 1, 5, 2, 6, 3, 7};
  return Words(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(pair(0), pair(2)), __m256i(order)));
#endif
}

}  // namespace simd

// Compares bits, as `magnitude_bits` does, in lanes as narrow as the format.
template <class T>
float largest_magnitude(const T* row, int64_t size) {
  using Bits = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  constexpr Bits kMagnitude = sizeof(T) == 2 ? INT16_MAX : INT32_MAX;
  Bits largest = 0;
  for (int64_t i = 0; i < size; ++i) {
    const Bits bits = reinterpret_cast<const Bits*>(row)[i] & kMagnitude;
    largest = bits > largest ? bits : largest;
  }
  return widen(simd::read<T>(&largest));
}

// Writes the codes of a row, and returns the scale that they are to be multiplied by.
template <class T>
float quantise_row(const T* row, int64_t size, const Rounding& rounding, int64_t index, int8_t* codes) {
  using simd::Floats, simd::kLanes;
  const float limit = rounding.element.largest;
  float largest = largest_magnitude(row, size);
  if (rounding.given && largest < INFINITY) largest = rounding.given[index * rounding.given_stride];
  const Scale scale = scale_of(Scaling::integer, limit, largest, largest);
  const Floats high = simd::splat(limit), low = -high;
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    Floats x[4];
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) {
      x[v] = simd::load(row + i + v * kLanes) * scale.into;
      x[v] = x[v] < high ? x[v] : high;
      x[v] = x[v] > low ? x[v] : low;
    }
    simd::write(codes + i, simd::to_codes(x));
  }
  for (; i < size; ++i) codes[i] = int8_t(int(nearest(widen(row[i]) * scale.into, rounding.element)));
  return scale.outer;
}

}  // namespace amp
