// The arithmetic of a matrix product: one block of sums, held in registers.
//
// The summed axis is counted in 32-bit words. A word is one float for `FloatProduct`, and two
// neighbouring bfloat16 values for `PairProduct`, so both share their packing and their loops.
// So does the product of int8 codes in gemm_integer.h.
#pragma once

#include "cpu/lookahead.h"

namespace amp::gemm {

using simd::Floats;
using simd::kLanes;

// The block is kRows by kVectors registers. With the operands, that fills the register file.
constexpr int kRows = 6;
constexpr int kVectors = kLanes == 16 ? 4 : 2;
constexpr int kColumns = kVectors * kLanes;

// A product that `kIsScaled` has `Scales`. The kernel applies them to each slab's sums if it
// `kIsBlockwise`, and to the finished sums if it `kIsInteger`. For the others a later pass does.
template <class Product>
constexpr bool kIsScaled = false;
template <class Product>
constexpr bool kIsBlockwise = false;
template <class Product>
constexpr bool kIsInteger = false;

// Each sum is multiplied by the scales of its row and its column. An integer one first loses its
// row's offset. `columns` can be read a vector past its end.
struct Scales {
  const float *rows, *columns;
  const unsigned* offsets;
  // For a `Blockwise` product, each `terms` of the summed axis have their own, `pitch` further on.
  int64_t terms, pitch;

  Scales at(int64_t row, int64_t column) const {
    return rows ? Scales{rows + row, columns + column, offsets + row, terms, pitch} : *this;
  }
  Scales of_term(int64_t k) const {
    return {rows + k / terms * pitch, columns + k / terms * pitch, offsets, terms, pitch};
  }
  AMP_INLINE Floats apply(Floats sums, int64_t row, int64_t column) const {
    return sums * (rows[row] * simd::load(columns + column));
  }
  AMP_INLINE Floats apply(simd::Words sums, int64_t row, int64_t column) const {
    return apply(__builtin_convertvector(simd::Ints(sums - offsets[row]), Floats), row, column);
  }
};

// out = earlier + left @ right
struct Block {
  const char* left;
  int64_t left_row_bytes, left_word_bytes;
  const float* right;  // kColumns words to a row
  int64_t words;
  const float* earlier;  // the sums over earlier words, or null
  int64_t earlier_stride;
  View out;  // with contiguous rows
  Lookahead* ahead = nullptr;  // for the AMX kernel to advance
  Scales scales = {};          // for finished integer sums, and for a `Blockwise` product
};

template <class Sums, int Rows, int Vectors>
AMP_INLINE void scale_sums(Sums (&sums)[Rows][Vectors], const Scales& scales) {
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int row = i / Vectors, v = i % Vectors;
    sums[row][v] = Sums(scales.apply(sums[row][v], row, v * kLanes));
  }
}

template <class T, class Sums, int Rows, int Vectors>
AMP_INLINE void store_sums(const Sums (&sums)[Rows][Vectors], const View& out) {
  T* const data = reinterpret_cast<T*>(out.data);
  const int64_t stride = out.row_stride;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int row = i / Vectors, v = i % Vectors;
    simd::store(data + row * stride + v * kLanes, Floats(sums[row][v]));
  }
}

template <class Product, int Rows, int Vectors>
__attribute__((noinline)) void multiply_block(const Block& block) {
  using Sums = typename Product::Sums;
  Sums sums[Rows][Vectors] = {};
  const char* left = block.left;
  const float* right = block.right;
  const auto add_word = [&]() __attribute__((always_inline)) {
    Floats b[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b[v] = simd::load(right + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Floats a = simd::splat(simd::read<float>(left + row * block.left_row_bytes));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] = Product::add(sums[row][v], a, b[v]);
    }
    left += block.left_word_bytes;
    right += kColumns;
  };
  int64_t words = block.words;
  // Where a word has only twelve products, the loop's own instructions would hold them up.
  // Unrolled in the source, the loop would have its sums moved between registers, and spilled.
  if constexpr (kVectors == 2 && Rows * Vectors == 12) {
#pragma GCC unroll 2
    for (; words > 0; --words) add_word();
  }
  for (; words > 0; --words) add_word();
  if constexpr (kIsBlockwise<Product>) scale_sums(sums, block.scales);
  if (block.earlier) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int row = i / Vectors, v = i % Vectors;
      sums[row][v] += simd::read<Sums>(block.earlier + row * block.earlier_stride + v * kLanes);
    }
  }
  if constexpr (!std::is_same_v<Sums, Floats>) {
    // Integer sums that come with no scales are not finished, and are stored as bits.
    if (!block.scales.rows) return store_sums<float>(sums, block.out);
    scale_sums(sums, block.scales);
  }
  AMP_DISPATCH_FLOAT(block.out.format, store_sums<T>(sums, block.out));
}

