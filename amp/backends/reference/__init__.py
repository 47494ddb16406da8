"""The reference backend states the rounding contract in NumPy: widen, compute, round once.

Every other backend is tested against this one, and hands it the ops that it has no kernel for.
"""

from typing import Any

import numpy as np

from amp.backends.protocol import Attrs, Operands
from amp.backends.reference import multi_tensor
from amp.backends.updates import MultiTensor
from amp.base.formats import FLOAT32, STORAGE_ONLY, Array
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import cast
from amp.primitives.movement import Index

__all__ = ["Program", "add_at", "multi_tensor", "run", "run_fused", "write"]

_checked: MultiTensor = multi_tensor  # mypy does not look inside a submodule for `Backend`

Program = None


def run(op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    """Compute `op` with its NumPy reference, and round the result to `dtype`."""
    if op.kind is Kind.MOVEMENT:
        return op.reference(*operands, **attrs)
    # Overflow is routine under a loss scaler, and a kernel could not report it anyway.
    with np.errstate(all="ignore"):
        if op is cast:
            return operands[0].astype(dtype)
        result = op.reference(*map(_widen, operands), **attrs)
        return result if dtype is None else result.astype(dtype, copy=False)


def run_fused(op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype) -> Array:
    """Decline every fused op: on the host, each runs as its decomposition."""
    return None


def write(x: Array, index: Any, value: Array) -> None:
    x[index] = value


def add_at(x: Array, index: Index, value: Array) -> None:
    with np.errstate(all="ignore"):
        if any(isinstance(item, np.ndarray) for item in index):
            np.add.at(x, index, _widen(value))
        else:  # no element repeats, and this is far faster
            x[index] += _widen(value)


def _widen(x: Array) -> Array:
    return x.astype(FLOAT32) if getattr(x, "dtype", None) in STORAGE_ONLY else x
