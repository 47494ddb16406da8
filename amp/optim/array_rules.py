"""Define the optimizers that are written as array code, for one parameter at a time."""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amp.backends.updates import Method, Rule
from amp.base.arguments import choice, count, flag, real
from amp.base.formats import BFLOAT16, FLOAT32, Array
from amp.optim.rules import Descent
from amp.optim.schedules import Schedule
from amp.tracing.autocast import autocast

STORING = Rule(Method.SGD, decay=1.0)
"""At a rate of 1 this rule sets a weight to `0 * weight - gradient`. So the update kernel can take
a new value, negated, in a gradient's place, and average and round it as it does for any rule."""


class StepFacts(NamedTuple):
    """Holds what an update depends on, other than arrays."""

    applied: int
    rate: float
    weight_decay: float


@dataclass(frozen=True)
class ArrayRule(Descent):
    @property
    def _rule(self) -> Rule:
        return STORING

    @property
    @abc.abstractmethod
    def _start(self) -> dict[str, float]:
        """The names of a parameter's arrays of state, with the value that each starts from."""

    @abc.abstractmethod
    def _update(self, w: Array, g: Array, state: Mapping[str, Array], now: StepFacts) -> Array:
        """Return the new weight, and update `state` in place. `w` and `g` may be overwritten."""


@dataclass(frozen=True)
class _Adaptive(ArrayRule):
    lr: Schedule = 1e-2


@dataclass(frozen=True, kw_only=True)
class RMSprop(_Adaptive):
    """Divides the gradient by the root of its running mean square, as in PyTorch.

    Args:
        alpha: The decay of the mean square.
        eps: The term added to the root.
        momentum: The decay of the running sum of the quotients.
        centered: Whether to use the gradient's variance in place of its mean square.

    >>> RMSprop(momentum=0.9).lr
    0.01
    """

    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        real("alpha", self.alpha, at_least=0, at_most=1)
        real("eps", self.eps, at_least=1e-38)
        real("momentum", self.momentum, at_least=0)
        flag("centered", self.centered)

    @property
    def _start(self) -> dict[str, float]:
        kept = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0.0 for name, is_kept in kept.items() if is_kept}

    def _update(self, w: Array, g: Array, state: Mapping[str, Array], now: StepFacts) -> Array:
        alpha, square = float(self.alpha), state["square_avg"]
        if now.weight_decay:
            g += now.weight_decay * w
        square *= alpha
        square += (1 - alpha) * g * g
        if self.centered:
            mean = state["grad_avg"]
            mean += (1 - alpha) * (g - mean)
            square = np.maximum(square - mean * mean, 0)  # Rounding can make it negative.
        g /= np.sqrt(square) + float(self.eps)
        if self.momentum:
            total = state["momentum_buffer"]
            total *= float(self.momentum)
            total += g
            g = total
        w -= now.rate * g
        return w


@dataclass(frozen=True, kw_only=True)
class Adagrad(_Adaptive):
    """Divides the gradient by the root of the sum of its squares so far, as in PyTorch.

    Args:
        lr_decay: After n steps the rate is divided by `1 + n * lr_decay`.
        initial_accumulator_value: The value that the sum starts from.
        eps: The term added to the root.

    >>> Adagrad().eps
    1e-10
    """

    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        real("lr_decay", self.lr_decay, at_least=0)
        real("initial_accumulator_value", self.initial_accumulator_value, at_least=0)
        real("eps", self.eps, at_least=1e-38)

    @property
    def _start(self) -> dict[str, float]:
        return {"sum": float(self.initial_accumulator_value)}

    def _update(self, w: Array, g: Array, state: Mapping[str, Array], now: StepFacts) -> Array:
        total = state["sum"]
        if now.weight_decay:
            g += now.weight_decay * w
        total += g * g
        g /= np.sqrt(total) + float(self.eps)
        w -= now.rate / (1 + now.applied * float(self.lr_decay)) * g
        return w


@dataclass(frozen=True, kw_only=True)
class Muon(ArrayRule):
    """Steps along a matrix's momentum, orthogonalised in bfloat16, as in PyTorch.

    It takes only matrices, so give the other parameters to another rule. Weight decay is decoupled.

    Args:
        momentum: The decay of the gradient's running mean.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: The coefficients of the Newton-Schulz polynomial.
        eps: The least norm that the momentum is divided by.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: None or "original" multiplies the rate by `sqrt(max(1, rows / columns))`,
            and "match_rms_adamw" by `0.2 * sqrt(max(rows, columns))`.

    >>> Muon(0.02).weight_decay
    0.1
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        real("momentum", self.momentum, at_least=0, below=1)
        flag("nesterov", self.nesterov)
        if not hasattr(self.ns_coefficients, "__len__") or len(self.ns_coefficients) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, not {self.ns_coefficients!r}")
        for coefficient in self.ns_coefficients:
            real("each of ns_coefficients", coefficient)
        real("eps", self.eps, at_least=1e-38)
        count("ns_steps", self.ns_steps, at_least=0)
        if self.adjust_lr_fn is not None:
            choice("adjust_lr_fn", self.adjust_lr_fn, ("original", "match_rms_adamw"))

    @property
    def _start(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def _update(self, w: Array, g: Array, state: Mapping[str, Array], now: StepFacts) -> Array:
        mean, momentum, (rows, columns) = state["momentum_buffer"], float(self.momentum), w.shape
        mean += (1 - momentum) * (g - mean)
        direction = mean - (1 - momentum) * (mean - g) if self.nesterov else mean
        if self.adjust_lr_fn == "match_rms_adamw":
            ratio = 0.2 * math.sqrt(max(rows, columns))
        else:
            ratio = math.sqrt(max(1, rows / max(columns, 1)))
        coefficients = tuple(map(float, self.ns_coefficients))
        step = _orthogonalised(direction, coefficients, int(self.ns_steps), float(self.eps))
        w *= 1 - now.rate * now.weight_decay
        w -= now.rate * ratio * step
        return w


@autocast("float32")
def _orthogonalised(x: Array, coefficients: tuple[float, ...], steps: int, eps: float) -> Array:
    """Run the Newton-Schulz iteration, and round where PyTorch's `addmm` does."""

    def rounded(x: Array) -> Array:
        return x.astype(BFLOAT16)

    a, b, c = coefficients
    is_tall = x.shape[0] > x.shape[1]
    x = rounded(x.T if is_tall else x)
    x = rounded(x / np.maximum(rounded(np.sqrt(np.sum(x * x))), eps))
    for _ in range(steps):
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(b * gram + c * (gram @ gram)) @ x)
    return (x.T if is_tall else x).astype(FLOAT32)
