// Rearranges an operand of a matrix product into the order in which the kernel reads it, and
// widens it on the way. This is the only place where its format and strides matter.
#pragma once

#include "cpu/gemm_kernel.h"

namespace amp::gemm {

// An operand as lanes (rows of the left one, columns of the right one) by words. It is cut into
// panels of `Width` lanes, and within a panel each word's lanes are contiguous.
template <int Width>
struct Panels {
  float* data;
  int64_t words;

  float* at(int64_t lane, int64_t word) const {
    return data + (lane / Width * words + word) * Width + lane % Width;
  }
};

// Reads words of `PerWord` elements, whose neighbours along the summed axis are `step` apart.
// The last word of a lane may have a smaller `count` of them.
template <int PerWord, class T>
struct Reader {
  using Element = T;

  static AMP_INLINE float one(const T* x, int64_t step, int64_t count) {
    if constexpr (PerWord == 1) return widen(*x);
    else return from_bits(x->bits | (count > 1 ? unsigned(x[step].bits) << 16 : 0));
  }

  static AMP_INLINE Floats across_lanes(const T* x, int64_t step) {
    if constexpr (PerWord == 1) return simd::load(x);
    const auto bits = [](const T* at) { return simd::extend(simd::read<simd::Halves>(at)); };
    return Floats(bits(x) | bits(x + step) << 16);
  }

  static AMP_INLINE Floats along_lane(const T* x) {
    return PerWord == 1 ? simd::load(x) : simd::read<Floats>(x);
  }
};

// Reads floats as `Reader` would read them after a cast to `T`.
template <int PerWord, class T>
struct RoundingReader {
  using Element = float;
  using Narrow = Reader<PerWord, T>;

  static AMP_INLINE float one(const float* x, int64_t step, int64_t count) {
    const T pair[] = {narrow<T>(*x), narrow<T>(count > 1 ? x[step] : 0)};
    return Narrow::one(pair, 1, PerWord);
  }

  static AMP_INLINE Floats across_lanes(const float* x, int64_t step) {
    T rounded[PerWord * kLanes];
    for (int i = 0; i < PerWord; ++i) simd::store(rounded + i * kLanes, simd::load(x + i * step));
    return Narrow::across_lanes(rounded, kLanes);
  }

  static AMP_INLINE Floats along_lane(const float* x) {
    T rounded[PerWord * kLanes];
    for (int i = 0; i < PerWord; ++i) simd::store(rounded + i * kLanes, simd::load(x + i * kLanes));
    return Narrow::along_lane(rounded);
  }
};

#ifdef __AVX512BF16__
// The conversion flushes subnormals to zero, which the product would do anyway.
template <>
AMP_INLINE Floats RoundingReader<2, BFloat16>::along_lane(const float* x) {
  return Floats(_mm512_cvtne2ps_pbh(simd::load(x + kLanes), simd::load(x)));
}

template <>
AMP_INLINE Floats RoundingReader<2, BFloat16>::across_lanes(const float* x, int64_t step) {
  const simd::Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512bh halves = _mm512_cvtne2ps_pbh(simd::load(x + step), simd::load(x));
  return Floats(_mm512_permutexvar_epi16(__m512i(lane | (lane + 16) << 16), __m512i(halves)));
}
#endif

template <int PerWord, class Read, int Width>
void pack_as(const View& from, Extent extent, const Panels<Width> to) {
  using T = typename Read::Element;
  const int64_t lanes = extent.rows, depth = extent.columns;
  const int64_t lane_stride = from.row_stride, step = from.column_stride;
  const T* const data = reinterpret_cast<const T*>(from.data);
  const auto source = [&](int64_t lane, int64_t word) {
    return data + lane * lane_stride + word * PerWord * step;
  };

  // Whole vectors, along whichever axis is contiguous.
  const int64_t fast_lanes = lanes / kLanes * kLanes;
  int64_t fast_words = 0;
  if (lane_stride == 1) {
    fast_words = depth / PerWord;
    for (int64_t word = 0; word < fast_words; ++word) {
      for (int64_t panel = 0; panel < fast_lanes; panel += Width) {
        float* out = to.at(panel, word);
#pragma GCC unroll 4
        for (int lane = 0; lane < Width; lane += kLanes) {
          if (panel + lane == fast_lanes) break;
          simd::store(out + lane, Read::across_lanes(source(panel + lane, word), step));
        }
      }
    }
  } else if (step == 1) {
    fast_words = depth / PerWord / kLanes * kLanes;
    for (int64_t lane = 0; lane < fast_lanes; lane += kLanes) {
      for (int64_t word = 0; word < fast_words; word += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = Read::along_lane(source(lane + i, word));
        simd::transpose(square);
        float* out = to.at(lane, word);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) simd::store(out + i * Width, square[i]);
      }
    }
  }

