"""What an optimizer step tells a backend."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Method(enum.IntEnum):
    """The numbering is that of `amp::Method` in kernels/common/updates.h."""

    SGD = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAM = 3

    @property
    def moments(self) -> int:
        return {Method.SGD: 0, Method.ADAM: 2}.get(self, 1)


class Coefficients(NamedTuple):
    """One step's scalars, worked out in double precision. The order is `amp::Coefficients`'s."""

    step_size: float
    gradient_factor: float = 1.0
    """Unscales and clips."""
    l2: float = 0.0
    """Weight decay that is added to the gradient."""
    shrink: float = 1.0
    """Weight decay that multiplies the weight."""
    beta1: float = 0.0
    one_minus_beta1: float = 1.0
    beta2: float = 0.0
    one_minus_beta2: float = 1.0
    second_correction: float = 1.0
    """1 / sqrt(1 - beta2 ** t)."""
    epsilon: float = 0.0


class Weights(NamedTuple):
    """The state of all the parameters. Every array is C-contiguous."""

    masters: Sequence[np.ndarray]
    working: Sequence[np.ndarray]
    """What the model reads: the master itself, or a read-only 16-bit copy."""
    moments: Sequence[Sequence[np.ndarray]]
    """For each of the method's moments, a float32 array for each parameter."""
