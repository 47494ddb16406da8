// Rounds a matrix by a recipe in two passes: one finds each group's scale, and one applies them.
// Both follow the matrix in memory, so a group may lie along its rows or across them.
#pragma once

#include "cpu/memory.h"
#include "cpu/scaled.h"
#include "cpu/span.h"

namespace amp {

// Calls `body` with the scaling as a constant, so that its loops have no branch.
template <int Value = 0, class Body>
AMP_INLINE void with_scaling(Scaling scaling, const Body& body) {
  if (int(scaling) == Value) return body(std::integral_constant<Scaling, Scaling(Value)>());
  if constexpr (Value < int(Scaling::integer)) with_scaling<Value + 1>(scaling, body);
}

// Calls body(block, first, count) on each block of a tile. Short blocks get a constant count.
template <class Body>
AMP_INLINE void for_blocks(int64_t size, int64_t width, const Body& body) {
  int64_t block = 0;
  if (width == 16) for (; block < size / 16; ++block) body(block, block * 16, 16);
  if (width == 32) for (; block < size / 32; ++block) body(block, block * 32, 32);
  for (; block * width < size; ++block) body(block, block * width, min(width, size - block * width));
}

// Holds the scale of each group of a matrix.
class Groups {
 public:
  Groups(const View& x, Extent extent, const Rounding& rounding)
      : is_turned_(extent.columns == 1 ||
                   (extent.rows > 1 && magnitude(x.row_stride) < magnitude(x.column_stride))),
        x_(is_turned_ ? x.transposed() : x),
        extent_(turned(extent)),
        rounding_(rounding),
        // A whole tensor's scale comes from the maxima of its rows.
        group_(rounding.scaling == Scaling::per_tensor ? Extent{1, extent_.columns} : turned(rounding.group)),
        grid_{ceil_div(extent_.rows, group_.rows), ceil_div(extent_.columns, group_.columns)},
        memory_(3 * grid_.size()),
        into_(memory_.data()),
        inner_(into_ + grid_.size()),
        outer_(inner_ + grid_.size()) {
    if (into_) find_scales();
  }

  // It is false if memory ran out.
  explicit operator bool() const { return into_; }

  // Returns a matrix without gaps at `data`, in the order in which this one lies.
  View like(void* data, Format format) const {
    const View dense = {static_cast<char*>(data), format, extent_.columns, 1};
    return is_turned_ ? dense.transposed() : dense;
  }

  // Writes, for each row, the scale that its codes lack. Under `per_block` a row has one for each
  // of its blocks, `pitch` apart.
  void write_scales(float* to, int64_t pitch) const {
    const int64_t rows = turned(extent_).rows;
    if (rounding_.scaling != Scaling::per_block) {
      for (int64_t row = 0; row < rows; ++row) to[row] = outer_[rounding_.scaling == Scaling::integer ? row : 0];
      return;
    }
    const Extent grid = turned(grid_);
    const int64_t down = is_turned_ ? 1 : grid_.columns, across = is_turned_ ? grid_.columns : 1;
    const int64_t height = turned(group_).rows;
    for (int64_t block = 0; block < grid.columns; ++block, to += pitch) {
      for (int64_t i = 0, row = 0; i < grid.rows; ++i) {
        const float scale = inner_[i * down + block * across];
        for (const int64_t end = min(row + height, rows); row < end; ++row) to[row] = scale;
      }
    }
  }

  // Writes the values that the narrow format holds. `out` must come from `like`.
  void write_values(const View& out) const {
    with_scaling(rounding_.scaling, [&](auto scaling) {
      write(out, [=](float code, float into, float inner, float outer) {
        return value_of(scaling, code, into, outer * inner);
      });
    });
  }

  // Writes them without the scales that a product applies to its sums. What is left is exact in
  // bfloat16, which a code times the float32 scale of `per_block` would not be.
  void write_codes(const View& out) const {
    const bool omits_inner = rounding_.scaling == Scaling::per_block;
    write(out, [=](float code, float, float inner, float) { return code * (omits_inner ? 1 : inner); });
  }

 private:
  Extent turned(Extent e) const { return is_turned_ ? Extent{e.columns, e.rows} : e; }

  const float* load_tile(int64_t row, Span columns, float* tile) const {
    const View from = x_.at(row, columns.first);
    const int64_t size = columns.size(), stride = x_.column_stride;
    if (from.is_packed_float32({1, size})) return reinterpret_cast<const float*>(from.data);
    if (stride == 1) return load(from.format, from.data, tile, size), tile;
    AMP_DISPATCH_FLOAT(from.format, for (int64_t i = 0; i < size; ++i) {
      tile[i] = widen(reinterpret_cast<const T*>(from.data)[i * stride]);
    });
    return tile;
  }

  // Returns the index of the group that holds an element. A tile starts a group, or lies in one.
  int64_t group_at(int64_t row, int64_t column) const {
    return row / group_.rows * grid_.columns + column / group_.columns;
  }

