// The three kinds of product in a chain. Each has a local matrix, of which one block of rows
// exists, an operand or result with a row for each of its rows, and one with a row for each of its
// columns. amp/ir/blocks.py names them.
#pragma once

#include "cpu/gemm.h"
#include "cpu/span.h"

namespace amp::chain {

using gemm::kColumns;
using gemm::kLanes;
using gemm::Panels;
using gemm::Strip;

// The operand with a row for each column is packed this many columns at a time.
constexpr int64_t kSlab = 512;

// The sums of a result that has `rows` rows, in panels of kColumns columns.
struct Sums {
  float* data;
  int64_t rows;

  View at(int64_t column) const {
    return view_of(data + column / kColumns * kColumns * rows + column % kColumns, kColumns);
  }
  // Rounds these columns into `out`. `transfer` is quick to transpose only within one format.
  void write(Span span, const View& out) const {
    alignas(64) float tile[kLanes * kColumns];
    const View rounded = {reinterpret_cast<char*>(tile), out.format, kColumns, 1};
    for_parts(span, kColumns, [&](Span part) {
      const View from = at(part.first), to = out.at(0, part.first);
      if (out.column_stride == 1) return transfer(from, to, {rows, part.size()});
      for_parts({0, rows}, kLanes, [&](Span some) {
        transfer(from.at(some.first, 0), rounded, {some.size(), part.size()});
        transfer(rounded, to.at(some.first, 0), {some.size(), part.size()});
      });
    });
  }
};

// `Arithmetic` is gemm::FloatProduct or AMP_BFLOAT16_PRODUCT.
template <class Arithmetic>
struct Products {
  using Registers = typename Arithmetic::Registers;

  static constexpr int64_t words_in(int64_t count) { return gemm::words_in<Arithmetic>(count); }

  // out = left @ right, or out += that. `extent` is of `out`, which is rounded up to whole vectors.
  static void multiply(const Strip& left, const float* right, int64_t words, const View& out,
                       Extent extent, bool adds) {
    gemm::Block block;
    block.left_row_bytes = left.row_bytes;
    block.left_word_bytes = left.word_bytes;
    block.right = right;
    block.words = words;
    block.earlier_stride = out.row_stride;
    for (int64_t row = 0, rows; row < extent.rows; row += rows) {
      rows = Arithmetic::block_height(extent.rows - row);
      block.left = left.at(row);
      block.out = out.at(row, 0);
      block.earlier = adds ? reinterpret_cast<const float*>(block.out.data) : nullptr;
      Arithmetic::multiply(block, int(rows), int(ceil_div(extent.columns, kLanes)));
    }
  }

  static void pack_for_fill(const View& by_column, Span slab, int64_t depth, float* packed) {
    const Panels<kColumns> panels = {packed + slab.first * words_in(depth), words_in(depth)};
    gemm::pack<Arithmetic>(by_column.at(slab.first, 0), {slab.size(), depth}, panels);
  }

  // local = by_row @ by_column.T
  static void fill(const View& local, const View& by_row, float* packed, Extent extent, Span span,
                   float* space) {
    [[maybe_unused]] const Registers registers;
    const Strip left = gemm::prepare_strip<Arithmetic>(by_row, extent, space);
    const Panels<kColumns> right = {packed, words_in(extent.columns)};
    for_parts(span, kColumns, [&](Span part) {
      multiply(left, right.at(part.first, 0), right.words, local.at(0, part.first),
               {extent.rows, part.size()}, false);
    });
  }

  static Panels<kColumns> slab_for_across(float* packed, Span slab, int64_t depth) {
    return {packed + words_in(slab.first) * round_up(depth, kColumns), words_in(slab.size())};
  }

  static void pack_for_across(const View& by_column, Span slab, int64_t depth, float* packed) {
    gemm::pack<Arithmetic>(by_column.at(slab.first, 0).transposed(), {depth, slab.size()},
                           slab_for_across(packed, slab, depth));
  }

  // sums = local @ by_column, which has `columns` rows
  static void across(const View& local, const Sums& sums, float* packed, int64_t depth,
                     int64_t columns, Span span, float* space) {
    [[maybe_unused]] const Registers registers;
    for_parts(span, kSlab, [&](Span part) {
      const int64_t start = part.first - part.first % kSlab;
      const auto right = slab_for_across(packed, {start, min(start + kSlab, columns)}, depth);
      const Strip left =
          gemm::prepare_strip<Arithmetic>(local.at(0, part.first), {sums.rows, part.size()}, space);
      for_parts({0, depth}, kColumns, [&](Span panel) {
        multiply(left, right.at(panel.first, words_in(part.first - start)), words_in(part.size()),
                 sums.at(panel.first), {sums.rows, panel.size()}, part.first > span.first);
      });
    });
  }

  static Strip prepare_for_down(const View& by_row, Extent extent, float* space) {
    return gemm::prepare_strip<Arithmetic>(by_row.transposed(), {extent.columns, extent.rows}, space);
  }

  // sums += by_row.T @ local, which is the transpose of the result
  static void down(const View& local, const Sums& sums, const Strip& by_row, int64_t rows,
                   Span span, float* space) {
    [[maybe_unused]] const Registers registers;
    const Panels<kColumns> right = {space, words_in(rows)};
    for_parts(span, kColumns, [&](Span part) {
      gemm::pack<Arithmetic>(local.at(0, part.first).transposed(), {part.size(), rows}, right);
      multiply(by_row, space, right.words, sums.at(part.first), {sums.rows, part.size()}, true);
    });
  }
};

}  // namespace amp::chain
