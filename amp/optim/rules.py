"""The optimizers. Each is only its hyperparameters: `MixedPrecision` holds all the state."""

import abc
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from amp.backends.updates import Coefficients, Method
from amp.ir.arguments import real

Schedule = float | Callable[[int], float]


@dataclass(frozen=True)
class Optimizer(abc.ABC):
    lr: Schedule = 1e-3
    """A number, or a function of the count of steps applied so far."""
    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.lr):
            real("lr", self.lr, at_least=0)
        real("weight_decay", self.weight_decay, at_least=0)

    @property
    @abc.abstractmethod
    def _method(self) -> Method: ...

    @abc.abstractmethod
    def _coefficients(self, applied: int) -> Coefficients:
        """The scalars of the step that follows `applied` others."""

    def _rate(self, applied: int) -> float:
        lr = self.lr(applied) if callable(self.lr) else self.lr
        return real(f"the learning rate of step {applied}", lr, at_least=0)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Gradient descent, with momentum as PyTorch has it. Weight decay is added to the gradient.

    >>> SGD(0.1, momentum=0.9, nesterov=True)
    SGD(lr=0.1, weight_decay=0.0, momentum=0.9, nesterov=True)
    """

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not real("momentum", self.momentum, at_least=0) and self.nesterov:
            raise ValueError("nesterov=True needs a momentum above 0")

    @property
    def _method(self) -> Method:
        return (
            Method.NESTEROV if self.nesterov else Method.MOMENTUM if self.momentum else Method.SGD
        )

    def _coefficients(self, applied: int) -> Coefficients:
        return Coefficients(self._rate(applied), l2=self.weight_decay, beta1=self.momentum)


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient.

    >>> Adam(lambda step: 1e-3 * min(1, (step + 1) / 100)).betas
    (0.9, 0.999)
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.betas, "__len__") or len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            real("each of betas", beta, at_least=0, below=1)
        # With an eps of 0 in float32, a zero gradient would turn its weight into 0 / 0.
        real("eps", self.eps, at_least=1e-38)

    @property
    def _method(self) -> Method:
        return Method.ADAM

    def _coefficients(self, applied: int) -> Coefficients:
        beta1, beta2 = map(float, self.betas)
        rate, step = self._rate(applied), applied + 1
        return Coefficients(
            step_size=rate / (1 - beta1**step),
            beta1=beta1,
            one_minus_beta1=1 - beta1,
            beta2=beta2,
            one_minus_beta2=1 - beta2,
            second_correction=1 / math.sqrt(1 - beta2**step),
            epsilon=self.eps,
            **self._decay(rate),
        )

    def _decay(self, rate: float) -> dict[str, float]:
        return {"l2": self.weight_decay}


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks each weight by `lr * weight_decay`.

    >>> AdamW(3e-4).weight_decay
    0.01
    """

    weight_decay: float = 1e-2

    def _decay(self, rate: float) -> dict[str, float]:
        return {"shrink": 1 - rate * self.weight_decay}
