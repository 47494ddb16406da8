"""Define attention and the matrix products that NumPy lacks."""

import math
from collections.abc import Sequence

import numpy as np

from amp.base.formats import Array, is_float
from amp.ops.activations import softmax
from amp.ops.conventions import check_rank, floats, on_tracers
from amp.primitives import linalg
from amp.tracing.bind import bind
from amp.tracing.conversions import cast_like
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


@on_tracers
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """Return `softmax(q @ k.mT * scale + mask) @ v`, for arrays of (..., positions, features).

    `scale` defaults to `features ** -0.5`. A boolean `mask` is true where a query may attend, and
    a float one is added. With `causal`, the queries are the last of the keys' positions, as when
    decoding with a cache. A query that may attend to nothing gives zeros. The scores and the
    softmax stay in float32.

    >>> attention(np.ones((2, 4)), np.ones((2, 4)), np.array([[1.0], [3.0]]), causal=True).tolist()
    [[1.0], [2.0]]
    """
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise ValueError(f"q, k and v do not fit together: {q.shape}, {k.shape} and {v.shape}")
    q, k, v = floats(q, "q"), floats(k, "k"), floats(v, "v")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    scores = bind(linalg.attention_scores, q, k.mT, scale=scale)

    allowed = mask
    if mask is not None and is_float(mask.dtype):
        allowed = mask != -np.inf
        scores = scores + cast_like(np.where(allowed, mask, 0), scores)
    elif mask is not None and mask.dtype != bool:
        raise TypeError(f"mask must be boolean, or floats to add, but has dtype {mask.dtype}")
    if causal:
        earlier = np.tri(q.shape[-2], k.shape[-2], k.shape[-2] - q.shape[-2], bool)
        allowed = earlier if allowed is None else allowed & earlier
    if allowed is not None:
        attends = allowed.any(-1, keepdims=True)
        scores = np.where(allowed | ~attends, scores, -np.inf)

    out = bind(linalg.attention_values, cast_like(softmax(scores), v), v)
    return out if allowed is None else np.where(attends, out, 0)
