"""Gather and scatter. A negative index counts from the end, as in NumPy."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from amp.base.arguments import choice, count
from amp.base.formats import Array
from amp.ops.conventions import check_rank, integer_array, on_tracers
from amp.primitives import accumulation, movement, ordering
from amp.tracing.bind import bind
from amp.tracing.lowerings.indexing import parse_index

_COMBINE = {
    "assign": movement.setitem,
    "add": accumulation.index_add,
    "mul": accumulation.index_multiply,
}


@on_tracers
def gather(x: Array, index: Array, *, axis: int = 0) -> Array:
    """Take the slices of `x` at `index` along one axis, like `np.take`.

    >>> gather(np.array([10, 20]), np.array([1, 1, 0]))
    array([20, 20, 10])
    """
    return np.take(x, integer_array(index), axis)


@on_tracers
def embedding(indices: Array, weight: Array) -> Array:
    """Return the rows of `weight` that `indices` name. A negative index is an error here.

    >>> embedding(np.array([[1]]), np.eye(2))
    array([[[0., 1.]]])
    """
    indices = integer_array(indices, "indices")
    check_rank(weight, "weight", 2)
    names = ("index", "embeddings")
    indices = bind(movement.checked_index, indices, count=len(weight), names=names)
    return np.take(weight, indices, 0)


@on_tracers
def take_along_axis(arr: Array, indices: Array, axis: int) -> Array:
    """Pick the elements of `arr` at `indices` along one axis, like `np.take_along_axis`.

    >>> take_along_axis(np.array([[10, 20]]), np.array([[1]]), axis=1)
    array([[20]])
    """
    return np.take_along_axis(arr, integer_array(indices, "indices"), axis)


def index_sample(x: Array, index: Array) -> Array:
    """Pick elements from each row, so that `out[i, j] = x[i, index[i, j]]`.

    >>> index_sample(np.array([[10, 20], [30, 40]]), np.array([[1], [0]])).tolist()
    [[20], [30]]
    """
    check_rank(x, "x", 2)
    return take_along_axis(x, index, 1)


@on_tracers
def put_along_axis(
    arr: Array, indices: Array, values: Any, axis: int, *, reduce: str = "assign"
) -> Array:
    """Copy `arr`, with `values` assigned, added or multiplied ("mul") in at `indices`.

    Of several assignments to one place, the last wins and alone gets a gradient.

    >>> put_along_axis(np.ones(3), np.array([2, 2]), 5.0, axis=0, reduce="add")
    array([ 1.,  1., 11.])
    """
    combine = _COMBINE[choice("reduce", reduce, _COMBINE)]
    indices, axis = integer_array(indices, "indices"), normalize_axis_index(axis, arr.ndim)
    check_rank(indices, "indices", arr.ndim)
    places = list(np.indices(arr.shape, sparse=True))
    places[axis] = indices
    template, arrays = parse_index(tuple(places), arr.shape)
    return bind(combine, arr, values, *arrays, index=template)


@on_tracers
def index_add(x: Array, index: Array, value: Array, axis: int) -> Array:
    """Return a copy of `x` with the slices of `value` added at `index`. Duplicates accumulate.

    >>> index_add(np.zeros(2), np.array([1, 1]), np.array([3.0, 4.0]), axis=0)
    array([0., 7.])
    """
    index, axis = integer_array(index), normalize_axis_index(axis, x.ndim)
    check_rank(index, "index", 1)
    expected = (*x.shape[:axis], len(index), *x.shape[axis + 1 :])
    if np.shape(value) != expected:
        raise ValueError(f"value has shape {np.shape(value)}, but x and index need {expected}")
    template, arrays = parse_index((*[slice(None)] * axis, index), x.shape)
    return bind(accumulation.index_add, x, value, *arrays, index=template)


@on_tracers
def topk(x: Array, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """Return the `k` largest or smallest values, sorted, and their indices. The first tie wins.

    >>> topk(np.array([1.0, 5.0, 3.0]), 2)
    (array([5., 3.]), array([1, 2]))
    """
    rows = np.moveaxis(x, axis, -1)
    if count("k", k, at_least=0) > rows.shape[-1]:
        raise ValueError(f"k is {k}, but axis {axis} has only {rows.shape[-1]} elements")
    index = np.moveaxis(bind(ordering.topk, rows, k=int(k), largest=largest), -1, axis)
    return np.take_along_axis(x, index, axis), index
