"""These ops are the matrix products and the linear solver."""

import math

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion, shapes
from amp.primitives.declaration import Primitive, declare, fused, single_op


def rows(x: Array) -> Array:
    """Return `x` as a matrix, with its leading axes merged."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul_right_vjp(g: Array, x: Array, shape: tuple[int, ...]) -> Array:
    if len(shape) == 2:  # a weight that the batch shares: one product sums over the batch too
        return rows(x).mT @ rows(g)
    return x.mT @ g


# Both operands have rank 2 or more, and the leading axes broadcast.
matmul = declare(
    "matmul",
    np.matmul,
    operands="x y",
    shape_rule=shapes.product,
    vjp=(single_op(lambda g, y: g @ y.mT), single_op(_matmul_right_vjp)),
)


def _solve_shape(x: Array, y: Array) -> shapes.Result:
    shapes.require_equal(*x.shape[-2:])
    return shapes.product(x, y)


def _addmm_shape(x: Array, y: Array, input: Array, alpha: float, beta: float) -> shapes.Result:
    added = input.shape if beta else ()
    return shapes.Result(np.broadcast_shapes(shapes.product(x, y).shape, added))


solve: Primitive = declare(
    "solve",
    np.linalg.solve,
    operands="x y",
    vjp=(lambda g, x, out: -solve(x.mT, g) @ out.mT, lambda g, x: solve(x.mT, g)),
    shape_rule=_solve_shape,
    promote=promotion.solver,
)

addmm = fused(
    "addmm",
    lambda x, y, input, alpha, beta: alpha * (x @ y) + (beta * input if beta else 0),
    operands="x y input",
    shape_rule=_addmm_shape,
    uncast="input",
    vjp=(
        lambda g, y, alpha: alpha * (g @ y.mT),
        lambda g, x, alpha: alpha * (x.mT @ g),
        lambda g, beta: beta * g,
    ),
)


def _chain(*matrices: Array) -> Array:
    return np.linalg.multi_dot(matrices) if len(matrices) > 1 else matrices[0]


def _chain_vjp(g: Array, values: tuple[Array, ...], position: int) -> Array:
    before, after = values[:position], values[position + 1 :]
    return _chain(*(x.mT for x in before[::-1]), g, *(x.mT for x in after[::-1]))


def _chain_shape(*matrices: Array) -> shapes.Result:
    products = list(map(shapes.product, matrices, matrices[1:]))
    return shapes.Result((len(matrices[0]), products[-1].shape[1]))


multi_dot = fused(
    "multi_dot", _chain, operands="", variadic=True, vjp=_chain_vjp, shape_rule=_chain_shape
)

# The two products of attention. Scores can be far outside float16's range, so they stay float32.
attention_scores = fused(
    "attention_scores",
    lambda x, y, scale: x @ y * scale,
    operands="x y",
    vjp=(lambda g, y, scale: g @ y.mT * scale, lambda g, x, scale: x.mT @ g * scale),
    shape_rule=shapes.product,
    keeps_accumulator=True,
    listed_as="attention",
)
attention_values = fused(
    "attention_values",
    lambda x, y: x @ y,
    operands="x y",
    vjp=matmul.gradients,
    shape_rule=shapes.product,
    listed_as="attention",
)
