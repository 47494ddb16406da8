"""Apply the precision rule to one primitive in one scope.

Eager execution asks here as each op runs, and `insert_casts` asks for each node of a graph, so
the two cannot disagree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.base.formats import (
    COMPLEX64,
    FLOAT32,
    NARROW,
    Array,
    is_inexact,
    is_narrow,
    widened,
    widest,
)
from amp.policy.rule import Decision, Operand, Reason, constant_hazard, decide
from amp.policy.scope import Scope
from amp.primitives import Primitive, promotion
from amp.primitives.tf32 import IN_TF32

_PYTHON_NUMBERS = (bool, int, float, complex)
_LONGEST_KEY = 1 << 15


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


def decision_in(
    scope: Scope,
    op: Primitive,
    pinned: Reason | None,
    operands: Sequence[tuple[Any, ...]],
    vectors: Sequence[np.ndarray],
) -> Decision:
    """Return the precision of `op`. `pinned` is set if a site entry names it.

    Each operand is an `Operand`, or a plain tuple of its first fields, which is cheaper to make.
    `vectors` has the contents of the constant vectors among them. Those may change from one op to
    the next, so they are read each time, but only if the result would be 16-bit.
    """
    choose = _chooser(scope)
    decision = choose(op, pinned, *operands)
    if vectors and decision.reason is Reason.FOLLOW and decision.dtype in NARROW:
        for vector in vectors:
            if hazard := _vector_hazard(op.listed_name, vector, decision.dtype):
                return choose(op, hazard, *operands)
    return decision


def variant(op: Primitive, decision: Decision, scope: Scope) -> Primitive:
    """Return the TF32 variant of `op` where the scope asks for it and nothing pins the op."""
    is_pinned = scope.keep_fp32 or decision.reason is Reason.SITE_ENTRY
    takes_tf32 = scope.tf32 and decision.dtype == FLOAT32 and not is_pinned
    return IN_TF32.get(op.plain, op) if takes_tf32 else op.plain


@functools.lru_cache(maxsize=256)
def _chooser(scope: Scope) -> Callable[..., Decision]:
    @functools.lru_cache(maxsize=4096)
    def choose(op: Primitive, pinned: Reason | None, *described: tuple[Any, ...]) -> Decision:
        operands = (Operand(*fields) for fields in described)
        return _decide(op, scope, [x._replace(elements=x.constant) for x in operands], pinned)

    return choose


def _vector_hazard(op: str, vector: np.ndarray, dtype: np.dtype) -> Reason | None:
    """Return `constant_hazard`. For a short vector it costs more than the op, so is memoised."""
    if vector.nbytes > _LONGEST_KEY:
        return constant_hazard(op, vector, dtype)
    return _hazard_of_bytes(op, vector.tobytes(), vector.dtype, dtype)


@functools.lru_cache(maxsize=256)
def _hazard_of_bytes(op: str, contents: bytes, held: np.dtype, dtype: np.dtype) -> Reason | None:
    return constant_hazard(op, np.frombuffer(contents, held), dtype)


def _decide(
    op: Primitive, scope: Scope, operands: list[Operand], pinned: Reason | None
) -> Decision:
    stand_ins = [np.ones((1, 1), x.dtype) for x in operands]
    natural = op.natural_dtype(
        [a.item() if x.weak else a for x, a in zip(operands, stand_ins, strict=True)]
    )
    if scope.policy is None:
        return _without_policy(op, scope, operands, natural)
    pinned = pinned or (Reason.KEEP_FP32 if scope.keep_fp32 else None)
    dtype, casts, reason = decide(scope.policy, op.listed_name, operands, natural, pinned)
    if op.reads_double:
        casts = tuple(
            (i, to) for i, to in casts if to != FLOAT32 or operands[i].dtype != np.float64
        )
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