  // Raises the maxima of the groups that a tile meets.
  void measure(const float* __restrict x, int64_t size, int* __restrict maxima) const {
    if (group_.columns == 1) {
      for (int64_t i = 0; i < size; ++i) {
        const int bits = magnitude_bits(x[i]);
        maxima[i] = bits > maxima[i] ? bits : maxima[i];
      }
      return;
    }
    for_blocks(size, group_.columns, [&](int64_t block, int64_t first, int64_t count) __attribute__((always_inline)) {
      int largest = maxima[block];
#pragma omp simd reduction(max : largest)
      for (int64_t i = 0; i < count; ++i) {
        const int bits = magnitude_bits(x[first + i]);
        largest = bits > largest ? bits : largest;
      }
      maxima[block] = largest;
    });
  }

  void find_scales() {
    int* const maxima = reinterpret_cast<int*>(outer_);
    memset(maxima, 0, grid_.size() * sizeof(int));
    // A task has whole groups. Where those are whole columns, it takes only some of each row.
    const int64_t width = grid_.rows == 1 && group_.columns == 1 ? kTile / 4 : extent_.columns;
    const int64_t height = round_up(ceil_div(kTaskElements, width), group_.rows);
    const int64_t across = ceil_div(extent_.columns, width);
    parallel_for(ceil_div(extent_.rows, height) * across, [&](int64_t task, int) {
      alignas(64) float tile[kTile];
      const int64_t top = task / across * height, left = task % across * width;
      for (int64_t row = top; row < min(top + height, extent_.rows); ++row) {
        for_parts({left, min(left + width, extent_.columns)}, kTile, [&](Span part) {
          measure(load_tile(row, part, tile), part.size(), maxima + group_at(row, part.first));
        });
      }
    });

    int largest = 0;
    for (int64_t i = 0; i < grid_.size(); ++i) largest = maxima[i] > largest ? maxima[i] : largest;
    for (int64_t i = 0; rounding_.given && i < grid_.size(); ++i) {
      if (outer_[i] < INFINITY) outer_[i] = rounding_.given[i * rounding_.given_stride];
    }
    const float overall = from_bits(largest), limit = rounding_.element.largest;
    parallel_ranges(grid_.size(), 4 * kTile, [&](int64_t begin, int64_t end, int) {
      with_scaling(rounding_.scaling, [&, into = into_, inner = inner_, outer = outer_](auto scaling) {
#pragma omp simd
        for (int64_t i = begin; i < end; ++i) {
          const Scale scale = scale_of(scaling, limit, outer[i], overall);
          into[i] = scale.into, inner[i] = scale.inner, outer[i] = scale.outer;
        }
      });
    });
  }

  // `finish` is given each element's code and the three factors of its scale.
  template <class Finish>
  void round_tile(const float* __restrict x, int64_t size, int64_t group, float* __restrict y,
                  const Finish& finish) const {
    const float *const into = into_ + group, *const inner = inner_ + group, *const outer = outer_ + group;
    const Element element = rounding_.element;
    if (group_.columns == 1) {
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) {
        y[i] = finish(nearest(x[i] * into[i], element), into[i], inner[i], outer[i]);
      }
      return;
    }
    for_blocks(size, group_.columns, [&](int64_t block, int64_t first, int64_t count) __attribute__((always_inline)) {
      const Scale s = {into[block], inner[block], outer[block]};
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        y[first + i] = finish(nearest(x[first + i] * s.into, element), s.into, s.inner, s.outer);
      }
    });
  }

  static void store_tile(const float* __restrict tile, int64_t size, const View& to) {
    if (to.format != Format::int8) return store(to.format, tile, to.data, size);
    int8_t* __restrict const codes = reinterpret_cast<int8_t*>(to.data);
    for (int64_t i = 0; i < size; ++i) codes[i] = int8_t(int(tile[i]));
  }

  template <class Finish>
  void write(const View& out, const Finish& finish) const {
    const View to = is_turned_ ? out.transposed() : out;
    const int64_t grain = ceil_div(kTaskElements, extent_.columns);
    parallel_ranges(extent_.rows, grain, [&](int64_t begin, int64_t end, int) {
      alignas(64) float tile[kTile], rounded[kTile];
      for (int64_t row = begin; row < end; ++row) {
        for_parts({0, extent_.columns}, kTile, [&](Span part) {
          round_tile(load_tile(row, part, tile), part.size(), group_at(row, part.first), rounded, finish);
          store_tile(rounded, part.size(), to.at(row, part.first));
        });
      }
    });
  }

  const bool is_turned_;  // whether the fields below describe the transpose, whose rows are contiguous
  const View x_;
  const Extent extent_;
  const Rounding rounding_;
  const Extent group_, grid_;
  const memory::Scratch<float> memory_;
  float *const into_, *const inner_, *const outer_;
};

}  // namespace amp
