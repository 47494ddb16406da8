// Finds the ranges of values from which a chain proves that a tile is masked.
//
//   survey = stack, period, rows, columns, a block's rows, address of the table
#pragma once

#include "cpu/interval.h"
#include "cpu/span.h"
#include "cpu/words.h"

namespace amp::chain {

constexpr int64_t kTileColumns = 32;  // TILE_COLUMNS

// Widens each of `ranges` to hold one tile of a matrix's columns, of which there are at most kTile.
inline void add_ranges(const View& x, Extent extent, Interval* ranges) {
  using simd::Floats, simd::kLanes;
  const int64_t count = extent.columns, vectors = ceil_div(count, kLanes);
  Floats low[kTile / kLanes], high[kTile / kLanes];
  simd::Ints has_nan[kTile / kLanes];
  for (int64_t i = 0; i < vectors; ++i) {
    low[i] = simd::splat(INFINITY), high[i] = -low[i], has_nan[i] = simd::Ints{};
  }
  alignas(64) float values[kTile] = {};
  for (int64_t row = 0; row < (x.row_stride ? extent.rows : 1); ++row) {
    transfer(x.at(row, 0), view_of(values, count), {1, count});
    for (int64_t i = 0; i < vectors; ++i) {
      const Floats value = simd::load(values + i * kLanes);
      low[i] = value < low[i] ? value : low[i];
      high[i] = value > high[i] ? value : high[i];
      has_nan[i] |= value != value;
    }
  }
  for (int64_t column = 0; column < count; ++column) {
    const int64_t i = column / kLanes, lane = column % kLanes;
    Interval& range = ranges[column / kTileColumns];
    range = range.with({low[i][lane], high[i][lane], has_nan[i][lane] != 0});
  }
}

// Returns the range of the first column of a matrix that has at most kTile rows.
inline Interval range_of_column(const View& x, int64_t rows) {
  alignas(64) float staged[kTile];
  const float* values = gather(x.transposed(), {1, rows}, staged);
  Interval range;
  for (int64_t i = 0; i < rows; ++i) range = range.with(values[i]);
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
    for (int64_t i = begin; i < end; ++i) {
      Interval* const ranges = table + i * tiles;
      for (int64_t tile = 0; tile < tiles; ++tile) ranges[tile] = {};
      const int64_t top = i % blocks * block;
      for_parts({top, min(top + block, matrix.rows)}, period, [&](Span rows) {
        const View x = operand[i / blocks].at(rows.first % period, 0);
        if (matrix.columns == 1) return void(*ranges = ranges->with(range_of_column(x, rows.size())));
        for_parts({0, matrix.columns}, kTile, [&](Span part) {
          add_ranges(x.at(0, part.first), {rows.size(), part.size()}, ranges + part.first / kTileColumns);
        });
      });
    }
  });
}

}  // namespace amp::chain
