"""Writes an op's inner loops from the scalar expression in its declaration."""

from amp.primitives import Kind, Primitive

_SOURCE = """\
#include "cpu/loops.h"

struct Op {{
  static constexpr float identity = {identity};
  static AMP_INLINE float apply({parameters}) {{ return {scalar}; }}
}};

extern "C" __attribute__((visibility("default"))) const amp::Loops* amp_loops() {{
  static const amp::Loops loops = {{amp::map_loop<Op, {positions}>, {folds}}};
  return &loops;
}}
"""


def loops_source(op: Primitive) -> str:
    """C++ whose `amp_loops()` returns the loops of an elementwise op or a reduction."""
    folds = op.kind is Kind.REDUCTION
    names = ("acc", "x") if folds else op.operands
    return _SOURCE.format(
        identity=op.identity if folds else "0",
        parameters=", ".join(f"float {name}" for name in names),
        scalar=op.scalar,
        positions=", ".join(map(str, range(len(names)))),
        folds="amp::fold_loop<Op>, amp::halve_loop<Op>" if folds else "nullptr, nullptr",
    )
