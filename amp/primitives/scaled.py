"""These ops round by a recipe below 16 bits: `round_to`, and the scaled variants of the products.

Each product rounds its operands afresh, in groups along the axis that it sums over. So do the two
products of its gradient, by roundings of their own. Rounding has the gradient 1.

An int8 operand may come with its rows' or columns' maxima, in place of the measured ones. Those
follow the other operands, the left one's first.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from amp.base import rounding as arithmetic
from amp.base.formats import FLOAT32, INT8, Array
from amp.base.recipes import Pair, Rounded, Rounding, Scaling
from amp.primitives import linalg, promotion, shapes
from amp.primitives.declaration import Gradient, Kind, Primitive, single_op


@np.errstate(all="ignore")
def _round_to(x: Array, rounding: Rounding) -> Array:
    x = np.asarray(x, FLOAT32)
    return np.array(arithmetic.round_to(np, np.atleast_2d(x), rounding).reshape(x.shape), order="C")


# Its result is always float32, so it is in no list.
round_to = Primitive(
    "round_to",
    Kind.OTHER,
    _round_to,
    ("x",),
    (single_op(lambda g: g),),
    shape_rule=lambda x, rounding: shapes.Result(x.shape, is_array=True),
    promote=lambda x: FLOAT32,
)


def maxima_by_operand(pair: Pair, maxima: Sequence[Array]) -> list[Array | None]:
    """Return the given maxima of the left and of the right operand, or None for measured ones."""
    remaining = iter(maxima)
    return [next(remaining) if rounding.is_given else None for rounding in pair]


def integer_codes(x: Array, rounding: Rounding, given: Array) -> tuple[Array, Array]:
    """Return the codes of each row of `x`, and a column of their scales."""
    if x.dtype == INT8:
        return x, np.reshape(given, (-1, 1)) / np.float32(rounding.element.largest)
    x = x.astype(FLOAT32, copy=False)
    largest = abs(x).max(-1, keepdims=True)
    if given is not None:
        given = np.reshape(given, (-1, 1)) if np.ndim(given) else given
        largest = np.where(np.isfinite(largest), given, largest).astype(FLOAT32)
    scales = arithmetic.scales_of(np, largest, rounding)
    return arithmetic.nearest(np, x * scales.into, rounding.element), scales.back


@np.errstate(all="ignore")
def _scaled_matmul(x: Array, y: Array, *maxima: Array, rounded: Rounded) -> Array:
    if (pair := rounded.operands) is None or not (x.size and y.size):
        return x @ y
    if pair[0].scaling is not Scaling.INTEGER:
        left = arithmetic.round_to(np, x.astype(FLOAT32), pair[0])
        return np.ascontiguousarray(left @ arithmetic.round_to(np, y.astype(FLOAT32), pair[1], -2))
    (left, rows), (right, columns) = map(
        integer_codes, (x, y.mT), pair, maxima_by_operand(pair, maxima)
    )
    sums = left.astype(np.float64) @ right.mT.astype(np.float64) + 0  # which is exact
    return np.ascontiguousarray(sums.astype(FLOAT32) * (rows * columns.mT))


def _shape(x: Array, y: Array, *others: Array, **attrs: object) -> shapes.Result:
    return shapes.Result(shapes.product(x, y).shape)


def _times(x: Array, y: Array, rounded: Rounded | None) -> Array:
    return x @ y if rounded is None else scaled_matmul(x, y, rounded=rounded)


# A weight that the batch shares gets its gradient from one product, which sums over the batch too.
def _left_vjp(g: Array, y: Array, shape: shapes.Shape, rounded: Rounded) -> Array:
    if len(shape) == 2 < g.ndim:
        g, y = linalg.rows(g.mT).mT, linalg.rows(y.mT).mT
    return _times(g, y.mT, rounded.gradients[0])


def _right_vjp(g: Array, x: Array, shape: shapes.Shape, rounded: Rounded) -> Array:
    if len(shape) == 2:
        g, x = linalg.rows(g), linalg.rows(x)
    return _times(x.mT, g, rounded.gradients[1])


def _variant(op: Primitive, reference: Callable[..., Array], *rules: Gradient) -> Primitive:
    return dataclasses.replace(
        op,
        name=f"scaled_{op.name}",
        reference=reference,
        gradients=rules,
        listed_as=op.listed_name,
        variant_of=op,
    )


_RULES = single_op(_left_vjp), single_op(_right_vjp)
scaled_matmul: Primitive = dataclasses.replace(
    _variant(linalg.matmul, _scaled_matmul, *_RULES), shape_rule=_shape
)

_scaled_addmm = dataclasses.replace(
    _variant(
        linalg.addmm,
        lambda x, y, input, *maxima, alpha, beta, rounded: (
            alpha * scaled_matmul(x, y, *maxima, rounded=rounded) + (beta * input if beta else 0)
        ),
        Gradient(lambda g, y, shape, alpha, rounded: alpha * _left_vjp(g, y, shape, rounded)),
        Gradient(lambda g, x, shape, alpha, rounded: alpha * _right_vjp(g, x, shape, rounded)),
        Gradient(lambda g, beta: beta * g),
    ),
    shape_rule=lambda x, y, input, *maxima, alpha, beta, rounded: linalg.addmm.shape_rule(
        x, y, input, alpha, beta
    ),
)

_scaled_scores = dataclasses.replace(
    _variant(
        linalg.attention_scores,
        lambda x, y, *maxima, scale, rounded: scaled_matmul(x, y, *maxima, rounded=rounded) * scale,
        Gradient(lambda g, y, shape, scale, rounded: _left_vjp(g, y, shape, rounded) * scale),
        Gradient(lambda g, x, shape, scale, rounded: _right_vjp(g, x, shape, rounded) * scale),
    ),
    shape_rule=_shape,
)


def _like_matmul(op: Primitive) -> Primitive:
    """Return the variant of a fused op that, with two operands, is only their product."""
    fields = {"operands": ("x", "y"), "variadic": False, "shape_rule": _shape}
    return dataclasses.replace(_variant(op, scaled_matmul, *_RULES), **fields)  # type: ignore[arg-type]


SCALED = {
    linalg.matmul: scaled_matmul,
    linalg.addmm: _scaled_addmm,
    linalg.attention_scores: _scaled_scores,
    linalg.attention_values: _like_matmul(linalg.attention_values),
    linalg.multi_dot: _like_matmul(linalg.multi_dot),
}
"""Maps each product to its scaled variant, which takes the attribute `rounded` too."""


def _packed_vjp(g: Array, indices: Sequence[Array], rounded: Rounded) -> Array:
    assert rounded.operands is not None
    codes, maxima = indices[0], indices[-1]
    return g * (maxima / rounded.operands[1].element.largest) @ codes.mT.astype(FLOAT32)


# Its right operand is int8 codes already. They count as an index, so that no list casts them.
packed_matmul = Primitive(
    "packed_matmul",
    Kind.OTHER,
    _scaled_matmul,
    ("x",),
    (Gradient(_packed_vjp),),
    shape_rule=_shape,
    promote=promotion.inexact,
    listed_as="matmul",
)
