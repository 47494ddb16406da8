"""Feed a `Monitor` from `MixedPrecision`, and find the op behind a run of skipped steps.

A GPU reports its steps later, so they are logged as they arrive. Only a sample waits for it.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.updates import Delivery, MultiTensor, Weights
from amp.base import containers
from amp.base.devices import to_host
from amp.base.errors import NonFiniteError
from amp.base.formats import FLOAT32, Array, is_float, widened
from amp.base.sites import caller
from amp.distributed.group import RankGroup, together
from amp.optim.monitor.measures import Probe, measure, subset
from amp.optim.monitor.writer import LogWriter, Monitor
from amp.optim.parameters import Parameters
from amp.optim.results import StepResult
from amp.optim.scaling import LossScaler
from amp.tracing.check_nan_inf import check_nan_inf
from amp.tracing.term import is_plain_array

REPLAY_AFTER = 3
"""After this many skips in a row that a lower scale cannot cure, the batch is run again."""


class _Backlog:
    """Logs the results of calls in order, and joins those of one step."""

    def __init__(self, writer: LogWriter, floor: float) -> None:
        self._writer, self._floor = writer, floor
        self.waiting: deque[tuple[Delivery, StepResult]] = deque()
        self._losses: list[float] = []
        self.latest: StepResult | None = None
        self.incurable = 0
        """The number of steps in a row that were skipped whatever the scale."""
        self.has_bad_loss = False
        """Whether the last step's loss was not finite."""
        self.input_fault: str | None = None
        """What was wrong with an argument of the step that is still accumulating."""

    def drain(self, *, waits: bool) -> None:
        while self.waiting and (waits or self.waiting[0][0].ready()):
            self.latest = result = self.waiting.popleft()[1]
            self._losses += [] if result.loss is None else [result.loss]
            if result.grad_norm is not None:
                self._log(result, result.grad_norm)

    def _log(self, result: StepResult, norm: float) -> None:
        loss = sum(self._losses) / len(self._losses) if self._losses else None
        self._losses, self.has_bad_loss = [], not math.isfinite(loss or 0)
        is_incurable = result.skipped and (self.has_bad_loss or result.scale <= self._floor)
        self.incurable = self.incurable + 1 if is_incurable else 0
        self._writer.step(loss, result.scale, result.skipped, norm, result.nonfinite)
        if self.input_fault:
            self._writer.fault("input", self.input_fault)
        self.input_fault = None