  // Pack the edges. Spare lanes are zeroed, since a stale subnormal there could be slow.
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    const int64_t count = min(kLanes, lanes - lane);
    for (int64_t word = lane < fast_lanes ? fast_words : 0; word < to.words; ++word) {
      float* out = to.at(lane, word);
      const int64_t elements = min(PerWord, depth - word * PerWord);
      simd::store(out, Floats{});
      if (elements <= 0) continue;
#pragma GCC unroll 1
      for (int64_t i = 0; i < count; ++i) {
        out[i] = Read::one(source(lane + i, word), step, elements);
      }
    }
  }
}

// Packs `from`, whose rows become the lanes.
template <class Product, int Width>
void pack(const View& from, Extent extent, const Panels<Width>& to) {
  static_assert(Width % kLanes == 0);
  if constexpr (kIsInteger<Product>) pack_as<Product::kPerWord, typename Product::LeftReader>(from, extent, to);
  else if constexpr (Product::kPerWord == 2) pack_as<2, Reader<2, BFloat16>>(from, extent, to);
  else AMP_DISPATCH_FLOAT(from.format, pack_as<1, Reader<1, T>>(from, extent, to));
}

// Copies bfloat16 elements into contiguous rows of `words` words, which zeros fill up.
inline void pack_rows(const View& from, Extent extent, float* to, int64_t words) {
  const auto* const data = reinterpret_cast<const BFloat16*>(from.data);
  const int64_t depth = extent.columns, step = from.column_stride;
  Extent fast = {};
  if (from.row_stride == 1 && step != 1) {
    fast = {extent.rows / kLanes * kLanes, depth / (2 * kLanes) * (2 * kLanes)};
    for (int64_t k = 0; k < fast.columns; k += 2 * kLanes) {
      for (int64_t row = 0; row < fast.rows; row += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = Reader<2, BFloat16>::across_lanes(data + row + (k + 2 * i) * step, step);
        }
        simd::transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) simd::store(to + (row + i) * words + k / 2, square[i]);
      }
    }
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    const BFloat16* const in = data + row * from.row_stride;
    auto* const out = reinterpret_cast<BFloat16*>(to + row * words);
    if (depth < 2 * words) simd::store(to + (row + 1) * words - kLanes, Floats{});
    if (step == 1) memcpy(out, in, depth * sizeof(BFloat16));
    else for (int64_t k = row < fast.rows ? fast.columns : 0; k < depth; ++k) out[k] = in[k * step];
  }
}

// Packs float32 elements as if they had been cast to a 16-bit format.
template <class Product, int Width>
void pack_rounded(const View& from, Format format, Extent extent, const Panels<Width>& to) {
  if constexpr (Product::kPerWord == 2) pack_as<2, RoundingReader<2, BFloat16>>(from, extent, to);
  else AMP_DISPATCH_NARROW(format, pack_as<1, RoundingReader<1, T>>(from, extent, to));
}

}  // namespace amp::gemm
