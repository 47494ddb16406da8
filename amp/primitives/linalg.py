"""Linear algebra."""

import math

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion
from amp.primitives.declaration import Primitive, declare, fused, single_op


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul_right_vjp(g: Array, x: Array, shape: tuple[int, ...]) -> Array:
    if len(shape) == 2:  # a weight that the batch shares: one product sums over the batch too
        return _rows(x).mT @ _rows(g)
    return x.mT @ g


# Both operands have rank 2 or more, and the leading axes broadcast.
matmul = declare(
    "matmul",
    np.matmul,
    operands="x y",
    vjp=(single_op(lambda g, y: g @ y.mT), single_op(_matmul_right_vjp)),
)

solve: Primitive = declare(
    "solve",
    np.linalg.solve,
    operands="x y",
    vjp=(lambda g, x, out: -solve(x.mT, g) @ out.mT, lambda g, x: solve(x.mT, g)),
    promote=promotion.solver,
)

addmm = fused(
    "addmm",
    lambda x, y, input, alpha, beta: alpha * (x @ y) + (beta * input if beta else 0),
    operands="x y input",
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


multi_dot = fused("multi_dot", _chain, operands="", variadic=True, vjp=_chain_vjp)

# The two products of attention. Scores can be far outside float16's range, so they stay float32.
attention_scores = fused(
    "attention_scores",
    lambda x, y, scale: x @ y * scale,
    operands="x y",
    vjp=(lambda g, y, scale: g @ y.mT * scale, lambda g, x, scale: x.mT @ g * scale),
    keeps_accumulator=True,
    listed_as="attention",
)
attention_values = fused(
    "attention_values",
    lambda x, y: x @ y,
    operands="x y",
    vjp=matmul.gradients,
    listed_as="attention",
)
