"""These ops take the parts of complex numbers, and the Fourier transform.

Gradients follow PyTorch's convention. A rule with a complex result is written as for real
numbers: autodiff conjugates its cotangent on the way in and its result on the way out.
"""

from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion, shapes
from amp.primitives.declaration import Primitive, declare, single_op
from amp.primitives.elementwise import ufunc
from amp.primitives.movement import movement

ufunc(np.conjugate, "x", single_op(lambda g: g.conj()))
real = movement("real", np.real, lambda g: g + 0j, promote=promotion.real)
imag = movement("imag", np.imag, lambda g: g * 1j, promote=promotion.real)


def _fft_shape(x: Array, inverse: bool, norm: Any) -> shapes.Result:
    np.fft.fft(np.empty((0, x.shape[-1])), norm=norm)  # this transforms no row, but checks both
    return shapes.like_first(x)


# It transforms the last axis. Its matrix is symmetric, so it is its own transpose.
fft: Primitive = declare(
    "fft",
    lambda x, inverse, norm: (np.fft.ifft if inverse else np.fft.fft)(x, norm=norm),
    vjp=lambda g, inverse, norm: fft(g, inverse=inverse, norm=norm),
    shape_rule=_fft_shape,
    promote=promotion.complex_,
)
