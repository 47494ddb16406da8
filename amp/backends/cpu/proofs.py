"""Write the C++ that proves a tile masked: a kernel's instructions, run on intervals."""

from collections.abc import Iterator

from amp.backends.fused_source import element_type, spelt
from amp.base.formats import BOOL, FLOAT32
from amp.ir.plan import Action, Instruction, Kernel

_MONOTONIC = """
    absolute add cast clip exp fabs greater greater_equal isfinite isinf isnan less less_equal log
    logical_and logical_not logical_or logical_xor maximum minimum multiply negative positive relu
    sigmoid sqrt square subtract tanh where
"""
"""These ops are monotonic in each operand, on each side of zero."""
_RULES = dict.fromkeys(_MONOTONIC.split(), "monotonic") | {
    "divide": "quotient",
    "equal": "comparison",
    "not_equal": "comparison",
}
_CHANGES_NOTHING = {
    "sum": "{x}.is_zero()",
    "max": "{x}.high <= {fold}.low",
    "min": "{x}.low >= {fold}.high",
}


def ranged(kernel: Kernel) -> list[int]:
    """Return the instructions whose ranges a proof is given, in order: the loads and the folds."""
    return [
        at for at, i in enumerate(kernel.instructions) if i.action in (Action.LOAD, Action.FOLD)
    ]


def proof_source(kernel: Kernel) -> str:
    """Return a `Proof` of kernels/cpu/interval.h, from its parameter list on."""
    return "\n  ".join(["(const Interval* ranges) {", *_statements(kernel), "return true;\n}\n"])


def _statements(kernel: Kernel) -> Iterator[str]:
    given = ranged(kernel)
    for at, i in enumerate(kernel.instructions):
        operands = [
            spelt(x) if isinstance(x, int) else f"Interval::of({spelt(x)})" for x in i.operands
        ]
        if at in given:
            yield f"const Interval v{at} = ranges[{given.index(at)}];"
        if i.action is Action.MAP:
            yield f"const Interval v{at} = {_range_of(i, operands)};"
        elif i.action is Action.FOLD:
            holds = _CHANGES_NOTHING.get(str(i.op), "false").format(x=operands[0], fold=f"v{at}")
            yield f"if (!({holds})) return false;"
        elif i.action is Action.STORE and not i.per_row:
            yield f"if (!{operands[0]}.is_zero()) return false;"


def _range_of(i: Instruction, operands: list[str]) -> str:
    rule = _RULES.get(str(i.op))
    exact = (
        f"interval::{rule}<op_{i.op}>({', '.join(operands)})" if rule else "Interval::anything()"
    )
    if i.dtype == BOOL:
        return f"interval::monotonic<interval::Truth>({exact})"
    return exact if i.dtype == FLOAT32 else f"interval::rounded<{element_type(i.dtype)}>({exact})"