class Watcher:
    def __init__(
        self,
        monitor: Monitor,
        parameters: Parameters,
        dtype: np.dtype,
        weights: str,
        scaler: LossScaler | None,
    ) -> None:
        replicas = parameters.store.replicas
        is_first = replicas is None or replicas.rank == 0
        self.writer = LogWriter(monitor, "numpy", dtype.name, weights, scaler, writes=is_first)
        self._parameters, self._dtype = parameters, dtype
        floor = float(np.float32(scaler.min_scale)) if scaler and scaler.dynamic else math.inf
        self._backlog = _Backlog(self.writer, floor)
        self._probes: dict[int, Probe] = {}
        self._scale, self._has_replayed = 1.0, False
        weakref.finalize(self, self._backlog.drain, waits=True)

    @property
    def wants_sample(self) -> bool:
        return self.writer.wants_sample

    def steps(self) -> int:
        self._backlog.drain(waits=True)
        return self.writer.steps

    def resume(self, steps: int) -> None:
        self._backlog.drain(waits=True)
        self.writer.resume(steps)

    def probe(
        self, kernels: MultiTensor, grads: Sequence[Array], scale: float, paused: Collection[int]
    ) -> None:
        """Look at this rank's part of the weights and the gradients, just before a step."""
        store, self._scale = self._parameters.store, scale
        for i, row in enumerate(store.own.rows):
            if row.working.size:
                (weight,), gradient = kernels.values(Weights([row])), store.own_part(i, grads[i])
                wide = kernels.empty(gradient.shape, FLOAT32)
                kernels.accumulate([wide], [gradient], 1.0, first=True)
                numbers = _subset(wide), _subset(weight), _largest(wide), _largest(weight)
                self._probes[i] = Probe(grads[i].size, row.working.dtype, *numbers, i in paused)

    def note(self, kernels: MultiTensor, report: Delivery, result: StepResult) -> None:
        """Log a call's result, once it has arrived."""
        probes, self._probes = self._probes, {}
        self._backlog.waiting.append((report, result))
        self._backlog.drain(waits=bool(probes))
        if probes and result.applied:
            names, rows = self._parameters.names(), self._parameters.store.own.rows
            after = {names[i]: _subset(kernels.values(Weights([rows[i]]))[0]) for i in probes}
            named = {names[i]: probe for i, probe in probes.items()}
            self.writer.sample(self._scale, measure(named, after, self._dtype, self._scale))

    def note_error(self, error: NonFiniteError) -> None:
        self._backlog.drain(waits=True)
        self.writer.fault("stop", str(error))

    def look_into(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], replay: Callable[[], Any]
    ) -> None:
        """If the call that has just been made went wrong, log why. `replay` makes it again."""
        backlog = self._backlog
        self._has_replayed &= backlog.incurable > 0
        is_due = backlog.incurable >= REPLAY_AFTER and not self._has_replayed
        if is_due:
            backlog.drain(waits=True)
        if backlog.waiting or not (self.writer.writes and (result := backlog.latest)):
            return
        has_bad_loss = not math.isfinite(result.loss or 0)
        starts_run = backlog.incurable == (1 if result.skipped else 0)
        if has_bad_loss and (starts_run or is_due):
            self._blame_arguments(result, args, kwargs)
        if is_due and (has_bad_loss if backlog.has_bad_loss else result.skipped):
            self._has_replayed = True
            if error := self._replayed(replay):
                phase = "forward" if has_bad_loss else "backward"
                self.writer.fault(phase, str(error), overflow=error._is_overflow)

    def _blame_arguments(
        self, result: StepResult, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        named = {f"argument {i} after the function": x for i, x in enumerate(args, 1)}
        named |= {f"the argument {name!r}": x for name, x in kwargs.items()}
        for name, value in named.items():
            if any(_is_spoilt(x) for _, x in containers.reachable(value)):
                message = f"In the call of minimize, {name} holds an inf or a NaN."
                if result.skipped:
                    self.writer.fault("input", message)
                else:
                    self._backlog.input_fault = message
                return

    def _replayed(self, replay: Callable[[], Any]) -> NonFiniteError | None:
        """Return what `check_nan_inf` raises in the call, and undo its writes to frozen arrays."""
        carried = self._parameters.carried
        before = {path: x.copy() for path, x in carried.current().items() if hasattr(x, "dtype")}
        try:
            with check_nan_inf():
                replay()
        except NonFiniteError as error:
            return error
        except Exception as error:  # A function that takes its own batches may have run out.
            caller().warn(f"the monitor could not run this step again: {error!r}", RuntimeWarning)
        finally:
            for path, x in before.items():
                carried.restore(path, x)
        return None


def check_stages(watcher: Watcher | None, stages: RankGroup) -> None:
    """Refuse one log for several stages of a pipeline. Every stage calls this."""
    with together(stages, "minimize"):
        own = os.fspath(watcher.writer.path) if watcher else None
    paths = list(filter(None, stages.share(own)))
    if len(set(paths)) < len(paths):
        raise ValueError("each stage of a pipeline needs a Monitor with a file of its own")


def _is_spoilt(x: Any) -> bool:
    """Whether `x` holds a NaN or a positive infinity. A negative one is taken for a mask."""
    if isinstance(x, float):
        return not x < math.inf
    if not ((is_plain_array(x) or isinstance(x, np.generic)) and is_float(x.dtype)):
        return False
    return not (to_host(x).astype(widened(x.dtype)) < np.inf).all()


def _subset(x: Array) -> np.ndarray:
    return to_host(x.reshape(-1)[subset(x.size)].copy())


def _largest(x: Array) -> float:
    return max(float(to_host(x.max())), -float(to_host(x.min())))
