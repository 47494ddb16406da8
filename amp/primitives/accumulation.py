"""`ufunc.at`: values combined into a copy of an array, where an index may name a place twice."""

from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion
from amp.primitives.declaration import Primitive, declare, single_op
from amp.primitives.movement import Index, fill, getitem


def _combined_at(combine: np.ufunc) -> Callable[..., Array]:
    """A copy of `x` with `y` combined into it at the index, as by `ufunc.at`."""

    def reference(x: Array, y: Array, *arrays: Array, index: Index) -> Array:
        out = np.array(x, order="K")
        combine.at(out, fill(index, arrays), y)
        return out

    return reference


def _factor_vjp(g: Array, x: Array, y: Array, indices: tuple[Array, ...], index: Index) -> Array:
    """Each factor's gradient is the product of the others, so zeros are counted, not divided by."""

    def picked(array: Array) -> Array:
        return getitem(array, *indices, index=index)

    is_zero = np.broadcast_to(y == 0, picked(g).shape)
    nonzero = y + is_zero
    product = index_multiply(g * x, nonzero, *indices, index=index)
    zeros = index_add(np.zeros(x.shape, int), is_zero, *indices, index=index)
    return np.where(picked(zeros) > is_zero, 0, picked(product) / nonzero)


index_add: Primitive = declare(
    "index_add",
    _combined_at(np.add),
    operands="x y",
    promote=promotion.first,
    vjp=(
        single_op(lambda g: g),
        single_op(lambda g, indices, index: getitem(g, *indices, index=index)),
    ),
)


def _extremum_at(name: str, combine: np.ufunc) -> Primitive:
    """The gradient is shared equally among all that equal the result."""

    def shares(g: Array, x: Array, y: Array, out: Array, indices: Any, index: Index) -> Any:
        winners = y == getitem(out, *indices, index=index)
        counts = index_add((x == out).astype(int), winners, *indices, index=index)
        return g / counts, winners

    def for_x(g: Array, x: Array, y: Array, out: Array, indices: Any, index: Index) -> Array:
        return shares(g, x, y, out, indices, index)[0] * (x == out)

    def for_y(g: Array, x: Array, y: Array, out: Array, indices: Any, index: Index) -> Array:
        share, winners = shares(g, x, y, out, indices, index)
        return getitem(share, *indices, index=index) * winners

    return declare(
        name, _combined_at(combine), operands="x y", promote=promotion.first, vjp=(for_x, for_y)
    )


index_maximum = _extremum_at("index_maximum", np.maximum)
index_minimum = _extremum_at("index_minimum", np.minimum)
index_multiply: Primitive = declare(
    "index_multiply",
    _combined_at(np.multiply),
    operands="x y",
    promote=promotion.first,
    vjp=(
        single_op(lambda g, y, indices, index: index_multiply(g, y, *indices, index=index)),
        _factor_vjp,
    ),
)


AT = {
    np.add: index_add,
    np.multiply: index_multiply,
    np.maximum: index_maximum,
    np.minimum: index_minimum,
}
