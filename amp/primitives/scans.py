"""These ops take running sums, products and extrema along one axis."""

from typing import Any

import numpy as np

from amp.base.devices import array_module, on_device
from amp.base.formats import Array
from amp.primitives import promotion, shapes
from amp.primitives.declaration import GradientRule, Primitive, declare, single_op

_MOST_STEPS, _THIN = 256, 64


def shifted(x: Array, axis: int, fill: int) -> Array:
    """Return `x` moved one place along `axis`, with `fill` in the place that opens."""
    before = (slice(None),) * axis
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    opening = array_module(x).full(shape, bool(fill))
    return np.concatenate([opening, x], axis)[(*before, slice(-1))]


def _recurrence(factors: np.ndarray, terms: np.ndarray, axis: int) -> np.ndarray:
    """Solve out[i] = factors[i] * out[i - 1] + terms[i]."""
    out = terms.astype(np.result_type(factors, terms))
    rows, factors = np.moveaxis(out, axis, 0), np.moveaxis(factors, axis, 0)
    # A long, thin array takes log n passes in place of n steps, if no product can overflow.
    if len(rows) > max(_MOST_STEPS, rows.size / _THIN) and (abs(factors) <= 1).all():
        for reach in (1 << i for i in range(len(rows).bit_length())):
            rows[reach:] += factors[reach:] * rows[:-reach]
            factors = np.concatenate([factors[:reach], factors[reach:] * factors[:-reach]])
        return out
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


def _running(name: str, combine: np.ufunc, vjp: GradientRule, **fields: Any) -> Primitive:
    def reference(x: Array, axis: int) -> Array:
        if not on_device(x):
            return combine.accumulate(x, axis)
        # CuPy accumulates only sums and products, so this doubles each element's reach in turn.
        out, reach = x.copy("K"), 1
        rows = np.moveaxis(out, axis, 0)
        while reach < len(rows):
            rows[reach:] = combine(rows[reach:], rows[:-reach])
            reach *= 2
        return out

    return declare(name, reference, vjp=vjp, **fields)


def _previous(x: Array, axis: int) -> Array:
    """Return `x` moved one place along `axis`, with its first element twice."""
    before = (slice(None),) * axis
    return np.concatenate([x[(*before, slice(1))], x[(*before, slice(-1))]], axis)


def _running_extremum_vjp(g: Array, x: Array, out: Array, axis: int) -> Array:
    """Each result's gradient is shared equally among the elements so far that tie for it."""
    chosen, unchanged = x == out, out == _previous(out, axis)
    ties = recurrence(unchanged, chosen.astype(np.result_type(g.dtype, np.float32)), axis=axis)
    return chosen * _backwards(g / ties, unchanged, axis)


def _logcumsumexp_vjp(g: Array, x: Array, out: Array, axis: int) -> Array:
    """No exponent here is positive. An element that is -inf gets no gradient."""
    total = np.where(out == -np.inf, 0, out)
    return np.exp(x - total) * _backwards(g, np.exp(_previous(out, axis) - total), axis)


cummax = _running("cummax", np.maximum, _running_extremum_vjp)
cummin = _running("cummin", np.minimum, _running_extremum_vjp)
logcumsumexp = _running("logcumsumexp", np.logaddexp, _logcumsumexp_vjp, promote=promotion.inexact)
