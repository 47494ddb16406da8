// Gets rows of a product's left operand ready for the kernel, in place if their layout allows it.
#pragma once

#include "cpu/gemm_pack.h"

namespace amp::gemm {

constexpr int kLeftPanel = 3 * kLanes;  // whole vectors, and whole blocks of rows
static_assert(kLeftPanel % kRows == 0);

// A strip of the left operand, as the kernel reads it.
struct Strip {
  const char* data;
  int64_t row_bytes, word_bytes;
  int64_t panel_bytes;  // from one kLeftPanel rows to the next

  static Strip of_rows(const void* data, int64_t row_bytes) {
    return {static_cast<const char*>(data), row_bytes, sizeof(float), kLeftPanel * row_bytes};
  }
  const char* at(int64_t row) const {
    return data + row / kLeftPanel * panel_bytes + row % kLeftPanel * row_bytes;
  }
};

// Describes what `pack_strip` has left in `space`.
template <class Product>
Strip packed_strip(const float* space, int64_t words) {
  if constexpr (Product::kUsesTiles) return Strip::of_rows(space, words * sizeof(float));
  constexpr int64_t kWordBytes = kLeftPanel * sizeof(float);
  return {reinterpret_cast<const char*>(space), sizeof(float), kWordBytes, words * kWordBytes};
}

template <class Product>
Strip pack_strip(const View& left, Extent extent, float* space) {
  const int64_t words = words_in<Product>(extent.columns);
  if constexpr (Product::kUsesTiles) pack_rows(left, extent, space, words);
  else pack<Product>(left, extent, Panels<kLeftPanel>{space, words});
  return packed_strip<Product>(space, words);
}

// There must be a whole vector of words.
template <class Product>
void widen_row(const View& row, float* to, int64_t words) {
  if constexpr (kIsInteger<Product>) {
    const auto* const codes = reinterpret_cast<const int8_t*>(row.data);
    for (int64_t next = 0; next < words; next += kLanes) {
      const int64_t word = min(next, words - kLanes);  // the last overlaps, in place of a tail
      simd::store(to + word, Product::LeftReader::along_lane(codes + word * Product::kPerWord));
    }
  } else {
    load(row.format, row.data, to, words);
  }
}

// Contiguous rows are read where they lie, or only widened. Any others are packed.
template <class Product>
Strip prepare_strip(const View& left, Extent extent, float* space) {
  const int64_t words = words_in<Product>(extent.columns), size = size_of(left.format);
  if (left.column_stride == 1 && extent.columns == words * Product::kPerWord) {
    const bool are_words = size * Product::kPerWord == sizeof(float);
    // A tile's rows are loaded many times, and would each straddle two cache lines.
    const bool straddles = (uintptr_t(left.data) | left.row_stride * size) % 64 != 0;
    if (Product::kUsesTiles && straddles) return pack_strip<Product>(left, extent, space);
    if (are_words) return Strip::of_rows(left.data, left.row_stride * size);
    if (words >= 2 * kLanes) {
      for (int64_t row = 0; row < extent.rows; ++row) {
        widen_row<Product>(left.at(row, 0), space + row * words, words);
      }
      return Strip::of_rows(space, words * sizeof(float));
    }
  }
  return pack_strip<Product>(left, extent, space);
}

}  // namespace amp::gemm
