// A matrix times one vector, or a few. Each element of the matrix is read once, so packing it would
// double the work, and memory sets the speed. A thread therefore reads the matrix in the order in
// which it lies: taking neighbouring rows side by side defeats the processor's prefetcher.
#pragma once

#include "cpu/gemm.h"

namespace amp::gemm {

constexpr int kMaxVectors = 4;
// A task covers at most this much of either axis at a time, so that its floats stay in cache.
constexpr int64_t kVectorTile = 4 * kTile;
constexpr int64_t kVectorTask = 1 << 15;  // elements of the matrix

// sums[v] += row . x[v], where x has `Vectors` rows of `depth` floats, and sums are `pitch` apart.
template <int Vectors, class T>
AMP_INLINE void add_dots(const T* row, const float* x, int64_t depth, float* sums, int64_t pitch) {
  constexpr int kChains = Vectors == 1 ? 4 : 2;  // enough to hide the latency of an addition
  Floats lanes[kChains][Vectors] = {};
  const auto add = [&](int chain, int64_t k) __attribute__((always_inline)) {
    const Floats a = simd::load(row + k);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      lanes[chain][v] = simd::fma(a, simd::load(x + v * depth + k), lanes[chain][v]);
    }
  };
  int64_t k = 0;
  for (; k + kChains * kLanes <= depth; k += kChains * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) add(chain, k + chain * kLanes);
  }
  for (; k + kLanes <= depth; k += kLanes) add(0, k);
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
#pragma GCC unroll 4
    for (int chain = 1; chain < kChains; ++chain) lanes[0][v] += lanes[chain][v];
    float sum = k ? simd::sum(lanes[0][v]) : 0;
    for (int64_t j = k; j < depth; ++j) sum = mad(widen(row[j]), x[v * depth + j], sum);
    sums[v * pitch] += sum;
  }
}

