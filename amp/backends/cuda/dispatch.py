"""Finds each op's kernel, and runs it on its operands' device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from amp.backends.cuda import (
    elementwise,
    fallback,
    indexing,
    matmul,
    movement,
    normalisation,
    random,
    reductions,
    walk,
)
from amp.backends.cuda.convolution import DeviceConvolver
from amp.base.devices import common_device, on_device
from amp.base.formats import BOOL, FORMATS, KERNEL_CODES, Array
from amp.primitives import Kind, Primitive, linalg
from amp.primitives.movement import Index
from amp.primitives.tf32 import IN_TF32

Operands: TypeAlias = Sequence[Array]
Attrs: TypeAlias = Mapping[str, Any]
Kernel: TypeAlias = Callable[[Operands, Attrs, Any], Array]
"""Computes one op, or returns None for operands that it does not take."""


def run(op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    """Queue `op` as `reference.run` computes it. Operands on the host are uploaded."""
    with common_device(operands):
        operands = list(map(elementwise.upload, operands))
        kernel = _kernel_for(op)
        result = kernel(operands, attrs, dtype) if kernel else None
        return fallback.run(op, operands, attrs, dtype) if result is None else result


def fused(name: str, operands: Operands, attrs: Attrs, dtype: np.dtype) -> Array:
    """A composite op or a formula in one launch, or None if it must run as its parts."""
    if name not in normalisation.FORMULAS:
        return None
    with common_device(operands):
        return normalisation.compute(name, list(map(elementwise.upload, operands)), attrs, dtype)


def write(x: Array, index: Index, value: Array) -> None:
    """`x[index] = value`, in place."""
    with common_device((x, *index, value)):
        movement.write(x, tuple(map(elementwise.upload, index)), elementwise.upload(value))


@functools.cache
def _kernel_for(op: Primitive) -> Kernel | None:
    name = op.plain_name
    if name in _WRITTEN_BY_HAND:
        return _WRITTEN_BY_HAND[name]
    if name in normalisation.FORMULAS:
        return functools.partial(normalisation.compute, name)
    if name == "matmul":
        return functools.partial(_matmul, op.tf32)
    if name in ("conv", "conv_transpose", "conv_weight"):
        convolver = DeviceConvolver(run, IN_TF32[linalg.matmul] if op.tf32 else linalg.matmul)
        return _given_dtype(getattr(convolver, name))
    if op.scalar is not None:
        return functools.partial(_elementwise if op.kind is Kind.ELEMENTWISE else _reduction, op)
    return None


def _elementwise(op: Primitive, operands: Operands, attrs: Attrs, dtype: Any) -> Array:
    result, scalar = BOOL if op.discrete else dtype, str(op.scalar)
    if attrs or not (op.discrete or dtype in FORMATS) or not all(map(elementwise.takes, operands)):
        return None
    if op.discrete and any(isinstance(x, np.float64 | np.int64 | np.int32) for x in operands):
        return None  # NumPy compares with these in float64
    if op.name == "power" and not on_device(operands[1]) and operands[1] == 0.5:
        scalar = "sqrtf(x)"  # as NumPy does; the power differs at -0.0 and -inf
    return elementwise.compute(scalar, op.operands, operands, result)


def _reduction(op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    x = operands[0]
    if dtype not in FORMATS or x.dtype not in KERNEL_CODES or not x.size:
        return None
    return reductions.reduce(op, x, attrs["axis"], attrs["keepdims"], dtype)


def _matmul(tf32: bool, operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    x, y = operands
    if dtype not in FORMATS or x.dtype not in FORMATS or y.dtype not in FORMATS:
        return None
    return matmul.product(x, y, walk.empty(matmul.result_shape(x.shape, y.shape), dtype), tf32=tf32)


def _dropout(operands: Operands, attrs: Attrs, dtype: Any) -> Array:
    (x, scale, key), threshold = operands, attrs["threshold"]
    x = x if on_device(x) else elementwise.full((), x, np.result_type(x))
    if x.dtype in FORMATS and dtype in FORMATS:
        return random.dropout(x, scale, key, threshold, dtype)
    kept = random.dropout(elementwise.full(x.shape, 1, BOOL), 1, key, threshold, BOOL)
    return elementwise.cast(np.where(kept, elementwise.widen(x) * scale, 0), dtype)


def _moving(function: Callable[..., Array]) -> Kernel:
    return lambda operands, attrs, dtype: function(*operands, **attrs)


def _given_dtype(function: Callable[..., Array]) -> Kernel:
    return lambda operands, attrs, dtype: function(*operands, **attrs, dtype=dtype)


_WRITTEN_BY_HAND: dict[str, Kernel] = {
    "cast": lambda operands, attrs, dtype: elementwise.cast(operands[0], dtype, copy=True),
    "checked_index": _moving(indexing.checked_index),
    "concatenate": _given_dtype(movement.concatenate),
    "copy": _moving(elementwise.copy),
    "dropout": _dropout,
    "getitem": _moving(movement.getitem),
    "index_add": _given_dtype(movement.index_add),
    "reshape": _moving(movement.reshape),
    "scatter_add": _given_dtype(movement.scatter_add),
    "setitem": _given_dtype(movement.setitem),
}
