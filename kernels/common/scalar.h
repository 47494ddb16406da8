// What scalar code needs from its compiler. The headers in this folder include no library
// header under NVRTC, which has none, and choose with selects so that loops over them vectorise.
#pragma once

#ifdef __CUDACC__
#define AMP_INLINE __device__ __forceinline__
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif
#else
#define AMP_INLINE inline __attribute__((always_inline))
// C++'s own <math.h> takes longer to parse than a generated kernel takes to compile.
#ifndef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#endif
#endif

namespace amp {

#ifdef __CUDACC__
AMP_INLINE unsigned to_bits(float x) { return __float_as_uint(x); }
AMP_INLINE float from_bits(unsigned bits) { return __uint_as_float(bits); }
#else
AMP_INLINE unsigned to_bits(float x) { return __builtin_bit_cast(unsigned, x); }
AMP_INLINE float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
#endif

// a * b + c, fused where the hardware can: elsewhere fmaf is a slow library call.
AMP_INLINE float mad(float a, float b, float c) {
#if defined(__CUDACC__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

}  // namespace amp
