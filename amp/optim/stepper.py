"""Turn gradients into new weights: accumulate, check, decide, update.

The state is all in the backend's arrays, and no result is read here, so the same lines drive a
processor and queue work on a device.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from amp.backends.updates import Counters, Delivered, Delivery, MultiTensor, Rule, Scaling, Settings
from amp.base.arguments import real
from amp.base.formats import FLOAT32, Array
from amp.distributed.group import RankGroup, throughout
from amp.optim.parameters import Parameters
from amp.optim.placement import kernels_for
from amp.optim.results import StepReader, StepResult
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
        self._schedule, self._store = schedule, parameters.store
        shapes = [x.shape for x in parameters.weights.working]
        with self.kernels() as kernels:
            self.sums = kernels.allocate([*shapes, ()], FLOAT32) if accumulate > 1 else []
            """Each gradient so far, and then the loss, unscaled and divided by `accumulate`."""
            (self._no_loss,) = kernels.allocate([()], FLOAT32)
        self.scaling()
        self.restart(Counters(), pending=0)

    def kernels(self) -> AbstractContextManager[MultiTensor]:
        return kernels_for(self.parameters.weights.working[:1])

    def scaling(self) -> Scaling:
        """Return the scaler's state, moved to the parameters' device if it is not there."""
        return self.scaler._on(self.parameters.device)

    def restart(self, counters: Counters, pending: int) -> None:
        self.pending = pending
        """How many gradients are in `sums`."""
        self._latest: Delivery = Delivered((np.array(counters, np.int64),))
        self._reader = StepReader(self.parameters)
        self._has_stepped = False
        with self.kernels() as kernels:
            self._counters = kernels.upload(np.array(counters, np.int64))

    def counters(self) -> Counters:
        """Return the counters after the last step, waiting for it but not for later work."""
        return Counters(*self._latest.get()[0].tolist())

    def common_ground(self) -> dict[str, Any]:
        """Return what ranks must share to decide alike. A GPU's state is read only at the start."""
        facts = {
            "the use of a GPU": self.parameters.device is not None,
            "accumulate": self.accumulate,
            "clip_norm": self.rule.clip_norm,
            "the scaler": repr(self.scaler._rule()),
            "the count of gradients in this step": self.pending,
        }
        if self.parameters.device is None or not self._has_stepped:
            facts["the loss scale"] = self.scaler.scale
            facts["the count of good and bad steps"] = self.scaler.good_steps, self.scaler.bad_steps
            facts["the count of applied steps"] = self.counters().applied
        return facts

    def step(
        self,
        kernels: MultiTensor,
        grads: list[Array],
        loss: Array = None,
        aux: Any = None,
        stages: RankGroup | None = None,
        *,
        scaled: bool,
    ) -> StepResult:
        """Take one step. `stages` are the ranks that hold the rest of the model, and step too."""
        scaling, scaling_rule, store = self.scaling(), self.scaler._rule(), self._store
        is_last, rate = self.pending + 1 == self.accumulate, self._rate
        if is_last and (self.accumulate > 1 or store.replicas or stages):
            rate = self._settled_rate(stages)
        self._has_stepped = True
        terms = [*grads, self._no_loss if loss is None else kernels.conform(loss)]
        if store.replicas:
            terms[-1] = store.mean_number(kernels, terms[-1])
            loss = None if loss is None else terms[-1]
        if self.accumulate > 1:
            scale = scaling.scale if scaled else None
            kernels.accumulate(self.sums, terms, 1 / self.accumulate, scale, first=not self.pending)
            self.pending = 0 if is_last else self.pending + 1
            if not is_last:
                return self._reader.result(kernels.fetch(None, scaling.scale, None, loss), aux)
            terms, grads, scaled = self.sums, self.sums[:-1], False

        if store.replicas:
            grads, squares = store.mean_gradients(kernels, terms, scaling.scale if scaled else None)
            scaled = False
        else:
            squares = kernels.squared_norms(terms)
        judged = squares if stages is None else self._over_stages(kernels, squares, stages)
        settings = Settings(self.rule, scaling_rule, rate, scaled)
        plan, verdict = kernels.decide(settings, scaling, self._counters, judged)
        self._latest = kernels.fetch(self._counters, verdict, squares, loss)
        store.update(kernels, self.rule.method, plan, grads)
        self._reader.review(self._latest, kernels)
        return self._reader.result(self._latest, aux)

    def averages(self, kernels: MultiTensor) -> list[Array]:
        """Return each weight's mean over both windows, or its value if no step has been taken."""
        weights, counters = self._store.own, self.counters()
        means = kernels.values(weights)
        if steps := counters.closed_window + counters.open_window:
            closed = [w.closed_window for w in weights.rows]
            kernels.accumulate(means, closed, counters.closed_window / steps, first=True)
            opened = [w.open_window for w in weights.rows]
            kernels.accumulate(means, opened, counters.open_window / steps, first=False)
        return self._store.whole(kernels, means)

    def _over_stages(self, kernels: MultiTensor, squares: Array, stages: RankGroup) -> Array:
        """Sum over the stages the squared norm of the gradient, and the square of the loss."""
        totals = kernels.empty((2,), squares.dtype)
        totals[0], totals[1] = squares[:-1].sum(), squares[-1]
        stages.link(self.parameters.device).all_reduce(totals)
        return totals

    def _settled_rate(self, stages: RankGroup | None) -> Callable[[], float]:
        """Compute the learning rate early, so that a schedule that raises changes no rank."""
        with throughout(self._store.replicas, stages, "a step") as facts:
            rate = facts["the learning rate"] = self._rate()
        return lambda: rate

    def _rate(self) -> float:
        if not callable(self._schedule):
            return float(self._schedule)
        applied = self.counters().applied
        return real(f"the learning rate of step {applied}", self._schedule(applied), at_least=0)
