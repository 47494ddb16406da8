"""Complex parts, and the Fourier transform.

Gradients follow PyTorch's convention. A rule with a complex result is written as for real
numbers: autodiff conjugates its cotangent on the way in and its result on the way out.
"""

import numpy as np

from amp.primitives import promotion
from amp.primitives.declaration import Primitive, declare, single_op
from amp.primitives.elementwise import ufunc
from amp.primitives.movement import movement

ufunc(np.conjugate, "x", single_op(lambda g: g.conj()))
real = movement("real", np.real, lambda g: g + 0j)
imag = movement("imag", np.imag, lambda g: g * 1j)

# Along the last axis. Its matrix is symmetric, so it is its own transpose.
fft: Primitive = declare(
    "fft",
    lambda x, inverse, norm: (np.fft.ifft if inverse else np.fft.fft)(x, norm=norm),
    vjp=lambda g, inverse, norm: fft(g, inverse=inverse, norm=norm),
    promote=promotion.complex_,
)
