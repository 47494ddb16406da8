"""Define learning-rate schedules: functions of the count of steps applied so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from amp.base.arguments import count, real

Schedule = float | Callable[[int], float]


def checked_rate(lr: Schedule) -> Schedule:
    return lr if callable(lr) else real("lr", lr, at_least=0)


def warmup_cosine(
    peak: float, warmup: int, total: int, *, end: float = 0
) -> Callable[[int], float]:
    """Return a schedule that rises in a line from 0 to `peak`, and falls along a cosine to `end`.

    It is at `peak` after `warmup` steps, and at `end` from `total` steps on, as the schedules of
    Optax and Transformers are.

    Raises:
        ValueError: A number is negative, or `total` is not above `warmup`.

    >>> schedule = warmup_cosine(1.0, 10, 110, end=0.2)
    >>> [round(schedule(step), 3) for step in (0, 5, 10, 60, 110, 500)]
    [0.0, 0.5, 1.0, 0.6, 0.2, 0.2]
    """
    warmup = count("warmup", warmup, at_least=0)
    total = count("total", total, at_least=warmup + 1)
    return _WarmupCosine(
        real("peak", peak, at_least=0), warmup, total, real("end", end, at_least=0)
    )


@dataclass(frozen=True)
class _WarmupCosine:
    peak: float
    warmup: int
    total: int
    end: float

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.peak * step / self.warmup
        progress = min((step - self.warmup) / (self.total - self.warmup), 1)
        return self.end + (self.peak - self.end) * (1 + math.cos(math.pi * progress)) / 2
