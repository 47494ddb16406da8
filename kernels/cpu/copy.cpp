// Casts and copies, which go from format to format without passing through a tile of floats.
#include "cpu/layout.h"

namespace amp {
namespace {

using Convert = void (*)(const char* from, char* to, int64_t count);
using Move = void (*)(const char* from, int64_t from_stride, char* to, int64_t to_stride,
                      int64_t count);

template <class From, class To>
void convert_run(const char* from, char* to, int64_t count) {
  convert(reinterpret_cast<const From*>(from), reinterpret_cast<To*>(to), count);
}

template <class Bits>
void move_run(const char* source, int64_t from_stride, char* target, int64_t to_stride,
              int64_t count) {
  const Bits* __restrict from = reinterpret_cast<const Bits*>(source);
  Bits* __restrict to = reinterpret_cast<Bits*>(target);
  if (from_stride == 0 && to_stride == 1) {
    const Bits value = *from;
    for (int64_t i = 0; i < count; ++i) to[i] = value;
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

Convert converter(Format from, Format to) {
  Convert chosen = nullptr;
  with_type(from, [&](auto source) {
    with_type(to, [&](auto target) { chosen = convert_run<decltype(source), decltype(target)>; });
  });
  return chosen;
}

Move mover(Format format) {
  const int size = size_of(format);
  return size == 4 ? move_run<uint32_t> : size == 2 ? move_run<uint16_t> : move_run<uint8_t>;
}

// Elements are lined up on the way, so that the conversion still runs on whole vectors.
void convert_strided(Convert convert, const View& from, const View& to, int64_t count) {
  constexpr int kBatch = 256;
  alignas(64) char before[kBatch * sizeof(float)], after[kBatch * sizeof(float)];
  if (from.column_stride == 0) {
    convert(from.data, after, 1);
    return mover(to.format)(after, 0, to.data, to.column_stride, count);
  }
  for (int64_t i = 0; i < count; i += kBatch) {
    const int64_t batch = min(kBatch, count - i);
    char *const source = from.at(0, i).data, *const target = to.at(0, i).data;
    const bool gathers = from.column_stride != 1, scatters = to.column_stride != 1;
    if (gathers) mover(from.format)(source, from.column_stride, before, 1, batch);
    convert(gathers ? before : source, scatters ? after : target, batch);
    if (scatters) mover(to.format)(after, 1, target, to.column_stride, batch);
  }
}

// Whether a copy is better made column by column: its rows are tiny, or cut across memory.
bool prefers_columns(const View& from, const View& to, Extent extent) {
  if (min(extent.rows, extent.columns) < 8) return extent.rows > extent.columns;
  return max(magnitude(from.row_stride), magnitude(to.row_stride)) <
         max(magnitude(from.column_stride), magnitude(to.column_stride));
}

#ifdef AMP_SIMD

// Returns false if it met a NaN, whose payload it may have changed.
template <class T>
bool transpose_squares(const View& from, const View& to, Extent extent) {
  using simd::kLanes;
  bool has_nan = false;
  // The last square overlaps its neighbour, in place of a tail.
  for (int64_t i = 0; i < extent.rows; i += kLanes) {
    for (int64_t j = 0; j < extent.columns; j += kLanes) {
      const int64_t row = min(i, extent.rows - kLanes), column = min(j, extent.columns - kLanes);
      const T* source = reinterpret_cast<const T*>(from.at(row, column).data);
      T* target = reinterpret_cast<T*>(to.at(row, column).data);
      simd::Floats square[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) {
        square[k] = simd::load(source + k * from.column_stride);
        has_nan |= simd::any_nan(square[k], square[k]);
      }
      simd::transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) simd::store(target + k * to.row_stride, square[k]);
    }
  }
  return !has_nan;
}

#endif

// Copies contiguous columns into contiguous rows, in registers. Returns whether it could.
bool transposed(const View& from, const View& to, Extent extent) {
  bool done = false;
#ifdef AMP_SIMD
  if (from.row_stride == 1 && to.column_stride == 1 && from.format == to.format &&
      min(extent.rows, extent.columns) >= simd::kLanes) {
    with_type(from.format, [&](auto type) {
      using T = decltype(type);
      if constexpr (sizeof(T) > 1) done = transpose_squares<T>(from, to, extent);
    });
  }
#endif
  return done;
}

// Moves the longest of the nearby loops into the tile, if the tile's own second loop is short. The
// taps of a grouped convolution make such tiles, which take longer to locate than to copy.
Nest with_tall_tiles(const Nest& nest) {
  if (nest[1].length >= 8 || nest[0].length * nest[1].length >= kTile) return nest;
  int tallest = 1;
  for (int i = 2; i < nest.rank() && nest.size() / nest.size(i + 1) <= 2 * kTaskElements; ++i) {
    if (nest[i].length > nest[tallest].length) tallest = i;
  }
  Nest result;
  result.wrap(nest[0]);
  result.wrap(nest[tallest]);
  for (int i = 1; i < nest.rank(); ++i) {
    if (i != tallest) result.wrap(nest[i]);
  }
  return result;
}

// arrays[0] = arrays[1], which has been broadcast to its shape.
void copy(const Array (&arrays)[2], const AxisOrder& order) {
  const Array &to = arrays[0], &from = arrays[1];
  const Nest nest = with_tall_tiles(nest_over(arrays, 2, order, to.rank));
  const Tiling tiles(nest, kTaskElements);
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

void transfer(View from, View to, Extent extent) {
  if (from.row_stride == from.column_stride * extent.columns &&
      to.row_stride == to.column_stride * extent.columns) {
    extent = {1, extent.size()};
  } else if (transposed(from, to, extent) ||
             transposed(from.transposed(), to.transposed(), {extent.columns, extent.rows})) {
    return;
  } else if (prefers_columns(from, to, extent)) {
    from = from.transposed();
    to = to.transposed();
    extent = {extent.columns, extent.rows};
  }
  const Convert convert = converter(from.format, to.format);
  const Move move = mover(from.format);
  for (int64_t row = 0; row < extent.rows; ++row, from = from.at(1, 0), to = to.at(1, 0)) {
    if (from.column_stride == 1 && to.column_stride == 1) {
      convert(from.data, to.data, extent.columns);
    } else if (from.format == to.format) {
      move(from.data, from.column_stride, to.data, to.column_stride, extent.columns);
    } else {
      convert_strided(convert, from, to, extent.columns);
    }
  }
}

// x.astype(dtype, order="K" if keep_order else "C")
PyObject* cast(PyObject* x, PyObject* dtype, bool keep_order) {
  Array arrays[2];
  Array &out = arrays[0], &in = arrays[1];
  if (!parse_array(x, in)) return decline();
  out = in;
  if (!parse_format(dtype, out.format)) return decline();
  const AxisOrder order = keep_order ? copy_order(in) : AxisOrder(in.rank);
  PyObject* result = new_array(out, order);
  if (result) copy(arrays, order);
  return result;
}

// target[...] = x, for a writable target that does not overlap x. Returns the target.
PyObject* assign(PyObject* target, PyObject* x) {
  Array arrays[2], both;
  Array &to = arrays[0], &from = arrays[1];
  if (!parse_array(target, to) || !parse_operand(x, from) || from.rank > to.rank ||
      !broadcast(arrays, 2, both) || memcmp(both.shape, to.shape, to.rank * sizeof(int64_t))) {
    return decline();
  }
  copy(arrays, copy_order(to));
  Py_IncRef(target);
  return target;
}

AMP_BUILTIN(cast)
AMP_BUILTIN(assign)

}  // namespace amp
