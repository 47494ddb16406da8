// Finds the ranges of values from which a chain proves that a tile is masked.
//
//   survey = stack, period, rows, columns, a block's rows, address of the table
#pragma once

#include "cpu/interval.h"
#include "cpu/span.h"
#include "cpu/words.h"

namespace amp::chain {

constexpr int64_t kTileColumns = 32;  // TILE_COLUMNS

// Returns the range of a matrix that has at most kTileColumns columns, or else one column.
inline Interval range_of(View x, Extent extent) {
  if (x.row_stride == 0) extent.rows = 1;
  if (extent.columns == 1) x = x.transposed(), extent = {1, extent.rows};
  float low[kTileColumns], high[kTileColumns], tile[kTileColumns];
  int has_nan = 0;
  for (int i = 0; i < kTileColumns; ++i) low[i] = INFINITY, high[i] = -INFINITY;
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; column += kTileColumns) {
      const int64_t count = min(kTileColumns, extent.columns - column);
      with_type(x.format, [&](auto type) {
        const auto* from = reinterpret_cast<const decltype(type)*>(x.at(row, column).data);
        if (count == kTileColumns && x.column_stride == 1) {
          for (int i = 0; i < kTileColumns; ++i) tile[i] = widen(from[i]);
        } else {
          for (int i = 0; i < kTileColumns; ++i) tile[i] = widen(from[i % count * x.column_stride]);
        }
      });
#pragma omp simd reduction(| : has_nan)
      for (int i = 0; i < kTileColumns; ++i) {
        low[i] = tile[i] < low[i] ? tile[i] : low[i];
        high[i] = tile[i] > high[i] ? tile[i] : high[i];
        has_nan |= tile[i] != tile[i];
      }
    }
  }
  Interval range;
  for (int i = 0; i < kTileColumns; ++i) range = range.with({low[i], high[i], has_nan});
  return range;
}

// Returns an upper bound on the Euclidean norms of a matrix's rows, which fit in a tile.
inline float longest_row(const View& x, Extent extent) {
  alignas(64) float tile[kTile];
  float most = 0;
  for (int64_t top = 0, step = kTile / extent.columns; top < extent.rows; top += step) {
    const int64_t rows = min(step, extent.rows - top);
    const float* row = gather(x.at(top, 0), {rows, extent.columns}, tile);
    for (int64_t i = 0; i < rows; ++i, row += extent.columns) {
      float squares = 0x1p-100f;  // this covers the squares that underflow
#pragma omp simd reduction(+ : squares)
      for (int64_t j = 0; j < extent.columns; ++j) squares += row[j] * row[j];
      most = squares > most || squares != squares ? squares : most;
    }
  }
  return sqrtf(most) * 1.01f;  // and this the rounding of a product of two such rows
}

inline void run_survey(Words& words) {
  const Stack operand = Stack::read(words);
  const int64_t period = words.number();
  const Extent matrix = {words.number(), words.number()};
  const int64_t block = words.number(), blocks = ceil_div(matrix.rows, block);
  const int64_t tiles = ceil_div(matrix.columns, kTileColumns);
  Interval* const table = reinterpret_cast<Interval*>(words.address());
  const int64_t grain = ceil_div(kTaskElements, block * matrix.columns);
  parallel_ranges(operand.count * blocks, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin * tiles; i < end * tiles; ++i) {
      const int64_t row = i / tiles % blocks * block, column = i % tiles * kTileColumns;
      const int64_t columns = min(kTileColumns, matrix.columns - column);
      table[i] = {};
      for_parts({row, min(row + block, matrix.rows)}, period, [&](Span rows) {
        const View tile = operand[i / tiles / blocks].at(rows.first % period, column);
        table[i] = table[i].with(range_of(tile, {rows.size(), columns}));
      });
    }
  });
}

}  // namespace amp::chain
