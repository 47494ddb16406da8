"""The precision rule. Eager execution and the cast-insertion pass both call `decide`.

It sees dtypes, ranks and constants, never a traced array's values, so it gives the same answer
for every batch.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amp.base.formats import (
    COMPLEX64,
    FLOAT32,
    Array,
    is_float,
    is_inexact,
    is_narrow,
    normal_range,
    parse_format,
    widest,
)
from amp.policy.policy import Policy, listing

# NumPy's ops are in lower case, and ONNX's are capitalised.
_SELECTING = frozenset(
    {"clip", "copysign", "fmax", "fmin", "heaviside", "index_maximum", "index_minimum", "maximum"}
    | {"minimum", "setitem", "where", "Clip", "Max", "Min", "Pad", "Where"}
)
"""The ops that may put a constant itself in their result, as a clamp does with its bound."""
_ARITHMETIC = frozenset({"add", "divide", "multiply", "subtract", "Add", "Div", "Mul", "Sub"})
_MARGIN = 1 / 64
"""A factor or a term that is this close to a whole number was set off from it on purpose."""


class Operand(NamedTuple):
    dtype: np.dtype
    rank: int
    constant: complex | None = None
    """The value, if this is a constant scalar. It does not choose the dtype, and is not cast."""
    weak: bool = False
    """It is a Python number, which takes the dtype of what it meets."""
    elements: Array = None
    """The contents of a constant of any rank, for `constant_hazard` to read."""


class Reason(enum.StrEnum):
    """Says why an op got its dtype. The values are what a printed graph shows."""

    NONE = ""
    """No choice was made: the op only moves values, or its result is not a float."""
    ALLOW = "allow"
    DENY = "deny"
    FOLLOW = "follow"
    CONSTANT_OUT_OF_RANGE = "constant out of range"
    CONSTANT_NEAR_BOUNDARY = "constant near a boundary"
    COMPLEX = "complex"
    FLOAT32_POLICY = "float32"
    LEVEL_OD = "level OD"
    LEVEL_O2 = "level O2"
    SITE_ENTRY = "site entry"
    KEEP_FP32 = "keep_fp32"
    NO_AUTOCAST = "no autocast"
    BACKWARD = "backward"
    EXPLICIT = "explicit"
    WRITE = "write"
    """The op stores a value in an array, and has the dtype that the array then holds."""
    OPERAND = "for"
    """The op is a cast that `Node.consumer` needs."""

    @property
    def is_fixed(self) -> bool:
        """Whether the dtype was asked for, so that the rule has no say in it."""
        return self in (Reason.EXPLICIT, Reason.WRITE, Reason.LEVEL_O2, Reason.OPERAND)


class Decision(NamedTuple):
    dtype: np.dtype | None
    """The result's dtype; None where the result is not a float, and NumPy decides."""
    casts: tuple[tuple[int, np.dtype], ...]
    """Operand positions and what to cast them to, in order.

    No 16-bit operand is ever cast up: that is exact, so the op widens it as it reads.
    """
    reason: Reason


def decide(
    policy: Policy,
    op: str,
    operands: Sequence[Operand],
    natural: np.dtype,
    pinned: Reason | None = None,
) -> Decision:
    """The precision of one op.

    `operands` leaves out indices. `natural` is the dtype that NumPy would give the result.
    `pinned` names what holds the op in float32, such as a region or a site entry.
    """
    casts = _to_single_precision(operands, integers_too=is_inexact(natural))
    if not is_inexact(natural):
        return Decision(None, casts, Reason.NONE)
    if natural.kind == "c":
        return Decision(COMPLEX64, casts, Reason.COMPLEX)
    if pinned or policy.dtype == "float32":
        return Decision(FLOAT32, casts, pinned or Reason.FLOAT32_POLICY)

    low = parse_format(policy.dtype)
    listed = listing(policy, op)
    if listed.list == "allow" and not any(x.dtype.kind == "c" for x in operands):
        casts += tuple(
            (i, low) for i, x in enumerate(operands) if x.constant is None and x.dtype != low
        )
        return Decision(low, casts, Reason.ALLOW)
    if listed.list != "follow":
        return Decision(FLOAT32, casts, Reason.DENY)
    if policy.level == "OD":
        return Decision(FLOAT32, casts, Reason.LEVEL_OD)

    dtype = _widest_chooser(operands)
    if is_narrow(dtype):
        for x in operands:
            if x.constant is not None and not _in_normal_range(abs(x.constant), dtype):
                return Decision(FLOAT32, casts, Reason.CONSTANT_OUT_OF_RANGE)
            if x.elements is not None and (hazard := constant_hazard(op, x.elements, dtype)):
                return Decision(FLOAT32, casts, hazard)
    return Decision(dtype, casts, Reason.FOLLOW)


