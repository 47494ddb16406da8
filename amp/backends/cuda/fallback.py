"""Ops that have no kernel of ours: CuPy's functions, under the rounding contract.

An op's NumPy reference mostly runs on CuPy arrays as it is, through NumPy's protocols.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.cuda import driver, elementwise
from amp.base.formats import Array
from amp.primitives import Kind, Primitive
from amp.primitives.movement import Index, fill


def run(
    op: Primitive, operands: Sequence[Array], attrs: Mapping[str, Any], dtype: np.dtype | None
) -> Array:
    if op.kind is Kind.MOVEMENT:
        return op.reference(*operands, **attrs)
    function = _IN_CUPY.get(op.plain_name, op.reference)
    try:
        result = function(*map(elementwise.widen, operands), **attrs)
    except NotImplementedError as error:
        raise NotImplementedError(
            f"neither amp nor CuPy has a GPU kernel for {op} with these operands ({error})"
        ) from None
    return result if dtype is None else elementwise.cast(result, dtype)


def _argsort(x: Array, axis: int | None, kind: Any) -> Array:
    return driver.cupy.argsort(x, axis)  # which is always stable, and knows no other kind


def _polygamma(x: Array, order: int) -> Array:
    orders = driver.cupy.full((), order)  # CuPy, unlike SciPy, takes no Python number here
    return importlib.import_module("cupyx.scipy.special").polygamma(orders, x)


def _combined_at(name: str) -> Callable[..., Array]:
    def combine(x: Array, y: Array, *arrays: Array, index: Index) -> Array:
        out = x.copy("K")
        getattr(driver.cupy, name).at(out, fill(index, arrays), y)
        return out

    return combine


_IN_CUPY: dict[str, Callable[..., Array]] = {
    "argsort": _argsort,
    **{f"index_{name}": _combined_at(name) for name in ("maximum", "minimum", "multiply")},
    "matmul": lambda x, y: driver.cupy.matmul(x, y),
    "polygamma": _polygamma,
}
