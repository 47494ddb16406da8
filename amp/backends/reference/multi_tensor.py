"""The optimizer's passes are written here in NumPy. `updates.MultiTensor` has their contracts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.backends.reference.planning import UpdatePlan, decide, scramble, update_scaling  # noqa: F401
from amp.backends.updates import (
    Arrays,
    Delivered,
    Delivery,
    Method,
    Storage,
    Weight,
    Weights,
    side_by_side,
)
from amp.base.formats import BFLOAT16, FLOAT32, FORMATS, Array

_ALIGNMENT = 64


def allocate(shapes: Sequence[tuple[int, ...]], dtype: np.dtype) -> list[np.ndarray]:
    starts, size = side_by_side(shapes, dtype, _ALIGNMENT)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    memory.fill(0)
    skip = -memory.ctypes.data % _ALIGNMENT
    return [
        np.ndarray(shape, dtype, memory, skip + at)
        for shape, at in zip(shapes, starts, strict=True)
    ]


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype)


def conform(x: Array) -> np.ndarray:
    x = np.asarray(x)
    flags = x.flags
    if x.dtype in FORMATS and flags.c_contiguous and flags.aligned:
        return x
    with np.errstate(over="ignore"):
        return np.array(x, FLOAT32, order="C")


def upload(x: np.ndarray) -> np.ndarray:
    return np.array(x, order="C")


def download(x: Array) -> np.ndarray:
    return np.asarray(x, x.dtype.newbyteorder("="), order="C")


def fetch(*arrays: Array) -> Delivery:
    return Delivered(tuple(x.copy() if isinstance(x, np.ndarray) else x for x in arrays))


@np.errstate(all="ignore")
def squared_norms(arrays: Arrays) -> np.ndarray:
    return np.array([np.square(_wide(x), dtype=np.float64).sum() for x in arrays])


@np.errstate(all="ignore")
def accumulate(
    sums: Arrays, arrays: Arrays, factor: float, scale: Array = None, *, first: bool
) -> None:
    factor = factor if scale is None else factor / float(scale)
    for total, x in zip(sums, arrays, strict=True):
        total[...] = _wide(x) * factor if first else _wide(x) * factor + total


def unscale(grads: Arrays, scale: Array) -> tuple[list[np.ndarray], bool]:
    unscaled = [np.empty(g.shape, FLOAT32) for g in grads]
    accumulate(unscaled, grads, 1.0, scale, first=True)
    return unscaled, not all(np.isfinite(x).all() for x in unscaled)


def zero_if(found_inf: Any, arrays: Arrays) -> None:
    for x in arrays if found_inf else ():
        x[...] = 0


@np.errstate(all="ignore")
def trust_norms(plan: UpdatePlan | None, grads: Arrays, weights: Weights) -> np.ndarray:
    squares = np.zeros((len(grads), 2))
    if plan is not None:
        for pair, g, w in zip(squares, grads, weights.rows, strict=True):
            x = _value(w)
            pair[:] = squared_norms([x, _descent(Method.LAMB, _adapted(plan, w), w, x, g)[0]])
    return squares


@np.errstate(all="ignore")
def update(
    method: Method, plan: UpdatePlan | None, grads: Arrays, weights: Weights, squares: Array = None
) -> None:
    if plan is None:
        return
    for i, (g, w) in enumerate(zip(grads, weights.rows, strict=True)):
        p, x = _adapted(plan, w, None if squares is None else squares[i]), _value(w)
        descent, *moments = _descent(method, p, w, x, g)
        kept = w.first_moment, w.second_moment, w.gradient_mean
        for held, moment in zip(kept, moments, strict=False):
            if held is not None:
                held[...] = moment
        x = p.shrink * x - p.step_size * descent
        if p.pull:
            x = w.slow[...] = _blend(w.slow, x, p.pull)
        if p.share:
            w.open_window[...] = _blend(w.open_window, x, p.share)
        if p.closes:
            w.closed_window[...] = w.open_window
        _store(w, x, p.key)


@np.errstate(all="ignore")
def assign(weights: Weights, values: Arrays) -> None:
    for w, x in zip(weights.rows, values, strict=True):
        _store(w, _wide(x), None)


def values(weights: Weights) -> list[np.ndarray]:
    return [np.array(_value(w)) for w in weights.rows]


def _adapted(plan: UpdatePlan, w: Weight, squares: np.ndarray | None = None) -> UpdatePlan:
    if not w.decays:
        plan = plan._replace(l2=0.0, decay=0.0, shrink=1.0)
    if squares is not None and (plan.decay or plan.always_adapt) and (squares > 0).all():
        trust = math.sqrt(squares[0] / squares[1])
        plan = plan._replace(step_size=float(np.float32(plan.step_size)) * trust)
    return plan


def _descent(method: Method, p: UpdatePlan, w: Weight, x: Array, grad: Array) -> tuple[Array, ...]:
    """Return the descent per unit of step size, followed by the method's new moments."""
    g = _wide(grad) * p.gradient_factor + p.l2 * x
    if method is Method.SGD:
        return (g,)
    if method in (Method.MOMENTUM, Method.NESTEROV):
        m = p.beta1 * w.first_moment + g
        return (g + p.beta1 * m if method is Method.NESTEROV else m), m
    v = p.beta2 * w.second_moment + p.one_minus_beta2 * g * g
    if method is Method.RMS:
        mean, variance = w.gradient_mean, v
        if mean is not None:
            mean = mean + p.one_minus_beta2 * (g - mean)
            variance = np.maximum(v - mean * mean, 0)
        ratio = g / (np.sqrt(variance) + p.epsilon)
        m = ratio if w.first_moment is None else p.beta1 * w.first_moment + ratio
        return m, m, v, mean
    m = p.beta1 * w.first_moment + p.one_minus_beta1 * g
    ratio = m / (np.sqrt(v) * p.second_correction + p.epsilon)
    return (ratio * p.first_correction + p.decay * x if method is Method.LAMB else ratio), m, v


