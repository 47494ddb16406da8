"""Define the matrix products that NumPy lacks."""

import math
from collections.abc import Sequence

import numpy as np

from amp.base.formats import Array
from amp.ops.conventions import check_rank, on_tracers
from amp.primitives import linalg
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import array


@on_tracers
def addmm(input: Array, x: Array, y: Array, *, beta: float = 1.0, alpha: float = 1.0) -> Array:
    """Return `beta * input + alpha * (x @ y)`, for matrices. `input` broadcasts.

    >>> addmm(np.ones(2), np.eye(2), np.eye(2), alpha=2).tolist()
    [[3.0, 1.0], [1.0, 3.0]]
    """
    check_rank(x, "x", 2)
    check_rank(y, "y", 2)
    np.broadcast_to(np.empty(np.shape(input), "V0"), (len(x), y.shape[1]))
    return bind(linalg.addmm, x, y, input, alpha=float(alpha), beta=float(beta))


@on_tracers
def multi_dot(x: Sequence[Array]) -> Array:
    """Multiply matrices in the cheapest order. The first and last may be vectors.

    >>> float(multi_dot([np.ones(2), np.ones((2, 3)), np.ones(3)]))
    6.0
    """
    if len(x) < 2:
        raise ValueError(f"multi_dot needs at least two arrays, but got {len(x)}")
    first, *middle, last = map(array, x)
    chain = [
        first[None] if first.ndim == 1 else first,
        *middle,
        last[:, None] if last.ndim == 1 else last,
    ]
    for i, matrix in enumerate(chain):
        check_rank(matrix, f"x[{i}]", 2)
    return bind(linalg.multi_dot, *chain).reshape(first.shape[:-1] + last.shape[1:])[()]


@on_tracers
def matmul_with_flatten(
    x: Array, y: Array, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> Array:
    """Multiply `x` and `y` as matrices, whose rows are their first `*_num_col_dims` axes.

    >>> matmul_with_flatten(np.ones((5, 2, 3)), np.ones((6, 4))).shape
    (5, 4)
    """

    def matrix(a: Array, name: str, leading: int) -> Array:
        if not 0 < leading < a.ndim:
            raise ValueError(
                f"{name}_num_col_dims={leading} does not cut the shape {a.shape} in two"
            )
        return a.reshape(math.prod(a.shape[:leading]), math.prod(a.shape[leading:]))

    product = bind(linalg.multi_dot, matrix(x, "x", x_num_col_dims), matrix(y, "y", y_num_col_dims))
    return product.reshape(x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:])
