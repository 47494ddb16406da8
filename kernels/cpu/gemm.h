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

// These limits keep a task's packed right operand in L2.
constexpr int64_t kMaxWords = 256;
constexpr Extent kMaxRectangle = {512, 256};
// The rows of the left operand that are prepared at a time. Processors without AVX-512 have too
// small an L2 for a whole rectangle's.
constexpr int64_t kStripRows = kLanes == 16 ? kMaxRectangle.rows : kLeftPanel;
// A task has at least this much work, since less takes about as long to hand to another thread.
constexpr int64_t kTaskMultiplications = 1 << 19;

// Is called on each finished rectangle of a result, by the thread that has it in its cache.
struct Epilogue {
  void (*run)(const void* context, const Problem& part);
  const void* context;
};

// A rectangle's width is a multiple of this, which is whole blocks and whole fused tiles.
constexpr int64_t kColumnStep = max(kColumns, 32);

struct Workspace {
  float *left, *right, *sums;
};

// A strip of the left operand, as the kernel reads it.
struct Strip {
  const char* data;
  int64_t row_bytes, word_bytes;
  int64_t panel_bytes;  // from one kLeftPanel rows to the next

  const char* at(int64_t row) const {
    return data + row / kLeftPanel * panel_bytes + row % kLeftPanel * row_bytes;
  }
};

// Contiguous rows are read where they lie, or only widened. Any others are packed.
template <class Product>
Strip prepare_strip(const View& left, Extent extent, float* space) {
  const int64_t words = ceil_div(extent.columns, Product::kPerWord), size = size_of(left.format);
  const auto rows_at = [](const void* data, int64_t row_bytes) {
    return Strip{static_cast<const char*>(data), row_bytes, sizeof(float), kLeftPanel * row_bytes};
  };
  if (left.column_stride == 1 && extent.columns % Product::kPerWord == 0) {
    const bool are_words = size * Product::kPerWord == sizeof(float);
    if (are_words) return rows_at(left.data, left.row_stride * size);
    if (extent.columns >= 2 * kLanes) {
      for (int64_t row = 0; row < extent.rows; ++row) {
        load(left.format, left.at(row, 0).data, space + row * words, words);
      }
      return rows_at(space, words * sizeof(float));
    }
  }
  pack<Product>(left, extent, Panels<kLeftPanel>{space, words});
  constexpr int64_t kWordBytes = kLeftPanel * sizeof(float);
  return {reinterpret_cast<char*>(space), sizeof(float), kWordBytes, words * kWordBytes};
}

// Adds the part of the product from `start` to `start + depth` along the summed axis.
template <class Product>
void multiply_slab(const Problem& p, int64_t start, int64_t depth, const Workspace& space) {
  const Panels<kColumns> right = {space.right, ceil_div(depth, Product::kPerWord)};
  pack<Product>(p.right.at(start, 0).transposed(), {p.n, depth}, right);
  const bool is_last = start + depth == p.k;
  Block block;
  block.words = right.words;
  block.earlier_stride = kColumns;
  float* sums = space.sums;
  for (int64_t top = 0; top < p.m; top += kStripRows) {
    const int64_t height = min(kStripRows, p.m - top);
    const Strip left = prepare_strip<Product>(p.left.at(top, start), {height, depth}, space.left);
    block.left_row_bytes = left.row_bytes;
    block.left_word_bytes = left.word_bytes;
    for (int64_t column = 0; column < p.n; column += kColumns, sums += height * kColumns) {
      const int64_t columns = min(kColumns, p.n - column);
      const bool writes_out = is_last && columns % kLanes == 0;
      const View out = p.out.at(top, column);
      block.right = right.at(column, 0);
      for (int64_t row = 0, rows; row < height; row += rows) {
        rows = block_height(height - row);
        block.left = left.at(row);
        block.earlier = start > 0 ? sums + row * kColumns : nullptr;
        block.out = writes_out ? out.at(row, 0) : view_of(sums + row * kColumns, kColumns);
        kernel_for<Product>(int(rows), int(ceil_div(columns, kLanes)))(block);
      }
      if (is_last && !writes_out) transfer(view_of(sums, kColumns), out, {height, columns});
    }
  }
}

// Chooses the largest rectangle that fits the caches and gives each thread as many tasks.
inline Extent rectangle_for(const Batch& all) {
  const Problem& p = all.first;
  Extent grid = {ceil_div(p.m, kMaxRectangle.rows), ceil_div(p.n, kMaxRectangle.columns)};
  for (;;) {
    const Extent size = {round_up(ceil_div(p.m, grid.rows), kLanes),
                         round_up(ceil_div(p.n, grid.columns), kColumnStep)};
    const int64_t tasks = all.batch.size() * grid.size();
    if (tasks % pool.threads == 0 || tasks >= 4 * pool.threads || size.size() <= 64 * 64 ||
        all.multiplications() < 2.0 * kTaskMultiplications * tasks) {
      return size;
    }
    ++(size.rows > size.columns || size.columns == kColumnStep ? grid.rows : grid.columns);
  }
}

// Returns false if memory runs out.
template <class Product>
bool multiply(const Batch& all, const Epilogue& epilogue) {
  const Problem& first = all.first;
  const Extent size = rectangle_for(all);
  const Extent grid = {ceil_div(first.m, size.rows), ceil_div(first.n, size.columns)};
  const int64_t all_words = ceil_div(first.k, Product::kPerWord);
  const int64_t words = round_up(ceil_div(all_words, ceil_div(all_words, kMaxWords)), kLanes);
  const int64_t depth = words * Product::kPerWord;

  const int64_t tasks = all.batch.size() * grid.size();
  const int64_t grain = ceil_div(kTaskMultiplications, size.size() * first.k);
  const int64_t left_size = round_up(min(size.rows, kStripRows), kLeftPanel) * words;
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
      if (epilogue.run) epilogue.run(epilogue.context, part);
    }
  });
  return true;
}

}  // namespace amp::gemm
