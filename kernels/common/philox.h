// Philox4x64-10 (Salmon et al., 2011), which gives the stream of `numpy.random.Philox(key=key)`.
#pragma once

#include "common/scalar.h"

namespace amp {

struct Draws {
  unsigned long long words[4];
  AMP_INLINE unsigned operator[](int k) const { return unsigned(words[k / 2] >> (k % 2 * 32)); }
};

AMP_INLINE unsigned long long high_product(unsigned long long a, unsigned long long b) {
#ifdef __CUDACC__
  return __umul64hi(a, b);
#else
  return static_cast<unsigned __int128>(a) * b >> 64;
#endif
}

// The stream's 32-bit draws from 8 * block on.
AMP_INLINE Draws philox(unsigned long long key, unsigned long long block) {
  constexpr unsigned long long kFactors[] = {0xD2E7470EE14C6C93, 0xCA5A826395121157};
  constexpr unsigned long long kKeySteps[] = {0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B};
  Draws x = {{block + 1, 0, 0, 0}};  // NumPy advances the counter before it draws
  for (int round = 0; round < 10; ++round) {
    x = {{high_product(kFactors[1], x.words[2]) ^ x.words[1] ^ (key + round * kKeySteps[0]),
          kFactors[1] * x.words[2],
          high_product(kFactors[0], x.words[0]) ^ x.words[3] ^ (round * kKeySteps[1]),
          kFactors[0] * x.words[0]}};
  }
  return x;
}

}  // namespace amp
