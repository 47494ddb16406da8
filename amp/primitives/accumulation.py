"""These ops are `ufunc.at` on a copy of an array. An index may name a place more than once."""

from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion
from amp.primitives.declaration import GradientRule, Primitive, declare, single_op
from amp.primitives.movement import Index, assigned_shape, fill, getitem, setitem

AT: dict[np.ufunc, Primitive] = {}
"""The op that the `at` method of each ufunc runs on a tracer."""


def _declare_at(name: str, combine: np.ufunc, *vjp: GradientRule) -> Primitive:
    def reference(x: Array, y: Array, *arrays: Array, index: Index) -> Array:
        out = np.array(x, order="K")
        combine.at(out, fill(index, arrays), y)
        return out

    AT[combine] = declare(
        name, reference, operands="x y", vjp=vjp, shape_rule=assigned_shape, promote=promotion.first
    )
    return AT[combine]


def _factor_vjp(g: Array, x: Array, y: Array, indices: tuple[Array, ...], index: Index) -> Array:
    """Each factor's gradient is the product of the others, so zeros are counted, not divided by."""

    def picked(array: Array) -> Array:
        return getitem(array, *indices, index=index)

    is_zero = np.broadcast_to(y == 0, picked(g).shape)
    nonzero = y + is_zero
    product = index_multiply(g * x, nonzero, *indices, index=index)
    zeros = index_add(np.zeros(x.shape, int), is_zero, *indices, index=index)
    return np.where(picked(zeros) > is_zero, 0, picked(product) / nonzero)


def _extremum_vjps() -> tuple[GradientRule, GradientRule]:
    """Return rules that share the gradient equally among all the values that equal the result."""

    def shares(g: Array, x: Array, y: Array, out: Array, indices: Any, index: Index) -> Any:
        winners = y == getitem(out, *indices, index=index)
        counts = index_add((x == out).astype(int), winners, *indices, index=index)
        return g / counts, winners

    def for_x(g: Array, x: Array, y: Array, out: Array, indices: Any, index: Index) -> Array:
        return shares(g, x, y, out, indices, index)[0] * (x == out)

    def for_y(g: Array, x: Array, y: Array, out: Array, indices: Any, index: Index) -> Array:
        share, winners = shares(g, x, y, out, indices, index)
        return getitem(share, *indices, index=index) * winners

    return for_x, for_y


index_add: Primitive = _declare_at(
    "index_add",
    np.add,
    single_op(lambda g: g),
    single_op(lambda g, indices, index: getitem(g, *indices, index=index)),
)
UPDATES = (setitem, index_add)
"""These ops change a part of their first operand, and can be done in place."""
_declare_at("index_maximum", np.maximum, *_extremum_vjps())
_declare_at("index_minimum", np.minimum, *_extremum_vjps())
index_multiply: Primitive = _declare_at(
    "index_multiply",
    np.multiply,
    single_op(lambda g, y, indices, index: index_multiply(g, y, *indices, index=index)),
    _factor_vjp,
)
