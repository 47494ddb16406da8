"""Round an array as a recipe does, in array code that NumPy and PyTorch both run.

This is the reference for kernels/common/recipes.h. Each step is one float32 operation, and a
divisor is always an array, since PyTorch would multiply by the reciprocal of a number.
"""

from typing import Any, NamedTuple

from amp.base.formats import Array
from amp.base.recipes import E4M3, Element, Rounding, Scaling

_LEAST_MAXIMUM = 1e-12
_LEAST_MX_SCALE = 2.0**-127
_EXPONENT_BITS = 0x7F800000


class Scales(NamedTuple):
    """Holds the factors of each group: into the narrow format, and back out of it."""

    into: Array
    back: Array


def round_to(xp: Any, x: Array, rounding: Rounding, axis: int = -1) -> Array:
    """Round a float32 array of rank 2 or more, in groups along `axis`, which is -1 or -2.

    `xp` is the array's module, `numpy` or `torch`.
    """
    if 0 in x.shape:
        return x + 0
    *batch, rows, columns = x.shape
    height, width = rounding.group(rows, columns, axis)
    whole = _padded(xp, _padded(xp, x, -2, height), -1, width)
    groups = whole.reshape(*batch, whole.shape[-2] // height, height, -1, width)
    scales = scales_of(xp, xp.amax(abs(groups), axis=(-3, -1), keepdims=True), rounding)
    codes = nearest(xp, groups * scales.into, rounding.element)
    if rounding.scaling is Scaling.PER_TENSOR:
        values = codes / scales.into
    else:
        values = (codes + 0 if rounding.scaling is Scaling.INTEGER else codes) * scales.back
    return values.reshape(whole.shape)[..., :rows, :columns]


def scales_of(xp: Any, largest: Array, rounding: Rounding) -> Scales:
    """Return the scales of all the groups of a tensor, given their largest magnitudes."""
    scaling, overall = rounding.scaling, xp.amax(largest).reshape(1)
    # A NaN scale makes its whole group NaN, so that clipping never hides an overflow.
    a, overall = (xp.where(xp.isfinite(x), x, xp.nan) for x in (largest, overall))
    a = overall if scaling is Scaling.PER_TENSOR else a
    one, limit = xp.ones_like(overall), xp.full_like(overall, rounding.element.largest)
    if scaling is Scaling.INTEGER:
        back = a / limit
        return Scales(one / xp.clip(back, _LEAST_MAXIMUM, None), back)
    if scaling is Scaling.TWO_LEVELS:
        outer = xp.clip(overall / (limit * E4M3.largest), 2.0**-120, None)
        inner = nearest(xp, xp.clip(a / limit / outer, E4M3.smallest_normal, None), E4M3)
        return Scales(one / outer / inner, outer * inner)
    if scaling in (Scaling.MX_UP, Scaling.MX_DOWN):
        step = _power_above(xp, a / limit) if scaling is Scaling.MX_UP else _power_below(xp, a) / 4
        back = xp.where(xp.isnan(a), a, xp.clip(step, _LEAST_MX_SCALE, None))
        return Scales(one / back, back)
    into = xp.clip(limit / a, None, rounding.element.largest / _LEAST_MAXIMUM)
    if scaling is Scaling.POWER_OF_TWO:
        into = xp.where(xp.isnan(a), a, _power_below(xp, into))
    return Scales(into, one / into)


def nearest(xp: Any, x: Array, element: Element) -> Array:
    """Clip to the format's range, and round to its nearest value, with ties to even."""
    x = xp.clip(x, -element.largest, element.largest)
    if element.smallest_normal > element.largest:  # It holds integers.
        return xp.round(x)
    step = xp.clip(_power_below(xp, x), element.smallest_normal, None) * 2.0**-element.mantissa
    return xp.round(x / step) * step


def _power_below(xp: Any, x: Array) -> Array:
    """Return the largest power of two that is at most `abs(x)`, or 0 for a subnormal."""
    return (x.view(xp.int32) & _EXPONENT_BITS).view(xp.float32)


def _power_above(xp: Any, x: Array) -> Array:
    """Return the smallest power of two that is at least `x`, or 0 if that is below MX's scales."""
    power = ((x.view(xp.int32) + 0x7FFFFF) & _EXPONENT_BITS).view(xp.float32)
    return power * (x > _LEAST_MX_SCALE)


def _padded(xp: Any, x: Array, axis: int, multiple: int) -> Array:
    """Append zeros along `axis`, up to a multiple that is at most its length."""
    if not (missing := -x.shape[axis] % multiple):
        return x
    zeros = xp.zeros_like(x[..., :missing] if axis == -1 else x[..., :missing, :])
    return xp.concatenate([x, zeros], axis)
