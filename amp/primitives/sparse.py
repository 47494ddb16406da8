"""This op multiplies a sparse matrix, given as its CSR arrays, by a dense one."""

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import Array
from amp.primitives.declaration import Primitive, declare
from amp.primitives.movement import OPERAND, getitem
from amp.primitives.ordering import searchsorted
from amp.primitives.shapes import Result, Shape, require_equal


def _places(columns: Array, starts: Array, transposed: bool) -> tuple[Array, Array]:
    """Return the row and the column of each stored entry."""
    entries = np.ones_like(columns).cumsum() - 1
    rows = searchsorted(starts, entries, side="right") - 1
    return (columns, rows) if transposed else (rows, columns)


def _shape(x: Array, y: Array, *indices: Array, of: Shape, transposed: bool) -> Result:
    rows, columns = of[::-1] if transposed else of
    require_equal(columns, len(y))
    return Result((rows, y.shape[1]))


def _product(
    x: Array, y: Array, columns: Array, starts: Array, of: Shape, transposed: bool
) -> Array:
    shape = _shape(x, y, of=of, transposed=transposed).shape
    if on_device(y):
        targets, sources = _places(columns, starts, transposed)
        out = np.zeros_like(y, np.result_type(x, y), shape=shape)
        np.add.at(out, targets, x[:, None] * y[sources])
        return out
    import scipy.sparse

    matrix = scipy.sparse.csr_array((x, columns, starts), of)
    return (matrix.T if transposed else matrix) @ y


def _entries_vjp(g: Array, y: Array, indices: tuple[Array, Array], transposed: bool) -> Array:
    rows, columns = _places(*indices, transposed)
    return (getitem(g, rows, index=(OPERAND,)) * getitem(y, columns, index=(OPERAND,))).sum(1)


def _dense_vjp(
    g: Array, x: Array, indices: tuple[Array, ...], of: Shape, transposed: bool
) -> Array:
    return sparse_matmul(x, g, *indices, of=of, transposed=not transposed)


# `x` has the stored entries, and `of` is the shape of the matrix before it is `transposed`.
sparse_matmul: Primitive = declare(
    "sparse_matmul", _product, operands="x y", vjp=(_entries_vjp, _dense_vjp), shape_rule=_shape
)
