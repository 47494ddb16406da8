// Casts and copies, which go from format to format without passing through a tile of floats.
#include "cpu/layout.h"

namespace amp {
namespace {

template <class T>
AMP_INLINE void move(const T* __restrict from, int64_t from_stride, T* __restrict to,
                     int64_t to_stride, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

// Elements are lined up on the way, so that the conversion still runs on whole vectors.
template <class From, class To>
void convert_strided(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                     int64_t count) {
  if constexpr (std::is_same_v<From, To>) return move(from, from_stride, to, to_stride, count);
  constexpr int kBatch = 64;
  From before[kBatch];
  To after[kBatch];
  for (int64_t i = 0; i < count; i += kBatch) {
    const int64_t batch = min(kBatch, count - i);
    move(from + i * from_stride, from_stride, before, 1, batch);
    convert(before, to_stride == 1 ? to + i : after, batch);
    if (to_stride != 1) move(after, 1, to + i * to_stride, to_stride, batch);
  }
}

template <class From, class To>
void transfer_as(const View& source, const View& target, Extent extent) {
  const From* from = reinterpret_cast<const From*>(source.data);
  To* to = reinterpret_cast<To*>(target.data);
  const int64_t from_stride = source.column_stride, to_stride = target.column_stride;
  if (source.row_stride == from_stride * extent.columns &&
      target.row_stride == to_stride * extent.columns) {
    extent = {1, extent.size()};
  }
  const auto each_row = [&](auto body) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      body(from + row * source.row_stride, to + row * target.row_stride);
    }
  };
  if (from_stride == 1 && to_stride == 1) {
    each_row([&](const From* x, To* out) { convert(x, out, extent.columns); });
  } else if (from_stride == 0 && to_stride == 1) {
    each_row([&](const From* x, To* out) {
      const To value = convert<To>(*x);
      for (int64_t i = 0; i < extent.columns; ++i) out[i] = value;
    });
  } else {
    each_row([&](const From* x, To* out) {
      convert_strided(x, from_stride, out, to_stride, extent.columns);
    });
  }
}

// arrays[0] = arrays[1], which has been broadcast to its shape.
void assign(const Array (&arrays)[2], const AxisOrder& order) {
  const Array &to = arrays[0], &from = arrays[1];
  const Nest nest = nest_over(arrays, 2, order, to.rank);
  const Tiling tiles(nest, kTaskElements / 4);
  const WithoutGil unlocked(nest.size());
  const int64_t grain = tiles.tiles_for(2 * kTaskElements);
  parallel_ranges(tiles.count(), grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      const Tile tile = tiles[i];
      transfer(tile.view(1, from.data, from.format), tile.view(0, to.data, to.format), tile.extent);
    }
  });
}

}  // namespace

void transfer(const View& from, const View& to, Extent extent) {
  with_type(from.format, [&](auto source) {
    with_type(to.format, [&](auto target) {
      transfer_as<decltype(source), decltype(target)>(from, to, extent);
    });
  });
}

// x.astype(dtype, order="K" if keep_order else "C")
AMP_EXPORT PyObject* amp_cast(PyObject* x, PyObject* dtype, bool keep_order) {
  Array arrays[2];
  Array &out = arrays[0], &in = arrays[1];
  if (!parse_array(x, in)) return decline();
  out = in;
  if (!parse_format(dtype, out.format)) return decline();
  const AxisOrder order = keep_order ? copy_order(in) : AxisOrder(in.rank);
  PyObject* result = new_array(out, order);
  if (result) assign(arrays, order);
  return result;
}

// target[...] = x, for a writable target that does not overlap x. Returns the target.
AMP_EXPORT PyObject* amp_assign(PyObject* target, PyObject* x) {
  Array arrays[2], both;
  Array &to = arrays[0], &from = arrays[1];
  if (!parse_array(target, to) || !parse_operand(x, from) || from.rank > to.rank ||
      !broadcast(arrays, 2, both) || memcmp(both.shape, to.shape, to.rank * sizeof(int64_t))) {
    return decline();
  }
  assign(arrays, copy_order(to));
  Py_IncRef(target);
  return target;
}

}  // namespace amp
