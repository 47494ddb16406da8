// The blocking of a batch of matrix products. A task owns a rectangle of one result and packs
// what it needs by itself, so threads never wait for each other. Each element is summed in the
// same order however the rectangles are cut.
#pragma once

#include "cpu/gemm_pack.h"
#include "cpu/memory.h"

namespace amp::gemm {

// out = left @ right, for (m, k) by (k, n).
struct Problem {
  View out, left, right;
  int64_t m, n, k;

  // The same product, as out.T = right.T @ left.T.
  Problem transposed() const {
    return {out.transposed(), right.transposed(), left.transposed(), n, m, k};
  }
};

// The same product for each iteration of `batch`, whose strides are in the order of those views.
struct Batch {
  Problem first;
  Nest batch;

  Problem operator[](int64_t index) const {
    const Offsets offsets = batch.locate(index);
    return {first.out.shifted(offsets.of[0]), first.left.shifted(offsets.of[1]),
            first.right.shifted(offsets.of[2]), first.m, first.n, first.k};
  }
  Batch transposed() const {
    Batch result = {first.transposed(), {}};
    for (int i = 0; i < batch.rank(); ++i) {
      const Offsets& strides = batch[i].strides;
      result.batch.wrap({batch[i].length, {strides.of[0], strides.of[2], strides.of[1]}});
    }
    return result;
  }
  double multiplications() const { return double(batch.size()) * first.m * first.n * first.k; }
};

constexpr int kLeftPanel = 3 * kLanes;  // whole vectors, and whole blocks of rows
static_assert(kLeftPanel % kRows == 0);

// Sized so that a task's packed right operand stays in L2.
constexpr int64_t kMaxWords = 256;
constexpr Extent kMaxRectangle = {512, 256};
// Less than this takes about as long as handing it to another thread.
constexpr int64_t kTaskMultiplications = 1 << 19;

struct Workspace {
  float *left, *right, *sums;
};

// Whether the kernel can take its words straight from the left operand.
template <class Product>
bool reads_left_in_place(const Problem& p) {
  return p.left.column_stride == 1 && p.k % Product::kPerWord == 0 &&
         size_of(p.left.format) * Product::kPerWord == sizeof(float);
}

// Adds the part of the product from `start` to `start + depth` along the summed axis.
template <class Product>
void multiply_slab(const Problem& p, int64_t start, int64_t depth, const Workspace& space) {
  const int64_t words = ceil_div(depth, Product::kPerWord);
  const Panels<kColumns> right = {space.right, words};
  const Panels<kLeftPanel> left = {space.left, words};
  const bool in_place = reads_left_in_place<Product>(p), is_last = start + depth == p.k;
  pack<Product>(p.right.at(start, 0).transposed(), {p.n, depth}, right);
  if (!in_place) pack<Product>(p.left.at(0, start), {p.m, depth}, left);

  Block block;
  block.words = words;
  block.left_row_bytes = in_place ? p.left.row_stride * size_of(p.left.format) : sizeof(float);
  block.left_word_bytes = (in_place ? 1 : kLeftPanel) * sizeof(float);
  block.earlier_stride = kColumns;
  for (int64_t column = 0; column < p.n; column += kColumns) {
    const int64_t columns = min(kColumns, p.n - column);
    const bool writes_out = is_last && columns % kLanes == 0;
    float* const sums = space.sums + column * p.m;
    block.right = right.at(column, 0);
    for (int64_t row = 0, rows; row < p.m; row += rows) {
      rows = block_height(p.m - row);
      block.left = in_place ? p.left.at(row, start).data : reinterpret_cast<char*>(left.at(row, 0));
      block.earlier = start > 0 ? sums + row * kColumns : nullptr;
      block.out = writes_out ? p.out.at(row, column) : view_of(sums + row * kColumns, kColumns);
      kernel_for<Product>(int(rows), int(ceil_div(columns, kLanes)))(block);
    }
    if (is_last && !writes_out) {
      transfer(view_of(sums, kColumns), p.out.at(0, column), {p.m, columns});
    }
  }
}

// Equal rectangles, as large as the caches allow while every thread has as many as the others.
inline Extent rectangle_for(const Batch& all) {
  const Problem& p = all.first;
  Extent grid = {ceil_div(p.m, kMaxRectangle.rows), ceil_div(p.n, kMaxRectangle.columns)};
  for (;;) {
    const Extent size = {round_up(ceil_div(p.m, grid.rows), kLanes),
                         round_up(ceil_div(p.n, grid.columns), kColumns)};
    const int64_t tasks = all.batch.size() * grid.size();
    if (tasks % pool.threads == 0 || tasks >= 4 * pool.threads || size.size() <= 64 * 64 ||
        all.multiplications() < 2.0 * kTaskMultiplications * tasks) {
      return size;
    }
    ++(size.rows > size.columns || size.columns == kColumns ? grid.rows : grid.columns);
  }
}

// Returns false if memory runs out.
template <class Product>
bool multiply(const Batch& all) {
  const Problem& first = all.first;
  const Extent size = rectangle_for(all);
  const Extent grid = {ceil_div(first.m, size.rows), ceil_div(first.n, size.columns)};
  const int64_t all_words = ceil_div(first.k, Product::kPerWord);
  const int64_t words = round_up(ceil_div(all_words, ceil_div(all_words, kMaxWords)), kLanes);
  const int64_t depth = words * Product::kPerWord;

  const int64_t tasks = all.batch.size() * grid.size();
  const int64_t grain = ceil_div(kTaskMultiplications, size.size() * first.k);
  const int64_t left_size = round_up(size.rows, kLeftPanel) * words;
  const int64_t right_size = size.columns * words;
  const int64_t space_size = left_size + right_size + size.size();
  const memory::Scratch<float> scratch(space_size * min(pool.threads, ceil_div(tasks, grain)));
  if (!scratch.data()) return false;

  parallel_ranges(tasks, grain, [&](int64_t begin, int64_t end, int thread) {
    float* const own = scratch.data() + thread * space_size;
    const Workspace space = {own, own + left_size, own + left_size + right_size};
    for (int64_t task = begin; task < end; ++task) {
      const Problem p = all[task / grid.size()];
      const int64_t row = task % grid.size() / grid.columns * size.rows;
      const int64_t column = task % grid.columns * size.columns;
      const Problem part = {p.out.at(row, column), p.left.at(row, 0), p.right.at(0, column),
                            min(size.rows, p.m - row), min(size.columns, p.n - column), p.k};
      for (int64_t start = 0; start < p.k; start += depth) {
        multiply_slab<Product>(part, start, min(depth, p.k - start), space);
      }
    }
  });
  return true;
}

}  // namespace amp::gemm
