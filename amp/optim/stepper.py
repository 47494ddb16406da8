"""From gradients to new weights: accumulate, check, decide, update.

The state is all in the backend's arrays, and no result is read here, so the same lines drive a
processor and queue work on a device.
"""

import functools
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np

from amp.backends.updates import Counters, Delivered, Delivery, Method, Rule, Scaling
from amp.ir.arguments import real
from amp.ir.formats import FLOAT32, Array
from amp.optim import results
from amp.optim.parameters import Parameters
from amp.optim.placement import kernels_for
from amp.optim.results import Monitor, StepResult
from amp.optim.rules import Schedule
from amp.optim.scaling import LossScaler


class Stepper:
    def __init__(
        self,
        parameters: Parameters,
        rule: Rule,
        schedule: Schedule,
        scaler: LossScaler | None,
        accumulate: int,
    ) -> None:
        self.parameters, self.rule, self.accumulate = parameters, rule, accumulate
        self.scaler = scaler or LossScaler(1, dynamic=False)
        self._schedule = schedule
        self._monitor = Monitor(parameters)
        shapes = [x.shape for x in parameters.weights.working]
        with self.kernels() as kernels:
            self.sums = kernels.allocate([*shapes, ()], FLOAT32) if accumulate > 1 else []
            """Each gradient so far, and then the loss, unscaled and divided by `accumulate`."""
            (self._no_loss,) = kernels.allocate([()], FLOAT32)
        self.scaling()
        self.restart(Counters(), pending=0)

    def kernels(self) -> AbstractContextManager[ModuleType]:
        return kernels_for(self.parameters.weights.working[:1])

    def scaling(self) -> Scaling:
        """The scaler's state, moved to the parameters' device if it is not there."""
        return self.scaler._on(self.parameters.device)

    def restart(self, counters: Counters, pending: int) -> None:
        self.pending = pending
        """How many gradients are in `sums`."""
        self._latest: Delivery = Delivered((np.array(counters, np.int64),))
        self._monitor.forget()
        with self.kernels() as kernels:
            self._counters = kernels.upload(np.array(counters, np.int64))

    def counters(self) -> Counters:
        """Waits for the last step, and for nothing that was queued since."""
        return Counters(*self._latest.get()[0].tolist())

    def step(
        self, kernels: ModuleType, grads: list[Array], *, scaled: bool, loss: Array, aux: Any
    ) -> StepResult:
        scaling, scaling_rule = self.scaling(), self.scaler._rule()
        terms = [*grads, self._no_loss if loss is None else kernels.conform(loss)]
        rate = self._rate
        if self.accumulate > 1:
            if is_last := self.pending + 1 == self.accumulate:
                (rate := functools.cache(rate))()  # if it raises, the sums are as they were
            scale = scaling.scale if scaled else None
            kernels.accumulate(self.sums, terms, 1 / self.accumulate, scale, first=not self.pending)
            self.pending = 0 if is_last else self.pending + 1
            if not is_last:
                return results.accumulating(kernels.fetch(loss, scaling.scale), aux)
            terms, grads, scaled = self.sums, self.sums[:-1], False

        method, weights = self.rule.method, self.parameters.weights
        squares = kernels.squared_norms(terms)
        plan, verdict = kernels.decide(
            self.rule, rate, scaling_rule, scaling, self._counters, squares, scaled=scaled
        )
        self._latest = kernels.fetch(self._counters, verdict, squares, loss)
        trust = kernels.trust_norms(plan, grads, weights) if method is Method.LAMB else None
        kernels.update(method, plan, grads, weights, trust)
        return self._monitor.result(self._latest, aux, kernels)

    def averages(self, kernels: ModuleType) -> list[Array]:
        """The mean of each weight over both windows; before any step, its value."""
        weights, counters = self.parameters.weights, self.counters()
        means = kernels.values(weights)
        if steps := counters.closed_window + counters.open_window:
            closed = [w.closed_window for w in weights.rows]
            kernels.accumulate(means, closed, counters.closed_window / steps, first=True)
            opened = [w.open_window for w in weights.rows]
            kernels.accumulate(means, opened, counters.open_window / steps, first=False)
        return means

    def _rate(self) -> float:
        if not callable(self._schedule):
            return float(self._schedule)
        applied = self.counters().applied
        return real(f"the learning rate of step {applied}", self._schedule(applied), at_least=0)
