// Matrix times vector. Each element of the matrix is used once, so packing it would double the
// work: it is streamed in its own order instead.
#pragma once

#include "cpu/gemm.h"

namespace amp::gemm {

// sums[i] += matrix[i] . x, for `Rows` contiguous rows.
template <int Rows, class T>
AMP_INLINE void add_dots(const T* matrix, int64_t stride, const float* x, int64_t depth,
                         float* sums) {
  Floats lanes[Rows] = {};
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      lanes[i] = simd::fma(simd::load(matrix + i * stride + k), simd::load(x + k), lanes[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) sums[i] += simd::sum(lanes[i]);
  for (; k < depth; ++k) {
    for (int i = 0; i < Rows; ++i) sums[i] = mad(widen(matrix[i * stride + k]), x[k], sums[i]);
  }
}

// sums += x[j] * column j, for `Columns` contiguous columns.
template <int Columns, class T>
AMP_INLINE void add_columns(const T* matrix, int64_t stride, const float* x, int64_t rows,
                            float* __restrict sums) {
  int64_t i = 0;
  for (; i + kLanes <= rows; i += kLanes) {
    Floats sum = {};
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) {
      sum = simd::fma(simd::load(matrix + j * stride + i), simd::splat(x[j]), sum);
    }
    simd::store(sums + i, simd::load(sums + i) + sum);
  }
  for (; i < rows; ++i) {
    float sum = 0;
    for (int j = 0; j < Columns; ++j) sum = mad(widen(matrix[j * stride + i]), x[j], sum);
    sums[i] += sum;
  }
}

constexpr int64_t kVectorTile = 4 * kTile;

// Multiplies a matrix of at most kVectorTile rows by a vector.
template <class T>
void multiply_vector_as(const Problem& p) {
  constexpr int kGroup = 8;
  alignas(64) float staged[kVectorTile], sums[kVectorTile];
  memset(sums, 0, p.m * sizeof(float));
  for (int64_t start = 0; start < p.k; start += kVectorTile) {
    const int64_t depth = min(kVectorTile, p.k - start);
    const float* x = gather(p.right.at(start, 0).transposed(), {1, depth}, staged);
    const T* a = reinterpret_cast<const T*>(p.left.at(0, start).data);
    int64_t i = 0;
    if (const int64_t stride = p.left.row_stride; p.left.column_stride == 1) {
      for (; i + kGroup <= p.m; i += kGroup) {
        add_dots<kGroup>(a + i * stride, stride, x, depth, sums + i);
      }
      for (; i < p.m; ++i) add_dots<1>(a + i * stride, stride, x, depth, sums + i);
    } else {
      const int64_t step = p.left.column_stride;
      for (; i + kGroup <= depth; i += kGroup) {
        add_columns<kGroup>(a + i * step, step, x + i, p.m, sums);
      }
      for (; i < depth; ++i) add_columns<1>(a + i * step, step, x + i, p.m, sums);
    }
  }
  store(p.out.format, sums, p.out.data, p.m);
}

inline bool is_matrix_times_vector(const Problem& p) {
  return p.n == 1 && (p.left.column_stride == 1 || p.left.row_stride == 1);
}

inline void multiply_vector(const Batch& all) {
  const Problem& first = all.first;
  // Contiguous columns are read in long pieces, so they are cut no finer than the threads need.
  const int64_t wanted = first.left.column_stride == 1 ? 0 : ceil_div(first.m, pool.threads);
  const int64_t least = ceil_div(4 * kTaskElements, first.k);
  const int64_t rows = min(round_up(max(wanted, least), 2 * kLanes), kVectorTile);
  const int64_t pieces = ceil_div(first.m, rows);
  const int64_t grain = ceil_div(least, min(rows, first.m));
  parallel_ranges(all.batch.size() * pieces, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) {
      const Problem p = all[task / pieces];
      const int64_t row = task % pieces * rows;
      const Problem part = {p.out.at(row, 0), p.left.at(row, 0), p.right,
                            min(rows, p.m - row), 1, p.k};
      AMP_DISPATCH_FLOAT(p.left.format, multiply_vector_as<T>(part));
    }
  });
}

}  // namespace amp::gemm
