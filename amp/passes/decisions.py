"""Apply the precision rule to one primitive in one scope.

Eager execution asks here as each op runs, and `insert_casts` asks for each node of a graph, so
the two cannot disagree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.base.formats import COMPLEX64, FLOAT32, Array, is_inexact, is_narrow, widened, widest
from amp.policy.rule import Decision, Operand, Reason, decide
from amp.policy.scope import Scope
from amp.primitives import Primitive, promotion
from amp.primitives.tf32 import IN_TF32

_PYTHON_NUMBERS = (bool, int, float, complex)


def describe(dtype: np.dtype, rank: int, literal: Array = None) -> Operand:
    """Return what the rule is told of an operand. It learns the value of a literal scalar only."""
    if literal is None:
        return Operand(dtype, rank)
    weak = type(literal) in _PYTHON_NUMBERS
    return Operand(dtype, 0, literal if weak else literal.item(), weak)


def weakened(operands: Sequence[Operand]) -> list[int]:
    """Return the positions of the NumPy scalars that autocast treats as Python numbers.

    These are the scalars that meet an array, if any operand is a float. Otherwise a factor such
    as `np.sqrt(64)`, which is a float64, would widen the op.
    """
    scalars = [position for position, x in enumerate(operands) if x.constant is not None]
    if len(scalars) == len(operands) or not any(is_inexact(x.dtype) for x in operands):
        return []
    return [position for position in scalars if not operands[position].weak]


@functools.lru_cache(maxsize=256)
def chooser(scope: Scope) -> Callable[..., Decision]:
    """Return `choose(op, at_site_entry, *operands)`, which memoises the decisions in `scope`.

    Each operand is an `Operand`, or a plain tuple of its first fields, which is cheaper to make.
    """

    @functools.lru_cache(maxsize=4096)
    def choose(op: Primitive, at_site_entry: bool, *described: tuple[Any, ...]) -> Decision:
        return _decide(op, scope, [Operand(*fields) for fields in described], at_site_entry)

    return choose


def variant(op: Primitive, decision: Decision, scope: Scope) -> Primitive:
    """Return the TF32 variant of `op` where the scope asks for it and nothing pins the op."""
    is_pinned = scope.keep_fp32 or decision.reason is Reason.SITE_ENTRY
    takes_tf32 = scope.tf32 and decision.dtype == FLOAT32 and not is_pinned
    return IN_TF32.get(op.plain, op) if takes_tf32 else op.plain


def _decide(op: Primitive, scope: Scope, operands: list[Operand], at_site_entry: bool) -> Decision:
    stand_ins = [np.ones((1, 1), x.dtype) for x in operands]
    natural = op.natural_dtype(
        [a.item() if x.weak else a for x, a in zip(operands, stand_ins, strict=True)]
    )
    if scope.policy is None:
        return _without_policy(op, scope, operands, natural)
    pinned = Reason.SITE_ENTRY if at_site_entry else Reason.KEEP_FP32 if scope.keep_fp32 else None
    dtype, casts, reason = decide(scope.policy, op.listed_name, operands, natural, pinned)
    if op.uncast is not None:
        spared = op.operands.index(op.uncast)
        casts = tuple((i, to) for i, to in casts if i != spared or not is_narrow(to))
    return Decision(widened(dtype) if dtype and op.keeps_accumulator else dtype, casts, reason)


def _without_policy(
    op: Primitive, scope: Scope, operands: list[Operand], natural: np.dtype
) -> Decision:
    casts: tuple[tuple[int, np.dtype], ...] = ()
    if not is_inexact(natural):
        return Decision(None, (), Reason.NONE)
    if scope.fixed is not None:
        return Decision(_with_precision(natural, scope.fixed), (), Reason.BACKWARD)
    if op.promote is promotion.inexact:  # its arithmetic must not run in integers, which wrap
        whole = [i for i, x in enumerate(operands) if x.dtype.kind in "biu" and not x.weak]
        casts = tuple((position, widened(natural)) for position in whole)
    if is_narrow(natural) and (scope.keep_fp32 or op.keeps_accumulator):
        return Decision(FLOAT32, casts, Reason.KEEP_FP32 if scope.keep_fp32 else Reason.NO_AUTOCAST)
    return Decision(natural, casts, Reason.NO_AUTOCAST)


def _with_precision(kind: np.dtype, precision: np.dtype) -> np.dtype:
    """Return the dtype that is real or complex as `kind` is, and as precise as `precision`."""
    if kind.kind == "c":
        return widest(precision, COMPLEX64)
    return np.finfo(precision).dtype if precision.kind == "c" else precision
