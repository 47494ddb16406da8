"""Lower `np.fft` to one primitive, the complex transform along the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import complex_numbers
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import reuse
from amp.tracing.tracer import LOWERINGS

reuse(np.fft.fft2, np.fft.ifft2, np.fft.rfft2, np.fft.irfft2)
reuse(np.fft.fftn, np.fft.ifftn, np.fft.rfftn, np.fft.irfftn)
reuse(np.fft.fftshift, np.fft.ifftshift)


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


def _along_axis(
    step: Callable[..., Array], a: Array, n: int | None = None, axis: int = -1, norm: Any = None
) -> Array:
    return step(a.swapaxes(axis, -1), n, norm).swapaxes(axis, -1)


LOWERINGS[np.fft.fft] = partial(_along_axis, _fft)
LOWERINGS[np.fft.ifft] = partial(_along_axis, _ifft)
LOWERINGS[np.fft.rfft] = partial(_along_axis, _rfft)
LOWERINGS[np.fft.irfft] = partial(_along_axis, _irfft)