// sums[v] += x[v][j] * column j, for `Columns` contiguous columns whose numbers are `gap` apart.
// Inlined, its loop would be interleaved with the next call's.
template <int Vectors, int Columns, class T>
__attribute__((noinline)) void add_columns(const T* matrix, int64_t stride, int64_t gap,
                                           const float* __restrict x, int64_t depth,
                                           float* __restrict sums, int64_t rows) {
  int64_t i = 0;
  for (; i + kLanes <= rows; i += kLanes) {
    Floats lanes[Vectors] = {};
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) {
      const Floats a = simd::load(matrix + j * gap * stride + i);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        lanes[v] = simd::fma(a, simd::splat(x[v * depth + j * gap]), lanes[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      simd::store(sums + v * rows + i, simd::load(sums + v * rows + i) + lanes[v]);
    }
  }
  for (; i < rows; ++i) {
    for (int v = 0; v < Vectors; ++v) {
      float sum = 0;
      for (int j = 0; j < Columns; ++j) {
        sum = mad(widen(matrix[j * gap * stride + i]), x[v * depth + j * gap], sum);
      }
      sums[v * rows + i] += sum;
    }
  }
}

// Leaves the transpose of the product in `sums`. `staged` has room for a tile of each vector.
template <int Vectors, class T>
void sum_vectors(const Problem& p, float* staged, float* sums) {
  constexpr int kStreams = 4;  // far apart, and so each is prefetched
  memset(sums, 0, Vectors * p.m * sizeof(float));
  for (int64_t start = 0; start < p.k; start += kVectorTile) {
    const int64_t depth = min(kVectorTile, p.k - start);
    const float* x = gather(p.right.at(start, 0).transposed(), {Vectors, depth}, staged);
    const T* a = reinterpret_cast<const T*>(p.left.at(0, start).data);
    if (const int64_t stride = p.left.row_stride; p.left.column_stride == 1) {
      for (int64_t i = 0; i < p.m; ++i) add_dots<Vectors>(a + i * stride, x, depth, sums + i, p.m);
      continue;
    }
    const int64_t step = p.left.column_stride, gap = depth / kStreams;
    for (int64_t j = 0; j < gap; ++j) {
      add_columns<Vectors, kStreams>(a + j * step, step, gap, x + j, depth, sums, p.m);
    }
    for (int64_t j = gap * kStreams; j < depth; ++j) {
      add_columns<Vectors, 1>(a + j * step, step, 0, x + j, depth, sums, p.m);
    }
  }
}

template <class T>
void sum_vectors_as(const Problem& p, float* staged, float* sums) {
  constexpr decltype(&sum_vectors<1, T>) kByCount[kMaxVectors] = {
      sum_vectors<1, T>, sum_vectors<2, T>, sum_vectors<3, T>, sum_vectors<4, T>};
  kByCount[p.n - 1](p, staged, sums);
}

inline bool is_matrix_times_vector(const Problem& p) {
  // With more vectors than these, or in short runs, packing for the blocked kernel pays.
  if (p.left.column_stride == 1) return p.n == 1 || (p.n <= min(kMaxVectors, p.m) && p.k >= 64);
  return p.left.row_stride == 1 && (p.n == 1 || (p.n == 2 && p.m >= 64));
}

// Contiguous columns are shared out in slabs, whose sums are then added up. The slabs set the
// order of that sum, so their number depends on the shape alone.
inline int64_t slabs_for(const Problem& p) {
  const int64_t tasks = p.m * p.k / kVectorTask;
  if (tasks < 2 || p.k < 128 || p.m > 2 * kVectorTile) return 1;
  return tasks < 32 ? 2 : 4;
}

// Returns false if memory runs out.
inline bool multiply_vector(const Batch& all) {
  const Problem& first = all.first;
  const bool by_rows = first.left.column_stride == 1;
  const int64_t slabs = by_rows ? 1 : slabs_for(first), depth = ceil_div(first.k, slabs);
  // Columns are read in long pieces, so they are cut no finer than the threads need.
  const int64_t share = by_rows ? 0 : ceil_div(first.m, ceil_div(pool.threads, slabs));
  const int64_t wanted = round_up(max(share, ceil_div(kVectorTask, depth)), 32);
  const int64_t rows = min(min(wanted, first.m), kVectorTile), pieces = ceil_div(first.m, rows);
  const int64_t parts = all.batch.size() * pieces, grain = ceil_div(kVectorTask, rows * depth);

  const int64_t staged_size = round_up(min(depth, kVectorTile) * first.n, kLanes);
  const int64_t sums_size = round_up(rows * first.n, kLanes), own_size = staged_size + sums_size;
  const int64_t shared_size = slabs > 1 ? parts * slabs * sums_size : 0;
  const int64_t threads = min(pool.threads, ceil_div(parts * slabs, grain));
  const memory::Scratch<float> scratch(shared_size + threads * own_size);
  if (!scratch.data()) return false;

  const auto part_at = [&](int64_t index, int64_t start) {
    const Problem p = all[index / pieces];
    const int64_t row = index % pieces * rows;
    return Problem{p.out.at(row, 0),     p.left.at(row, start), p.right.at(start, 0),
                   min(rows, p.m - row), p.n,                   min(depth, p.k - start)};
  };
  const auto finish = [](const Problem& p, float* sums) {
    transfer(view_of(sums, p.m), p.out.transposed(), {p.n, p.m});
  };
  parallel_ranges(parts * slabs, grain, [&](int64_t begin, int64_t end, int thread) {
    float* const own = scratch.data() + shared_size + thread * own_size;
    for (int64_t task = begin; task < end; ++task) {
      const Problem part = part_at(task / slabs, task % slabs * depth);
      float* const sums = slabs > 1 ? scratch.data() + task * sums_size : own + staged_size;
      AMP_DISPATCH_FLOAT(part.left.format, sum_vectors_as<T>(part, own, sums));
      if (slabs == 1) finish(part, sums);
    }
  });
  parallel_for(slabs > 1 ? parts : 0, [&](int64_t index, int) {
    const Problem part = part_at(index, 0);
    float* const sums = scratch.data() + index * slabs * sums_size;
    for (int64_t slab = 1; slab < slabs; ++slab) {
#pragma omp simd
      for (int64_t i = 0; i < part.m * part.n; ++i) sums[i] += sums[slab * sums_size + i];
    }
    finish(part, sums);
  });
  return true;
}

}  // namespace amp::gemm
