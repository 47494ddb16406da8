// A nest of loops over several strided arrays at once, and its division into tiles.
#pragma once

#include "cpu/arrays.h"
#include "cpu/pool.h"

namespace amp {

constexpr int kMaxArrays = 8;

constexpr int64_t magnitude(int64_t x) { return x < 0 ? -x : x; }

// Holds an offset or a stride for each array, in elements.
struct Offsets {
  int64_t of[kMaxArrays];
};

struct Axis {
  int64_t length;
  Offsets strides;
};

class Nest {
 public:
  // Adds a loop around those already there, or lengthens the outermost if it just continues it.
  void wrap(const Axis& axis) {
    if (axis.length == 1) return;
    if (rank_ > 0 && continues(axes_[rank_ - 1], axis)) {
      axes_[rank_ - 1].length *= axis.length;
    } else {
      axes_[rank_++] = axis;
    }
  }

  int rank() const { return rank_; }

  // Returns the `i`th loop, counting from the innermost. Those beyond the rank have length 1.
  const Axis& operator[](int i) const { return i < rank_ ? axes_[i] : kUnit; }

  // The number of iterations of the loops from `first` outward.
  int64_t size(int first = 0) const {
    int64_t product = 1;
    for (int i = first; i < rank_; ++i) product *= axes_[i].length;
    return product;
  }

  // Returns the arrays' offsets in iteration `index` of the loops from `first` outward.
  Offsets locate(int64_t index, int first = 0) const {
    Offsets offsets = {};
    for (int i = first; i < rank_ && index > 0; index /= axes_[i++].length) {
      advance(offsets, axes_[i], index % axes_[i].length);
    }
    return offsets;
  }

  static void advance(Offsets& offsets, const Axis& axis, int64_t steps) {
    for (int i = 0; i < kMaxArrays; ++i) offsets.of[i] += steps * axis.strides.of[i];
  }

 private:
  static bool continues(const Axis& inner, const Axis& outer) {
    for (int i = 0; i < kMaxArrays; ++i) {
      if (inner.strides.of[i] * inner.length != outer.strides.of[i]) return false;
    }
    return true;
  }

  static constexpr Axis kUnit = {1, {}};
  int rank_ = 0;
  Axis axes_[kMaxRank + 1];
};

// The loops over the first `rank` axes of arrays that have been broadcast to one shape.
inline Nest nest_over(const Array* arrays, int count, const AxisOrder& order, int rank) {
  Nest nest;
  for (int i = rank - 1; i >= 0; --i) {
    Axis axis = {arrays[0].shape[order.axes[i]], {}};
    for (int j = 0; j < count; ++j) axis.strides.of[j] = arrays[j].strides[order.axes[i]];
    nest.wrap(axis);
  }
  return nest;
}

struct Extent {
  int64_t rows, columns;

  int64_t size() const { return rows * columns; }
};

// A matrix of any format and strides.
struct View {
  char* data;
  Format format;
  int64_t row_stride, column_stride;

  View at(int64_t row, int64_t column) const {
    return shifted(row * row_stride + column * column_stride);
  }
  View shifted(int64_t elements) const {
    return {data + elements * size_of(format), format, row_stride, column_stride};
  }
  View transposed() const { return {data, format, column_stride, row_stride}; }
  bool is_packed_float32(Extent extent) const {
    return format == Format::float32 && column_stride == 1 &&
           (extent.rows == 1 || row_stride == extent.columns);
  }
};

inline View view_of(float* data, int64_t row_stride) {
  return {reinterpret_cast<char*>(data), Format::float32, row_stride, 1};
}

// Copies a matrix, rounding it if the formats differ.
void transfer(View from, View to, Extent extent);

// Returns the matrix as contiguous floats, widening it into `tile` unless it is that already.
inline const float* gather(const View& from, Extent extent, float* tile) {
  if (from.is_packed_float32(extent)) return reinterpret_cast<const float*>(from.data);
  transfer(from, view_of(tile, extent.columns), extent);
  return tile;
}

// A rectangle of a nest's two innermost loops.
struct Tile {
  const Nest& nest;
  Extent extent;
  Offsets offsets;

  // The part of the nest's `i`th array that it covers.
  View view(int i, char* data, Format format) const {
    return View{data, format, nest[1].strides.of[i], nest[0].strides.of[i]}.shifted(offsets.of[i]);
  }
};

// Cuts a nest into tiles of at most `capacity` elements. Short rows share a tile.
class Tiling {
 public:
  Tiling(const Nest& nest, int64_t capacity) : nest_(nest) {
    int64_t width = capacity;
    for (int i = 0; i < kMaxArrays; ++i) {
      // An array that runs across the rows wants squarer tiles, which use up its cache lines.
      const int64_t down = magnitude(nest[1].strides.of[i]);
      if (down > 0 && down < magnitude(nest[0].strides.of[i]) && nest[1].length >= 8) {
        width = min(capacity, 64);
      }
    }
    full_.columns = min(nest[0].length, width);
    full_.rows = min(nest[1].length, capacity / full_.columns);
    grid_ = {ceil_div(nest[1].length, full_.rows), ceil_div(nest[0].length, full_.columns)};
  }

  int64_t count() const { return grid_.size() * nest_.size(2); }

  // How many tiles hold about this many elements.
  int64_t tiles_for(int64_t elements) const { return ceil_div(elements, full_.size()); }

  Tile operator[](int64_t index) const {
    const int64_t column = index % grid_.columns * full_.columns;
    const int64_t row = index / grid_.columns % grid_.rows * full_.rows;
    const Extent extent = {min(full_.rows, nest_[1].length - row),
                           min(full_.columns, nest_[0].length - column)};
    Tile tile = {nest_, extent, nest_.locate(index / grid_.columns / grid_.rows, 2)};
    Nest::advance(tile.offsets, nest_[0], column);
    Nest::advance(tile.offsets, nest_[1], row);
    return tile;
  }

 private:
  const Nest& nest_;
  Extent full_, grid_;
};

// The elements in one task of a streaming kernel: a few microseconds of work.
constexpr int64_t kTaskElements = 16 * kTile;

}  // namespace amp
