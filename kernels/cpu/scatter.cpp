// The gradient of an embedding lookup. Each output row belongs to one task, which adds that row's
// contributions in their original order: no atomics, and the very sums of `np.add.at`.
#include "cpu/memory.h"
#include "cpu/nest.h"

namespace amp {
namespace {

// For each output row, a linked list of the input rows that go to it. -1 ends a list.
struct Sources {
  int64_t* first;
  int64_t* next;
};

// Returns false if an index is out of bounds.
bool link(const intptr_t* indices, int64_t count, int64_t rows, const Sources& sources) {
  for (int64_t row = 0; row < rows; ++row) sources.first[row] = -1;
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t row = indices[i] < 0 ? indices[i] + rows : indices[i];
    if (row < 0 || row >= rows) return false;
    sources.next[i] = sources.first[row];
    sources.first[row] = i;
  }
  return true;
}

void sum_row(const View& in, const Sources& sources, int64_t row, const View& out, int64_t width) {
  alignas(64) float staged[kTile], sums[kTile];
  for (int64_t column = 0; column < width; column += kTile) {
    const Extent extent = {1, min(kTile, width - column)};
    memset(sums, 0, extent.columns * sizeof(float));
    for (int64_t source = sources.first[row]; source >= 0; source = sources.next[source]) {
      const float* x = gather(in.at(source, column), extent, staged);
      for (int64_t i = 0; i < extent.columns; ++i) sums[i] += x[i];
    }
    store(out.format, sums, out.at(row, column).data, extent.columns);
  }
}

// Scatter-adds rows of one element, which need no lists. Returns false for an index out of bounds.
bool add_elements(const View& in, const intptr_t* indices, int64_t count, float* sums,
                  int64_t size) {
  alignas(64) float staged[kTile];
  memset(sums, 0, size * sizeof(float));
  for (int64_t start = 0; start < count; start += kTile) {
    const Extent extent = {1, min(kTile, count - start)};
    const float* x = gather(in.at(start, 0).transposed(), extent, staged);
    for (int64_t i = 0; i < extent.columns; ++i) {
      const int64_t at = indices[start + i] + (indices[start + i] < 0 ? size : 0);
      if (at < 0 || at >= size) return false;
      sums[at] += x[i];
    }
  }
  return true;
}

}  // namespace

// Returns a matrix of `rows` rows of zeros, with each x[i] added to row indices[i].
PyObject* scatter_rows(PyObject* x, const intptr_t* indices, int64_t rows, PyObject* dtype) {
  Array in, out;
  if (!parse_array(x, in) || in.rank != 2 || in.format == Format::boolean || rows < 1 ||
      !parse_format(dtype, out.format)) {
    return decline();
  }
  const int64_t count = in.shape[0], width = in.shape[1];
  out.rank = 2;
  out.shape[0] = rows;
  out.shape[1] = width;
  PyObject* result = new_array(out, AxisOrder(2));
  if (!result) return nullptr;
  const View from = {in.data, in.format, in.strides[0], in.strides[1]};
  if (width == 1) {
    const memory::Scratch<float> sums(rows);
    if (!sums.data()) return out_of_memory(result);
    if (!add_elements(from, indices, count, sums.data(), rows)) {
      Py_DecRef(result);
      return decline();
    }
    store(out.format, sums.data(), out.data, rows);
    return result;
  }
  const memory::Scratch<int64_t> links(rows + count);
  if (!links.data()) return out_of_memory(result);
  const Sources sources = {links.data(), links.data() + rows};
  if (!link(indices, count, rows, sources)) {
    Py_DecRef(result);
    return decline();
  }

  const View to = {out.data, out.format, width, 1};
  const WithoutGil unlocked(in.size() + out.size());
  const int64_t grain = ceil_div(kTaskElements, width * (1 + count / rows));
  parallel_ranges(rows, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) sum_row(from, sources, row, to, width);
  });
  return result;
}

AMP_BUILTIN(scatter_rows)

}  // namespace amp
