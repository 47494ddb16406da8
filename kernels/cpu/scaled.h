// Declares the product whose operands a recipe rounds. scaled.cpp implements it in a library of its
// own, which is built at its first use, and a step of a program holds that function's address.
//
//   rounding = scaling, largest, smallest normal's exponent, mantissa, rows and columns of a group
//   operand  = rounding, (0 | 1, address and stride of its given maxima)
#pragma once

#include "common/recipes.h"
#include "cpu/words.h"

namespace amp {

struct Rounding {
  Scaling scaling;
  Element element;
  Extent group;
  // Unless it is null, this has each row's or column's maximum, which takes the measured one's place.
  const float* given = nullptr;
  int64_t given_stride = 0;

  Rounding transposed() const { return {scaling, element, {group.columns, group.rows}, given, given_stride}; }

  static Rounding read(Words& words) {
    const Scaling scaling = Scaling(words.number());
    const Element element = {float(words.number()), from_bits(unsigned(127 + words.number()) << 23),
                             int(words.number())};
    return {scaling, element, {words.number(), words.number()}};
  }

  static Rounding read_operand(Words& words) {
    Rounding rounding = read(words);
    if (words.number()) {
      rounding.given = reinterpret_cast<const float*>(words.address());
      rounding.given_stride = words.number();
    }
    return rounding;
  }
};

namespace gemm {

struct Problem;
struct Epilogue;

// Returns false if memory runs out. A right operand of the format int8 is rounded already.
using ScaledMultiply = bool (*)(const Problem&, const Rounding& left, const Rounding& right,
                                const Epilogue&);

}  // namespace gemm

}  // namespace amp
