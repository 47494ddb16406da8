"""These ops take running sums and products along one axis."""

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion, shapes
from amp.primitives.declaration import declare, single_op


def shifted(x: Array, axis: int, fill: int) -> Array:
    """Return `x` moved one place along `axis`, with `fill` in the place that opens."""
    before = (slice(None),) * axis
    opening = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), bool(fill))
    return np.concatenate([opening, x], axis)[(*before, slice(-1))]


def _recurrence(factors: np.ndarray, terms: np.ndarray, axis: int) -> np.ndarray:
    """Solve out[i] = factors[i] * out[i - 1] + terms[i]."""
    out = terms.astype(np.result_type(factors, terms))
    rows, factors = np.moveaxis(out, axis, 0), np.moveaxis(factors, axis, 0)
    for i in range(1, len(rows)):
        rows[i] += factors[i] * rows[i - 1]
    return out


def _backwards(g: Array, x: Array, axis: int) -> Array:
    """Solve s[i] = x[i + 1] * s[i + 1] + g[i]. It has no division, so zeros in `x` are safe."""
    factors = shifted(np.flip(x, axis), axis, 0)
    return np.flip(recurrence(factors, np.flip(g, axis), axis=axis), axis)


recurrence = declare(
    "recurrence",
    _recurrence,
    operands="x y",
    shape_rule=lambda x, y, axis: shapes.like_first(y),
    vjp=(lambda g, x, out, axis: _backwards(g, x, axis) * shifted(out, axis, 0), _backwards),
)
cumsum = declare(
    "cumsum",
    np.cumsum,
    promote=promotion.accumulated,
    vjp=single_op(lambda g, axis: np.flip(np.flip(g, axis).cumsum(axis), axis)),
)
cumprod = declare(
    "cumprod",
    np.cumprod,
    promote=promotion.accumulated,
    vjp=lambda g, x, axis: _backwards(g, x, axis) * shifted(x.cumprod(axis), axis, 1),
)
