// The skeleton of every kernel that reduces along rows and uses the result within them.
//
// A group of threads shares a row, and computes with expressions: functions from a piece of the row
// to its floats. Nothing is evaluated until an expression is kept, folded or written.
//
//   const Row<32, 2> row(rows, length);
//   const auto x = row.keep(row.read(input + row.index * length));
//   const float top = row.fold(Max(), x);
//   row.write(output + row.index * length, row.map([=](float x) { return x - top; }, x));
#pragma once

#include "cuda/fold.cuh"

namespace amp {

// `Threads` threads hold up to `Pieces` pieces each. If `Pieces` is 0 the row may have any length,
// and is read again by each pass. amp/backends/cuda/rows.py chooses both, and the grid.
template <int Threads, int Pieces>
struct Row {
  static constexpr int kWidth = 8;
  using Values = Floats<kWidth>;

  struct Piece {
    Index start;
    int count, slot;
  };

  // A group past the last row must still take part in the folds. It gets row 0, with no elements.
  Index index, length;
  bool exists;

  AMP_INLINE Row(Index rows, Index columns) {
    exists = thread_in_grid() / Threads < rows;
    index = exists ? thread_in_grid() / Threads : 0;
    length = exists ? columns : 0;
  }

  // Returns true in one thread of each row, which is the one that stores per-row results.
  AMP_INLINE bool leads() const { return exists && threadIdx.x % Threads == 0; }

  // Returns an expression that loads the row. A stride of 0 repeats one element.
  template <class T>
  AMP_INLINE auto read(const T* first, Index stride = 1) const {
    return [=](Piece piece) {
      return amp::read<kWidth>(first + piece.start * stride, piece.count, stride);
    };
  }

  AMP_INLINE auto read(float constant) const {
    return [=](Piece) {
      Values x;
      AMP_UNROLL for (int k = 0; k < kWidth; ++k) x[k] = constant;
      return x;
    };
  }

  // Each element's position in the row. Unlike other expressions it gives integers.
  AMP_INLINE auto columns() const {
    return [](Piece piece) {
      Longs<kWidth> at;
      AMP_UNROLL for (int k = 0; k < kWidth; ++k) at.at[k] = piece.start + k;
      return at;
    };
  }

  // Returns an expression that applies `function` to one element of each operand.
  template <class Function, class... Expressions>
  AMP_INLINE auto map(Function function, Expressions... operands) const {
    return [=](Piece piece) { return apply(function, operands(piece)...); };
  }

  // Evaluates an expression once, into registers, if the row fits them.
  template <class Expression>
  AMP_INLINE auto keep(const Expression& expression) const {
    if constexpr (Pieces == 0) {
      return expression;
    } else {
      Kept kept;
      AMP_UNROLL for (int slot = 0; slot < Pieces; ++slot) {
        kept.slots[slot] = expression(piece_in(slot));
      }
      return kept;
    }
  }

  // Reduces the row. Every thread of the block must make the call, and gets its row's result.
  template <class Fold, class Expression>
  AMP_INLINE float fold(Fold, const Expression& expression) const {
    float acc = Fold::identity();
    each([&](Piece piece) {
      const Values x = expression(piece);
      float part = Fold::identity();
      AMP_UNROLL for (int k = 0; k < kWidth; ++k) {
        part = k < piece.count ? Fold::apply(part, x[k]) : part;
      }
      acc = Fold::apply(acc, part);
    });
    return fold_threads<Fold, Threads>(acc);
  }

  // Evaluates an expression, rounds it to T and stores it along the row.
  template <class T, class Expression>
  AMP_INLINE void write(T* first, const Expression& expression, Index stride = 1) const {
    each([&](Piece piece) {
      amp::write(first + piece.start * stride, expression(piece), piece.count, stride);
    });
  }

  // Visits this thread's pieces. The last ones may be short or empty.
  template <class Visit>
  AMP_INLINE void each(Visit visit) const {
    if constexpr (Pieces == 0) {
      for (Index start = start_of(0); start < length; start += Threads * kWidth) {
        visit(Piece{start, int(least(length - start, kWidth)), 0});
      }
    } else {
      AMP_UNROLL for (int slot = 0; slot < Pieces; ++slot) visit(piece_in(slot));
    }
  }

 private:
  struct Kept {
    Values slots[Pieces ? Pieces : 1];
    AMP_INLINE Values operator()(Piece piece) const { return slots[piece.slot]; }
  };

  static AMP_INLINE int start_of(int slot) {
    return (slot * Threads + threadIdx.x % Threads) * kWidth;
  }

  AMP_INLINE Piece piece_in(int slot) const {
    const int start = start_of(slot), left = int(length) - start;
    return {start, left < 0 ? 0 : left < kWidth ? left : kWidth, slot};
  }

  template <class Function, class... Operands>
  static AMP_INLINE Values apply(Function function, const Operands&... operands) {
    Values result;
    AMP_UNROLL for (int k = 0; k < kWidth; ++k) result[k] = function(operands[k]...);
    return result;
  }
};

}  // namespace amp
