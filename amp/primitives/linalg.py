"""Linear algebra."""

import math

import numpy as np

from amp.ir.formats import Array
from amp.primitives import promotion
from amp.primitives.declaration import Primitive, declare, single_op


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
