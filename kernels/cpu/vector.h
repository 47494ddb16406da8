// Declares a vector register of floats, and its loads and stores in each format. AMP_SIMD is
// defined for AVX2 and AVX-512; other targets get plain loops, which the compiler may vectorise.
//
// Every fused kernel includes this file, so it calls the compiler's builtins directly:
// <immintrin.h> takes longer to parse than most of those kernels take to compile.
#pragma once

#include <stdint.h>
#include <string.h>

#include <type_traits>

#include "common/rounding.h"

namespace amp {

struct Boolean {
  unsigned char byte;
};

AMP_INLINE float widen(Boolean x) { return x.byte != 0; }

template <>
AMP_INLINE Boolean narrow<Boolean>(float x) {
  return {x != 0};
}

namespace simd {

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define AMP_SIMD 1
#endif

#ifndef AMP_SIMD
constexpr int kLanes = 4;
#elif defined(__AVX512BW__)
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));

#ifdef AMP_SIMD
using Words = unsigned __attribute__((vector_size(4 * kLanes)));
using Ints = int __attribute__((vector_size(4 * kLanes)));
using Halves = short __attribute__((vector_size(2 * kLanes)));

// Conversions between 16-bit and 32-bit lanes. GCC makes slow code of Clang's generic forms.
// In its builtins, -1 is the mask of all lanes, 0 rounds to nearest and 4 keeps the current mode.
#if defined(__clang__)
using Float16s = __fp16 __attribute__((vector_size(2 * kLanes)));
AMP_INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words) & 0xffff; }
AMP_INLINE Halves truncate(Words x) { return __builtin_convertvector(x, Halves); }
AMP_INLINE Floats from_float16(Halves x) { return __builtin_convertvector(Float16s(x), Floats); }
AMP_INLINE Halves to_float16(Floats x) { return Halves(__builtin_convertvector(x, Float16s)); }
#elif defined(__AVX512BW__)
AMP_INLINE Words extend(Halves x) { return Words(__builtin_ia32_pmovzxwd512_mask(x, Ints{}, -1)); }
AMP_INLINE Halves truncate(Words x) { return __builtin_ia32_pmovdw512_mask(Ints(x), Halves{}, -1); }
AMP_INLINE Floats from_float16(Halves x) { return __builtin_ia32_vcvtph2ps512_mask(x, Floats{}, -1, 4); }
AMP_INLINE Halves to_float16(Floats x) { return __builtin_ia32_vcvtps2ph512_mask(x, 0, Halves{}, -1); }
#else
AMP_INLINE Words extend(Halves x) { return Words(__builtin_ia32_pmovzxwd256(x)); }
AMP_INLINE Halves truncate(Words x) {
  return __builtin_ia32_packusdw128(__builtin_ia32_si_si256(Ints(x)),
                                    __builtin_ia32_vextractf128_si256(Ints(x), 1));
}
AMP_INLINE Floats from_float16(Halves x) { return __builtin_ia32_vcvtph2ps256(x); }
AMP_INLINE Halves to_float16(Floats x) { return __builtin_ia32_vcvtps2ph256(x, 0); }
#endif

// Unaligned access to whatever bytes are there.
template <class T>
AMP_INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
AMP_INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// These agree with `widen` and `narrow` except in the payload of a NaN.
AMP_INLINE Floats load(const float* from) { return read<Floats>(from); }
AMP_INLINE Floats load(const Float16* from) { return from_float16(read<Halves>(from)); }
AMP_INLINE Floats load(const BFloat16* from) { return Floats(extend(read<Halves>(from)) << 16); }

AMP_INLINE void store(float* to, Floats x) { write(to, x); }
AMP_INLINE void store(Float16* to, Floats x) { write(to, to_float16(x)); }
// The processor's own conversion to bfloat16 flushes subnormals to zero.
AMP_INLINE void store(BFloat16* to, Floats x) {
  write(to, truncate(x != x ? Words{} + 0x7fc0 : shift_to_nearest_even<16>(Words(x))));
}
#endif

}  // namespace simd

}  // namespace amp
