// np.matmul on operands of rank 2 or more: its shapes, and the choice of a kernel.
#include "cpu/layout.h"

#ifdef AMP_SIMD
#include "cpu/gemv.h"
#endif

namespace amp {

#ifdef AMP_SIMD

namespace {

View matrix_of(const Array& x) {
  return {x.data, x.format, x.strides[x.rank - 2], x.strides[x.rank - 1]};
}

// (B, T, K) @ (K, N) is one product of B * T rows, if those rows are evenly spaced.
gemm::Batch stack_rows(gemm::Problem p, const Nest& batch) {
  Nest rows;
  rows.wrap({p.m, {p.out.row_stride, p.left.row_stride, 0}});
  rows.wrap(batch[0]);
  if (rows.rank() > 1 || rows[0].strides.of[2] != 0) return {p, batch};
  p.m = rows[0].length;
  p.out.row_stride = rows[0].strides.of[0];
  p.left.row_stride = rows[0].strides.of[1];
  Nest rest;
  for (int i = 1; i < batch.rank(); ++i) rest.wrap(batch[i]);
  return {p, rest};
}

// Describes the products. `arrays` has the result and the two operands, brought to one rank.
gemm::Batch batch_of(const Array* arrays, const AxisOrder& order) {
  const Array &out = arrays[0], &left = arrays[1], &right = arrays[2];
  const int rank = out.rank - 2;
  const gemm::Problem first = {matrix_of(out),  matrix_of(left),     matrix_of(right),
                               out.shape[rank], out.shape[rank + 1], right.shape[rank]};
  return stack_rows(first, nest_over(arrays, 3, order, rank));
}

// Returns false if memory runs out.
bool multiply(const gemm::Batch& all, const gemm::Epilogue& epilogue = {}) {
  const gemm::Problem& p = all.first;
  const bool is_on_left = gemm::is_matrix_times_vector(p);
  const bool is_plain = !p.rounds_right && !p.gather;
  if (is_plain && (is_on_left || gemm::is_matrix_times_vector(p.transposed()))) {
    if (!gemm::multiply_vector(is_on_left ? all : all.transposed())) return false;
    for (int64_t i = 0; epilogue.run && i < all.batch.size(); ++i) {
      epilogue.run(epilogue.context, all[i]);
    }
    return true;
  }
#ifdef AMP_BFLOAT16_PRODUCT
  if (p.left.format == Format::bfloat16 && (p.right.format == Format::bfloat16 || p.rounds_right)) {
    return gemm::multiply<AMP_BFLOAT16_PRODUCT>(all, epilogue);
  }
#endif
  return gemm::multiply<gemm::FloatProduct>(all, epilogue);
}

// Returns the loops over axes `first` to `end` of an array, in C order.
Nest loops_over(const Array& x, int64_t first, int64_t end) {
  Nest nest;
  for (int64_t i = end - 1; i >= first; --i) nest.wrap({x.shape[i], {x.strides[i]}});
  return nest;
}

// Writes the offset of each iteration. An outer loop repeats what the inner ones have written.
void list_offsets(const Nest& nest, int64_t* offsets) {
  offsets[0] = 0;
  for (int64_t axis = 0, inner = 1; axis < nest.rank(); inner *= nest[axis++].length) {
    for (int64_t i = inner; i < inner * nest[axis].length; ++i) {
      offsets[i] = offsets[i - inner] + nest[axis].strides.of[0];
    }
  }
}

}  // namespace

// x.reshape(prod(x.shape[:row_axes]), -1) @ y, without the copy that the reshape would make.
PyObject* matmul_flattened(PyObject* x, int64_t row_axes, PyObject* y, PyObject* dtype) {
  Array out, left, right;
  if (!parse_array(x, left) || !parse_array(y, right) || !parse_format(dtype, out.format) ||
      right.rank != 2 || row_axes < 0 || row_axes > left.rank) {
    return decline();
  }
  const Format formats[] = {out.format, left.format, right.format};
  for (const Format format : formats) {
    if (format == Format::boolean) return decline();
  }
  const Nest rows = loops_over(left, 0, row_axes), columns = loops_over(left, row_axes, left.rank);
  if (columns.size() != right.shape[0]) return decline();
  out.rank = 2;
  const int64_t m = out.shape[0] = rows.size(), n = out.shape[1] = right.shape[1], k = columns.size();
  PyObject* result = new_array(out, AxisOrder(2));
  if (!result) return nullptr;

  const int64_t down = rows[0].strides.of[0], across = columns[0].strides.of[0];
  gemm::Problem p = {matrix_of(out), {left.data, left.format, down, across}, matrix_of(right), m, n, k};
  const memory::Scratch<int64_t> offsets(m + k);
  if (!offsets.data()) return out_of_memory(result);
  if (rows.rank() > 1 || columns.rank() > 1) {
    list_offsets(rows, offsets.data());
    list_offsets(columns, offsets.data() + m);
    p.left.row_stride = p.left.column_stride = 0;
    p.gather = {offsets.data(), offsets.data() + m, down == 1 && (across != 1 || m < k)};
  }
  const gemm::Batch all = {p, {}};
  const bool done = (WithoutGil(all.multiplications() / 8), multiply(all));
  return done ? result : out_of_memory(result);
}

PyObject* matmul(PyObject* x, PyObject* y, PyObject* dtype) {
  Array arrays[3];
  Array &out = arrays[0], &left = arrays[1], &right = arrays[2];
  if (!parse_array(x, left) || !parse_array(y, right) || !parse_format(dtype, out.format) ||
      left.rank < 2 || right.rank < 2 || !broadcast(arrays + 1, 2, out, 2)) {
    return decline();
  }
  for (const Array& array : arrays) {
    if (array.format == Format::boolean) return decline();
  }
  const int batch_rank = out.rank - 2;
  out.shape[batch_rank] = left.shape[batch_rank];
  out.shape[batch_rank + 1] = right.shape[batch_rank + 1];
  if (left.shape[batch_rank + 1] != right.shape[batch_rank]) return decline();

  const AxisOrder order = ufunc_order(arrays + 1, 2, batch_rank);
  PyObject* result = new_array(out, order);
  if (!result) return nullptr;
  const gemm::Batch all = batch_of(arrays, order);
  const bool done = (WithoutGil(all.multiplications() / 8), multiply(all));
  return done ? result : out_of_memory(result);
}

#else

// Without AVX2, widening the operands for NumPy's BLAS is faster than anything written here.
PyObject* matmul(PyObject*, PyObject*, PyObject*) { return decline(); }
PyObject* matmul_flattened(PyObject*, int64_t, PyObject*, PyObject*) { return decline(); }

#endif

AMP_BUILTIN(matmul)
AMP_BUILTIN(matmul_flattened)

}  // namespace amp
