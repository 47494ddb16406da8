// Gathers a strip of a left operand that is not a strided matrix. The patches of a convolution are
// one: their rows run over the places, and their columns over the taps and the channels.
#pragma once

#include "cpu/gemm_strip.h"

namespace amp::gemm {

// Element (i, j) of the operand is `rows[i] + columns[j]` elements from its start.
struct Gather {
  const int64_t *rows = nullptr, *columns = nullptr;
  bool is_transposed = false;  // whether neighbours in memory are in one column, and not in one row

  explicit operator bool() const { return rows; }
  Gather at(int64_t row, int64_t column) const {
    return rows ? Gather{rows + row, columns + column, is_transposed} : *this;
  }
};

// `To` is float, or the same as `From`.
template <class From, class To>
AMP_INLINE void copy_run(const From* from, To* to, int64_t count) {
  const auto copy_vector = [&](int64_t i) {
    if constexpr (std::is_same_v<To, float>) simd::store(to + i, simd::load(from + i));
    else simd::write(to + i, simd::read<simd::Halves>(from + i));
  };
  if (count < kLanes) {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
    return;
  }
  for (int64_t i = 0; i < count - kLanes; i += kLanes) copy_vector(i);
  copy_vector(count - kLanes);  // it overlaps its neighbour, in place of a tail
}

// Fills a matrix of contiguous rows, one run of adjacent columns at a time.
template <class From, class To>
void gather_rows(const From* from, const int64_t* rows, const int64_t* columns, Extent extent,
                 To* to, int64_t row_stride) {
  for (int64_t first = 0, end = 1; first < extent.columns; first = end++) {
    while (end < extent.columns && columns[end] == columns[end - 1] + 1) ++end;
    for (int64_t i = 0; i < extent.rows; ++i) {
      copy_run(from + rows[i] + columns[first], to + i * row_stride + first, end - first);
    }
  }
}

// `staged` has room for `kStripRows` rows of words, and `space` is as for `prepare_strip`.
template <class Product>
Strip gather_strip(const View& left, const Gather& g, Extent extent, float* staged, float* space) {
  constexpr bool kIsPaired = Product::kPerWord == 2;
  using To = std::conditional_t<kIsPaired, BFloat16, float>;
  const int64_t stride = g.is_transposed ? Product::kStripRows
                                         : words_in<Product>(extent.columns) * Product::kPerWord;
  const auto fill = [&](const auto* from) {
    To* const to = reinterpret_cast<To*>(staged);
    if (!g.is_transposed) return gather_rows(from, g.rows, g.columns, extent, to, stride);
    gather_rows(from, g.columns, g.rows, {extent.columns, extent.rows}, to, stride);
  };
  View x = {reinterpret_cast<char*>(staged), kIsPaired ? left.format : Format::float32, stride, 1};
  x = g.is_transposed ? x.transposed() : x;
  if constexpr (kIsPaired) {
    fill(reinterpret_cast<const BFloat16*>(left.data));
    return prepare_strip<Product>(x, extent, space);
  } else {
    AMP_DISPATCH_FLOAT(left.format, fill(reinterpret_cast<const T*>(left.data)));
    constexpr int64_t kBytes = sizeof(float);
    return {x.data, x.row_stride * kBytes, x.column_stride * kBytes, kLeftPanel * x.row_stride * kBytes};
  }
}

}  // namespace amp::gemm
