"""Lower NumPy's and SciPy's convolutions and correlations, to `conv` with one channel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from amp.base.formats import Array, is_float
from amp.primitives.convolution import conv
from amp.primitives.im2col import Geometry
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers

_MODES = ("full", "same", "valid")
_PADDINGS = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}
_MOST_DIRECT_TAPS = 1024


def _operands(x: Any, y: Any, mode: Any, rank: int | None = None) -> tuple[Array, Array]:
    x, y = array(x), array(y)
    if mode not in _MODES or x.ndim != y.ndim or not x.ndim or rank not in (None, x.ndim):
        raise NoRule
    if not (x.size and y.size) or x.dtype == y.dtype == bool:
        raise NoRule
    return x, y


def _kept(shape: Sequence[int], taps: Sequence[int], mode: str, late: bool = False) -> list[range]:
    """Return the places of the full convolution that `mode` keeps, along each axis.

    An even kernel has two centres, and `late` takes the second.
    """
    pairs = list(zip(shape, taps, strict=True))
    if mode == "full":
        return [range(n + k - 1) for n, k in pairs]
    if mode == "same":
        return [range(start := (k - 1 + late) // 2, start + n) for n, k in pairs]
    if any(n < k for n, k in pairs) and any(n > k for n, k in pairs):
        raise ValueError("For 'valid' mode, one must be at least as large as the other")
    return [range(min(n, k) - 1, max(n, k)) for n, k in pairs]


def _direct(x: Array, kernel: Array, kept: list[range]) -> Array:
    """Return these places of the full convolution."""
    if x.size < kernel.size and all(r.start < n for r, n in zip(kept, x.shape, strict=True)):
        x, kernel = kernel, x
    before = tuple(k - 1 - r.start for k, r in zip(kernel.shape, kept, strict=True))
    geometry = Geometry((1,) * x.ndim, (1,) * x.ndim, before, 1)
    weight, to = np.flip(kernel)[None, None], tuple(map(len, kept))
    return bind(conv, x[None, None], weight, 0, geometry=geometry, to=to)[0, 0]


def _reversed(kernel: Array) -> Array:
    """Return the kernel that turns a convolution into a correlation."""
    return np.flip(kernel).conj()


@lowers(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Array:
    a, v = _operands(np.atleast_1d(array(a)), np.atleast_1d(array(v)), mode, 1)
    a, v = (a, v) if len(a) >= len(v) else (v, a)
    return _direct(a, v, _kept(a.shape, v.shape, mode))


@lowers(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Array:
    a, v = _operands(a, v, mode, 1)
    if len(a) >= len(v):
        return _convolve(a, _reversed(v), mode)
    return _direct(_reversed(v), a, _kept(v.shape, a.shape, mode, late=True))


def _in_two_dimensions(
    x: Array, kernel: Array, mode: str, boundary: str, fill: Any, late: bool
) -> Array:
    kept = _kept(x.shape, kernel.shape, mode, late)
    if mode == "valid" or (boundary == "fill" and type(fill) in (int, float) and fill == 0):
        return _direct(x, kernel, kept)
    if boundary not in _PADDINGS or np.ndim(fill):
        raise NoRule
    axes = zip(x.shape, kernel.shape, kept, strict=True)
    widths = [(k - 1 - r.start, r.stop - n) for n, k, r in axes]
    options = {"constant_values": fill} if boundary == "fill" else {}
    x = (
        x
        if is_float(x.dtype) or not is_float(kernel.dtype)
        else x.astype(np.result_type(x, kernel))
    )
    x = np.pad(x, widths, _PADDINGS[boundary], **options)  # type: ignore[call-overload]
    return _direct(x, kernel, _kept(x.shape, kernel.shape, "valid"))


@lowers("scipy.signal.convolve2d")
def _convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    x, kernel = _operands(in1, in2, mode, 2)
    return _in_two_dimensions(x, kernel, mode, boundary, fillvalue, late=False)


@lowers("scipy.signal.correlate2d")
def _correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    x, kernel = _operands(in1, in2, mode, 2)
    return _in_two_dimensions(x, _reversed(kernel), mode, boundary, fillvalue, late=True)


@lowers("scipy.signal.fftconvolve", "scipy.signal.oaconvolve")
def _fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Array:
    x, y = _operands(in1, in2, mode)
    asked = range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim)
    # An axis along which one operand has length 1 is a broadcast product.
    over = [i for i in asked if x.shape[i] > 1 and y.shape[i] > 1]
    sizes = [x.shape[i] + y.shape[i] - 1 for i in over]
    if over:
        is_real = "c" not in (x.dtype.kind, y.dtype.kind)
        there, back = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
        fast = [1 << math.ceil(math.log2(n)) for n in sizes]
        full = back(there(x, fast, over) * there(y, fast, over), fast, over)
    else:
        full = x * y
    index = [slice(None)] * x.ndim
    if mode == "same":
        index = [slice(i := (m - n) // 2, i + n) for m, n in zip(full.shape, x.shape, strict=True)]
    kept = _kept([x.shape[i] for i in over], [y.shape[i] for i in over], mode)
    for axis, places in zip(over, kept, strict=True):
        index[axis] = slice(places.start, places.stop)
    return full[tuple(index)].copy()


@lowers("scipy.signal.convolve")
def _convolve_nd(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    x, y = _operands(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise NoRule
    by_fft = method == "fft" or (method == "auto" and min(x.size, y.size) > _MOST_DIRECT_TAPS)
    if by_fft and is_float(x.dtype) and is_float(y.dtype):
        return _fftconvolve(x, y, mode)
    return _direct(x, y, _kept(x.shape, y.shape, mode))


@lowers("scipy.signal.correlate")
def _correlate_nd(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    x, y = _operands(in1, in2, mode)
    return _convolve_nd(x, _reversed(y), mode, method)
