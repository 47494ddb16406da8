"""What the C++ and the CUDA generator of fused kernels share: passes over a row, and spellings."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from amp.base.formats import FORMATS
from amp.ir.plan import Action, Axes, Instruction, Kernel
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import power

_OP = """\
struct op_{name} {{
  static constexpr bool kIsArithmetic = {is_arithmetic};{identity}
  template <class T> static AMP_INLINE T apply({parameters}) {{ return {scalar}; }}
}};
"""

_LIBRARY_CALL = re.compile(
    r"(?<!amp::)\b(?!(fabs|copysign|sqrt|floor|ceil|trunc|rint|fmod)f\()\w+\("
)
"""Matches a call of a C library function, unless IEEE 754 fixes that function's result."""


class Sweep(NamedTuple):
    """One sweep along a row. Instructions are given by their positions."""

    before: list[int]
    """Those with one value for the row that can run once the last pass has folded."""
    along: list[int]
    """Those for each element. A load may come again in a later pass."""
    folds: list[tuple[int, Instruction]]
    """Those of `along` that fold."""
    inherited: list[int]
    """The values for each element that it reads, and that an earlier pass computed."""


def row_passes(kernel: Kernel, *, carry: bool = True) -> list[Sweep]:
    """As few as the folds allow. A value is computed in the first pass that needs it.

    Without `carry`, it is computed in every pass that does.
    """
    instructions = kernel.instructions
    ready: list[int] = []
    for i in instructions:
        stage = max((ready[x] for x in registers(i)), default=0)
        ready.append(stage + (i.action is Action.FOLD))
    passes = [Sweep([], [], [], []) for _ in range(max(ready) + 1)]
    computed: set[int] = set()
    for stage, (before, along, folds, inherited) in enumerate(passes):
        wanted = set()
        for at, i in reversed(list(enumerate(instructions))):
            is_end = i.action in (Action.FOLD, Action.STORE, Action.TALLY)
            if i.per_row and i.action is not Action.FOLD:
                if ready[at] == stage:
                    before.insert(0, at)
            elif at in wanted or (is_end and ready[at] - (i.action is Action.FOLD) == stage):
                along.insert(0, at)
                wanted |= {
                    x for x in registers(i) if x not in computed and not instructions[x].per_row
                }
        folds += [(at, instructions[at]) for at in along if instructions[at].action is Action.FOLD]
        inherited += sorted({x for at in along for x in registers(instructions[at])} & computed)
        if carry:
            computed |= {at for at in along if instructions[at].action is Action.MAP}
    return passes


def carried(passes: Sequence[Sweep]) -> list[int]:
    """The values of each element that one pass computes and a later one reads."""
    return sorted({at for each in passes for at in each.inherited})


def registers(instruction: Instruction) -> list[int]:
    return [x for x in instruction.operands if isinstance(x, int)]


def op_definitions(kernels: Iterable[Kernel]) -> str:
    """A struct `op_NAME` for each op that they use, from the expression in its declaration."""
    ops = dict.fromkeys(i.op for kernel in kernels for i in kernel.instructions if i.op)
    return "".join(map(_definition, ops))


def _definition(op: Primitive) -> str:
    folds, scalar = op.kind is Kind.REDUCTION, str(op.scalar)
    return _OP.format(
        name=op.name,
        is_arithmetic=str(not re.search(r"\w\(|[<>=?]", scalar)).lower(),
        identity=f"\n  static AMP_INLINE float identity() {{ return {op.identity}; }}" * folds,
        parameters=", ".join(f"T {name}" for name in (("acc", "x") if folds else op.operands)),
        scalar=scalar,
    )


def spelt(operand: int | float) -> str:
    if isinstance(operand, int):
        return f"v{operand}"
    if math.isfinite(operand):
        return re.sub("0*p", "p", operand.hex()) + "f"
    return "NAN" if math.isnan(operand) else "INFINITY" if operand > 0 else "-INFINITY"


def element_type(dtype: np.dtype) -> str:
    """Return the C++ type of an element, as it is spelt inside `namespace amp`."""
    return FORMATS[dtype].c_type.removeprefix("amp::") if dtype in FORMATS else "Boolean"


def rounding(instruction: Instruction) -> str | None:
    """The type that its result has to be rounded to, if that could change it."""
    is_exact = instruction.dtype == np.float32 or instruction.op.discrete
    return None if is_exact else element_type(instruction.dtype)


def rounded(instruction: Instruction, value: str) -> str:
    """An expression for one float of its result."""
    return f"widen(narrow<{to}>({value}))" if (to := rounding(instruction)) else value


def calls_library(instruction: Instruction) -> bool:
    """Return whether a map calls a C library function whose last bit may vary with the caller."""
    op, last = instruction.op, instruction.operands[-1]
    is_product = op is power and isinstance(last, float) and last in (2, 3)
    return not is_product and bool(_LIBRARY_CALL.search(op.scalar))


def scalar_map(instruction: Instruction) -> str:
    """Return the C++ expression for one rounded float of a map's result."""
    op, operands = f"op_{instruction.op.name}", ", ".join(map(spelt, instruction.operands))
    function = f"call<{op}>" if calls_library(instruction) else f"{op}::apply<float>"
    return rounded(instruction, f"{function}({operands})")


def position(axes: Axes, index: str) -> str:
    """The offset of an access's `index`th element.

    The outermost length is left out, so that one source serves every batch size.
    """
    terms, inner = [], 1
    for depth, (length, stride) in reversed(list(enumerate(axes))):
        if stride:
            term = index + f" / {inner}" * (inner > 1) + f" % {length}" * (depth > 0)
            terms.append(term + f" * {stride}" * (stride != 1))
        inner *= length
    return " + ".join(reversed(terms)) or "0"