using BlockKernel = void (*)(const Block&);

template <class Product, int Rows>
BlockKernel kernel_with_rows(int vectors) {
  if constexpr (kVectors == 4) {
    if (vectors == 4) return multiply_block<Product, Rows, 4>;
    if (vectors == 3) return multiply_block<Product, Rows, 3>;
  }
  return vectors == 2 ? multiply_block<Product, Rows, 2> : multiply_block<Product, Rows, 1>;
}

// What the loops around a kernel need to know of it. gemm_amx.h has another such type.
template <class Product>
struct VectorProduct {
  using Sums = Floats;
  static constexpr bool kUsesTiles = false;
  // Packed operands have a multiple of this many words.
  static constexpr int kWordStep = 1;
  // These limits keep a task's packed right operand in L2, which is smaller without AVX-512.
  static constexpr int64_t kMaxWords = kLanes == 16 ? 512 : 256;
  static constexpr Extent kMaxRectangle = {1024, 256};
  // The rows of the left operand that meet one panel of the right before the next.
  static constexpr int64_t kStripRows = kLanes == 16 ? 96 : 24;

  struct Registers {};  // they need no setting up

  // Only these heights are compiled. An edge of 3 or 5 rows takes two blocks.
  static constexpr int block_height(int64_t rows_left) {
    return rows_left >= kRows ? kRows : rows_left >= 4 ? 4 : rows_left >= 2 ? 2 : 1;
  }

  static void multiply(const Block& block, int rows, int vectors) {
    switch (rows) {
      case kRows: return kernel_with_rows<Product, kRows>(vectors)(block);
      case 4: return kernel_with_rows<Product, 4>(vectors)(block);
      case 2: return kernel_with_rows<Product, 2>(vectors)(block);
      default: return kernel_with_rows<Product, 1>(vectors)(block);
    }
  }
};

struct FloatProduct : VectorProduct<FloatProduct> {
  static constexpr int kPerWord = 1;
  static AMP_INLINE Floats add(Floats sum, Floats a, Floats b) { return simd::fma(a, b, sum); }
};

#ifdef __AVX512BF16__
// The instruction treats subnormal inputs as zero, and flushes subnormal sums.
struct PairProduct : VectorProduct<PairProduct> {
  static constexpr int kPerWord = 2;
  static AMP_INLINE Floats add(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};
#endif

// The same arithmetic, for a problem that has scales.
template <class Product>
struct Scaled : Product {};

// The same, where the scales change along the summed axis. A slab is then `Scales::terms` long,
// which must be whole vectors of words unless it is the whole axis.
template <class Product>
struct Blockwise : VectorProduct<Blockwise<Product>> {
  static constexpr int kPerWord = Product::kPerWord;
  static AMP_INLINE Floats add(Floats sum, Floats a, Floats b) { return Product::add(sum, a, b); }
};

template <class Product>
constexpr bool kIsScaled<Scaled<Product>> = true;
template <class Product>
constexpr bool kIsScaled<Blockwise<Product>> = true;
template <class Product>
constexpr bool kIsBlockwise<Blockwise<Product>> = true;

template <class Product>
constexpr int64_t words_in(int64_t elements) {
  return round_up(ceil_div(elements, Product::kPerWord), Product::kWordStep);
}

}  // namespace amp::gemm
