// The arithmetic of a product of int8 codes, whose 32-bit sums are exact.
//
// With VNNI a word is four bytes, and one instruction adds their products. It reads one operand as
// unsigned, so the right one is offset by 128, and 128 times each left row's sum is taken off at the
// end. Without VNNI a word is two codes in 16 bits each: AVX2's product of bytes would saturate.
#pragma once

#include "cpu/gemm.h"

namespace amp::gemm {

using Codes = simd::Words;  // words of codes, or their sums

#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)
constexpr int kCodesPerWord = 4, kRightOffset = 128;
AMP_INLINE Codes load_words(const int8_t* x) { return simd::read<Codes>(x); }
#ifdef __AVX512BW__
AMP_INLINE Codes add_products(Codes sum, Codes left, Codes right) {
  return Codes(_mm512_dpbusd_epi32(__m512i(sum), __m512i(right), __m512i(left)));
}
#else
AMP_INLINE Codes add_products(Codes sum, Codes left, Codes right) {
  return Codes(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(right), __m256i(left)));
}
#endif
#else
constexpr int kCodesPerWord = 2, kRightOffset = 0;
#ifdef __AVX512BW__
AMP_INLINE Codes load_words(const int8_t* x) { return Codes(_mm512_cvtepi8_epi16(simd::read<__m256i>(x))); }
AMP_INLINE Codes add_products(Codes sum, Codes left, Codes right) {
  return sum + Codes(_mm512_madd_epi16(__m512i(left), __m512i(right)));
}
#else
AMP_INLINE Codes load_words(const int8_t* x) { return Codes(_mm256_cvtepi8_epi16(simd::read<__m128i>(x))); }
AMP_INLINE Codes add_products(Codes sum, Codes left, Codes right) {
  sum += Codes(_mm256_madd_epi16(__m256i(left), __m256i(right)));
  asm("" : "+x"(sum));  // or the compiler regroups the additions, and runs out of registers
  return sum;
}
#endif
#endif

// Loads a vector of codes, each sign-extended to a word.
#ifdef __AVX512BW__
AMP_INLINE Codes load_codes(const int8_t* x) { return Codes(_mm512_cvtepi8_epi32(simd::read<__m128i>(x))); }
#else
AMP_INLINE Codes load_codes(const int8_t* x) {
  return Codes(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, simd::read<long long>(x))));
}
#endif

// Reads words of codes as `Reader` reads floats, and adds `Offset`, 0 or 128, to each code.
template <int Offset>
struct CodeReader {
  using Element = int8_t;
  static constexpr int kBits = 32 / kCodesPerWord;
  static constexpr unsigned kMask = (1u << kBits) - 1, kFlipped = Offset * 0x01010101u;

  static AMP_INLINE float one(const int8_t* x, int64_t step, int64_t count) {
    unsigned word = 0;
    for (int i = 0; i < count; ++i) word |= (x[i * step] & kMask) << i * kBits;
    return from_bits(word ^ kFlipped);
  }

  static AMP_INLINE Floats across_lanes(const int8_t* x, int64_t step) {
    Codes words = {};
#pragma GCC unroll 4
    for (int i = 0; i < kCodesPerWord; ++i) words |= (load_codes(x + i * step) & kMask) << i * kBits;
    return Floats(words ^ kFlipped);
  }

  static AMP_INLINE Floats along_lane(const int8_t* x) { return Floats(load_words(x) ^ kFlipped); }
};

// The loops around the kernel only move words, and so treat these as floats too.
struct IntegerProduct : VectorProduct<IntegerProduct> {
  static constexpr int kPerWord = kCodesPerWord;
  using Sums = Codes;
  using LeftReader = CodeReader<0>;
  using RightReader = CodeReader<kRightOffset>;

  static AMP_INLINE Sums add(Sums sum, Floats a, Floats b) { return add_products(sum, Codes(a), Codes(b)); }
};

template <>
constexpr bool kIsInteger<IntegerProduct> = true;
template <>
constexpr bool kIsScaled<IntegerProduct> = true;

// Longer sums could overflow 32 bits.
constexpr int64_t kMaxIntegerDepth = INT32_MAX / (127 * 127);

// A few rows times a weight whose columns are contiguous, as in generating tokens. The weight is
// read once, in the order in which it lies, so memory sets the speed.
template <int Rows>
void multiply_columns(const Problem& p, const float* words, Span columns) {
  constexpr int kStep = kLanes * kCodesPerWord, kChains = Rows == 1 ? 4 : 2;
  constexpr int kAhead = 2048;  // bytes; the processor's own prefetcher stops at each page
  const int64_t steps = p.k / kStep;
  const auto* const left = reinterpret_cast<const int8_t*>(p.left.data);
  for (int64_t column = columns.first; column < columns.end; ++column) {
    const auto* const codes = reinterpret_cast<const int8_t*>(p.right.data) + column * p.right.column_stride;
    Codes sums[kChains][Rows] = {};
    const auto add = [&](int chain, int64_t step) __attribute__((always_inline)) {
      if (chain * kStep % 64 == 0) __builtin_prefetch(codes + step * kStep + kAhead);
      const Codes right = Codes(IntegerProduct::RightReader::along_lane(codes + step * kStep));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        const Codes x = simd::read<Codes>(words + (row * steps + step) * kLanes);
        sums[chain][row] = add_products(sums[chain][row], x, right);
      }
    };
    int64_t step = 0;
    for (; step + kChains <= steps; step += kChains) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) add(chain, step + chain);
    }
    for (; step < steps; ++step) add(0, step);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int chain = 1; chain < kChains; ++chain) sums[0][row] += sums[chain][row];
      unsigned lanes[kLanes], sum = -p.scales.offsets[row];
      simd::write(lanes, sums[0][row]);
#pragma omp simd reduction(+ : sum)
      for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
      for (int64_t k = steps * kStep; k < p.k; ++k) {
        sum += left[row * p.left.row_stride + k] * (codes[k] + kRightOffset);
      }
      const float value = float(int(sum)) * (p.scales.rows[row] * p.scales.columns[column]);
      AMP_DISPATCH_FLOAT(p.out.format, *reinterpret_cast<T*>(p.out.at(row, column).data) = narrow<T>(value));
    }
  }
}

constexpr int kMaxFewRows = 4;

inline bool has_few_rows(const Problem& p) {
  return p.m <= kMaxFewRows && p.left.column_stride == 1 && p.right.row_stride == 1;
}

// Returns false if memory runs out.
inline bool multiply_few_rows(const Problem& p, const Epilogue& epilogue) {
  constexpr int kStep = kLanes * kCodesPerWord;
  constexpr decltype(&multiply_columns<1>) kByRows[kMaxFewRows] = {
      multiply_columns<1>, multiply_columns<2>, multiply_columns<3>, multiply_columns<4>};
  const int64_t steps = p.k / kStep;
  const memory::Scratch<float> words(1 + p.m * steps * kLanes);
  if (!words.data()) return false;
  for (int64_t i = 0; i < p.m * steps; ++i) {
    const auto* const codes = reinterpret_cast<const int8_t*>(p.left.at(i / steps, i % steps * kStep).data);
    simd::write(words.data() + i * kLanes, load_words(codes));
  }
  parallel_ranges(p.n, ceil_div(1 << 16, p.k), [&](int64_t begin, int64_t end, int) {
    kByRows[p.m - 1](p, words.data(), {begin, end});
  });
  if (epilogue.run) epilogue.run(epilogue.context, p);
  return true;
}

}  // namespace amp::gemm