def _blend(start: Array, end: Array, share: float) -> Array:
    return end if np.float32(share) == 1 else start + share * (end - start)


def _value(w: Weight) -> Array:
    if w.storage is Storage.MASTER:
        return w.backing
    if w.storage is not Storage.KAHAN:
        return _wide(w.working)
    bits = (w.working.view(np.uint16).astype(np.int64) << 16) + w.backing
    return _contract(np.asarray(bits), w.working.dtype)


def _store(w: Weight, x: Array, key: int | None) -> None:
    if w.storage is Storage.FLOAT32:
        w.working[...] = x
        return
    if w.storage is Storage.KAHAN:
        bits = _extend(np.asarray(x), w.working.dtype)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        w.backing[...] = np.minimum(bits - (rounded << 16), 0x7FFF)
        x = _from_bits(rounded, w.working.dtype)
    elif w.storage is Storage.STOCHASTIC and key is not None:
        positions = np.arange(w.position, w.position + x.size).astype(np.uint32)
        noise = scramble(positions * 0x9E3779B9 + key).reshape(x.shape) >> 16
        x = _from_bits((_extend(np.asarray(x), w.working.dtype) + noise) >> 16, w.working.dtype)
    elif w.storage is Storage.MASTER:
        w.backing[...] = x
    w.working.flags.writeable = True
    w.working[...] = x
    w.working.flags.writeable = False


def _extend(x: np.ndarray, dtype: np.dtype) -> Array:
    """Return the bits of `x` in `dtype` with 16 more of significand, as extended.h does."""
    bits = x.view(np.uint32).astype(np.int64)
    if dtype == BFLOAT16:
        return np.where(np.isnan(x), 0x7FC0_0000, bits)
    size = np.abs(x).astype(np.float64)
    exponent = np.frexp(np.maximum(size, 2.0**-14))[1].astype(np.int64) - 1
    magnitude = ((exponent + 14) << 26) + np.floor(size * 2.0 ** (26 - exponent)).astype(np.int64)
    magnitude = np.where(size >= 65536, 0x7C00_0000, magnitude)
    return np.where(np.isnan(x), 0x7E00_0000, bits & 0x8000_0000 | magnitude)


def _contract(bits: np.ndarray, dtype: np.dtype) -> Array:
    if dtype == BFLOAT16:
        return bits.astype(np.uint32).view(FLOAT32)
    magnitude = bits & 0x7FFF_FFFF
    exponent = np.maximum(magnitude >> 26, 1) - 15
    size = (magnitude - ((exponent + 14) << 26)) * 2.0 ** (exponent - 26)
    size = np.select([magnitude > 0x7C00_0000, magnitude == 0x7C00_0000], [np.nan, np.inf], size)
    return np.where(bits >> 31, -size, size).astype(FLOAT32)


def _from_bits(bits: Any, dtype: np.dtype) -> np.ndarray:
    return np.array(bits, np.uint16).view(dtype)


def _wide(x: Array) -> Array:
    return x.astype(FLOAT32, copy=False)