def constant_hazard(op: str, elements: Array, dtype: np.dtype) -> Reason | None:
    """Return why a real constant of any rank keeps `op` out of the 16-bit `dtype`, if it does.

    An array may be a learnt weight, in which some element is tiny or close to 1 by chance. So only
    its largest magnitude must be in range, and a single element near a boundary counts only if the
    op selects it. In arithmetic, the array must be that one number throughout.

    >>> float16 = np.dtype(np.float16)
    >>> constant_hazard("add", np.array([0, -1e9]), float16).value
    'constant out of range'
    >>> constant_hazard("minimum", 1 - 1e-6, float16).value
    'constant near a boundary'
    >>> constant_hazard("minimum", 0.9, float16) is None
    True
    """
    values = np.asarray(elements, None if hasattr(elements, "dtype") else float)
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    if not _in_normal_range(max(-low, high), dtype):
        return Reason.CONSTANT_OUT_OF_RANGE
    if op in _SELECTING:
        is_near = _rounds_onto_boundary(values, dtype, math.inf)
    else:
        is_near = op in _ARITHMETIC and low == high and _rounds_onto_boundary(low, dtype, _MARGIN)
    return Reason.CONSTANT_NEAR_BOUNDARY if is_near else None


def entry_casts(policy: Policy, argument: Operand) -> tuple[np.dtype, ...]:
    """The casts that an argument goes through as it enters a decorated function."""
    low = parse_format(policy.dtype)
    if policy.level != "O2" or low == FLOAT32:
        return ()
    if argument.rank < 2 or not is_float(argument.dtype) or argument.dtype == low:
        return ()
    return (FLOAT32, low) if argument.dtype.itemsize > 4 else (low,)


def _to_single_precision(
    operands: Sequence[Operand], *, integers_too: bool
) -> tuple[tuple[int, np.dtype], ...]:
    """float64 counts as float32, and so do integers that meet floats."""
    casts = []
    for position, x in enumerate(operands):
        if x.constant is not None:
            continue
        if x.dtype.kind == "c":
            if x.dtype != COMPLEX64:
                casts.append((position, COMPLEX64))
        elif x.dtype.itemsize > 4 if is_float(x.dtype) else integers_too and x.dtype.kind != "b":
            casts.append((position, FLOAT32))
    return tuple(casts)


def _widest_chooser(operands: Sequence[Operand]) -> np.dtype:
    """Booleans and constants never choose; nor does a scalar or vector beside a higher rank."""
    candidates = [x for x in operands if x.constant is None and x.dtype.kind != "b"]
    if not candidates:
        return FLOAT32
    rank = min(2, max(x.rank for x in candidates))
    choosers = (x.dtype if is_narrow(x.dtype) else FLOAT32 for x in candidates if x.rank >= rank)
    return functools.reduce(widest, choosers)


def _in_normal_range(magnitude: float, dtype: np.dtype) -> bool:
    smallest, largest = normal_range(dtype)
    return not (0 < magnitude < smallest or largest < magnitude < math.inf)


@np.errstate(all="ignore")
def _rounds_onto_boundary(values: Array, dtype: np.dtype, margin: float) -> bool:
    """Return whether `dtype` rounds a value onto a number that float32 keeps it apart from.

    Domains and integer types end at whole numbers and at powers of two, and code stays clear of
    them with constants such as `1 - 1e-6`, `n - 0.001` and `32767`. A whole number counts if the
    value is a fraction within `margin` of it, and a power of two counts from 1/2 up.
    """
    single = np.asarray(values, FLOAT32)
    rounded = single.astype(dtype).astype(FLOAT32)
    if not (moved := rounded != single).any():
        return False
    fraction, exponent = np.frexp(rounded)
    onto_power = (abs(fraction) == 0.5) & (exponent >= 0)
    onto_whole = (rounded % 1 == 0) & (single % 1 != 0) & (abs(rounded - single) < margin)
    return bool((moved & (onto_power | onto_whole)).any())
