"""The rounding contract in NumPy: widen, compute in float32, round once.

Every other backend is tested against this one, and hands it the ops that it has no kernel for.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends import reference_multi_tensor as multi_tensor
from amp.base.formats import FLOAT32, NARROW, Array
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import cast

__all__ = ["multi_tensor", "run"]


def run(
    op: Primitive, operands: Sequence[Array], attrs: Mapping[str, Any], dtype: np.dtype | None
) -> Array:
    """Compute `op` and round its result to `dtype`; None leaves the dtype to NumPy.

    The operands are never written to. Only a movement returns an operand or a view of one.
    """
    if op.kind is Kind.MOVEMENT:
        return op.reference(*operands, **attrs)
    # Overflow is routine under a loss scaler, and a kernel could not report it anyway.
    with np.errstate(all="ignore"):
        if op is cast:
            return operands[0].astype(dtype)
        result = op.reference(*map(_widen, operands), **attrs)
        return result if dtype is None else result.astype(dtype, copy=False)


def _widen(x: Array) -> Array:
    return x.astype(FLOAT32) if getattr(x, "dtype", None) in NARROW else x
