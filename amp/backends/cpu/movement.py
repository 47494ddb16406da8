"""Copy and scatter arrays. An op returns None for a case that it leaves to the reference."""

import math
from collections.abc import Sequence
from types import EllipsisType, NoneType

import numpy as np

from amp.backends.cpu.runtime import core, empty
from amp.backends.protocol import Attrs, Operands
from amp.base.formats import FLOAT32, KERNEL_CODES, Array
from amp.primitives.movement import OPERAND, Index
from amp.primitives.shapes import Shape

_BASIC_INDICES = {int, slice, EllipsisType, NoneType}
_WHOLE_AXIS = slice(None)


def assign(target: np.ndarray, source: Array) -> None:
    """Do `target[...] = source`, with NumPy if the kernel declines. The two must not overlap."""
    if core.amp_assign(target, source) is None:
        with np.errstate(over="ignore"):
            target[...] = source


def copy(operands: Operands, attrs: Attrs, _: np.dtype | None) -> Array:
    x, order = operands[0], attrs["order"]
    if type(x) is not np.ndarray or order not in ("C", "K"):
        return None
    return core.amp_cast(x, x.dtype, order == "K")


def reshape(operands: Operands, attrs: Attrs, _: np.dtype | None) -> Array:
    x, to = operands[0], attrs["to"]
    if type(x) is not np.ndarray:
        return None
    try:
        return x.reshape(to, copy=False)
    except ValueError:  # it needs a copy, or the shape is wrong and the line below says so
        packed = core.amp_cast(x, x.dtype, False)
    return None if packed is None else packed.reshape(to)


def scatter_add(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    x, *arrays = operands
    index, to = attrs["index"], tuple(attrs["to"])
    if type(x) is not np.ndarray or x.dtype not in KERNEL_CODES or dtype not in KERNEL_CODES:
        return None
    if not arrays and _BASIC_INDICES.issuperset(map(type, index)):
        return _place(x, index, to, dtype)
    if len(arrays) == 1 and _picks_rows(index, len(to)):
        return _add_rows(x, arrays[0], to, dtype)
    if index == (OPERAND,) * len(to):
        return _add_elements(x, arrays, to, dtype)
    return None


def accumulate(target: np.ndarray, x: Array, rows: Array) -> None:
    """Add each `x[i]` to the float32 `target[rows[i]]`, and touch no other row."""
    touched, places = np.unique(np.arange(len(target))[rows], return_inverse=True)
    to = (len(touched), *target.shape[1:])
    sums = _add_rows(x, places.reshape(np.shape(rows)), to, FLOAT32)
    with np.errstate(all="ignore"):
        target[touched] += sums


def _place(x: np.ndarray, index: Index, to: Shape, dtype: np.dtype) -> np.ndarray | None:
    out = empty(to, dtype)
    # With an ellipsis the index gives a view even of a single element.
    window = out[index if ... in index else (*index, ...)]
    if core.amp_assign(out, 0.0) is None or core.amp_assign(window, x) is None:
        return None
    return out


def _add_elements(x: np.ndarray, arrays: Sequence[Array], to: Shape, dtype: np.dtype) -> Array:
    """Scatter-add by one index array for each axis, as the gradient of `take_along_axis` does."""
    if any(np.asarray(array).dtype.kind != "i" for array in arrays):
        return None
    try:
        flat = np.ravel_multi_index(arrays, to)
    except ValueError:  # an index is negative or out of bounds
        return None
    out = _add_rows(x, flat, (math.prod(to),), dtype)
    return None if out is None else out.reshape(to)


def _picks_rows(index: Index, rank: int) -> bool:
    """Return whether the index is `[array]`, perhaps spelled `[array, :]` or `[array, ...]`."""
    if not 0 < len(index) <= rank or index[0] is not OPERAND:
        return False
    rest = index[1:]
    if len(rest) == 1 and rest[0] is ...:
        return True
    return all(type(item) is slice and item == _WHOLE_AXIS for item in rest)


def _add_rows(x: np.ndarray, rows: Array, to: Shape, dtype: np.dtype) -> np.ndarray | None:
    if type(rows) is not np.ndarray or rows.dtype.kind not in "iu":
        return None
    if not np.can_cast(rows.dtype, np.intp) or x.shape != rows.shape + to[1:]:
        return None
    rows = rows.astype(np.intp, order="C")
    matrix = x.reshape(rows.size, math.prod(to[1:]))
    out = core.amp_scatter_rows(matrix, rows.ctypes.data, to[0], dtype)
    return None if out is None else out.reshape(to)
