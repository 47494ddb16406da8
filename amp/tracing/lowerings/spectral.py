"""`np.fft`, all of it on one complex transform along the last axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from amp.base.formats import Array
from amp.primitives import complex_numbers
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, lowers
from amp.tracing.tracer import LOWERINGS

Transform = Callable[..., Array]


def _resized(x: Array, n: int) -> Array:
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    missing = n - x.shape[-1]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing > 0 else x[..., :n]


def _fft(x: Array, n: int | None, norm: Any, inverse: bool = False) -> Array:
    x = _resized(x, x.shape[-1] if n is None else n)
    return bind(complex_numbers.fft, x, inverse=inverse, norm=norm)


def _ifft(x: Array, n: int | None, norm: Any) -> Array:
    return _fft(x, n, norm, inverse=True)


def _rfft(x: Array, n: int | None, norm: Any) -> Array:
    if x.dtype.kind == "c":
        raise TypeError("rfft takes real input")
    spectrum = _fft(x, n, norm)
    return spectrum[..., : spectrum.shape[-1] // 2 + 1].copy()


def _irfft(x: Array, n: int | None, norm: Any) -> Array:
    n = 2 * (x.shape[-1] - 1) if n is None else n
    half = _resized(x, n // 2 + 1)
    mirrored = half[..., 1 : (n + 1) // 2][..., ::-1].conj()
    return _ifft(np.concatenate([half, mirrored], -1), n, norm).real.copy()


def _along_one_axis(transform: Transform) -> Transform:
    def lowering(a: Array, n: int | None = None, axis: int = -1, norm: Any = None) -> Array:
        return transform(a.swapaxes(axis, -1), n, norm).swapaxes(axis, -1)

    return lowering


def _along_many_axes(on_last: Any, on_others: Any, default_axes: Any) -> Transform:
    def lowering(a: Array, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Array:
        if axes is None:
            axes = range(a.ndim) if s is None else range(-len(s), 0)
        if not len(axes) or (s is not None and len(s) != len(axes)):
            raise NoRule
        sizes = [
            None if n == -1 and on_last is not np.fft.irfft else n for n in s or [None] * len(axes)
        ]
        steps = [(on_others, n, axis) for n, axis in zip(sizes[:-1], axes[:-1], strict=True)]
        steps.append((on_last, sizes[-1], axes[-1]))
        # A transform with a real side must be the one that touches the real array.
        for transform, n, axis in steps if on_last is np.fft.irfft else steps[::-1]:
            a = transform(a, n, axis, norm)
        return a

    return lowering


for _name, _transform in {"fft": _fft, "ifft": _ifft, "rfft": _rfft, "irfft": _irfft}.items():
    _one_axis = getattr(np.fft, _name)
    _other_axes = np.fft.ifft if _name.startswith("i") else np.fft.fft
    LOWERINGS[_one_axis] = _along_one_axis(_transform)
    LOWERINGS[getattr(np.fft, _name + "2")] = _along_many_axes(_one_axis, _other_axes, (-2, -1))
    LOWERINGS[getattr(np.fft, _name + "n")] = _along_many_axes(_one_axis, _other_axes, None)


def _shift(sign: int) -> Transform:
    def lowering(x: Array, axes: Any = None) -> Array:
        over = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in over], over)

    return lowering


lowers(np.fft.fftshift)(_shift(1))
lowers(np.fft.ifftshift)(_shift(-1))
