"""Feed a `Monitor` from a wrapped PyTorch optimizer."""

from collections.abc import Mapping

import numpy as np
import torch

from amp.base.formats import FLOAT16, FLOAT32
from amp.interop.torch import gradients
from amp.interop.torch.arrays import NARROW_DTYPES, is_measurable, widen
from amp.interop.torch.masters import in_model
from amp.interop.torch.reduction import is_distributed
from amp.optim.monitor.measures import Probe, measure, subset
from amp.optim.monitor.writer import LogWriter, Monitor
from amp.optim.scaling import LossScaler


class StepLogger:
    def __init__(
        self, monitor: Monitor, dtypes: set[torch.dtype], scaler: LossScaler | None
    ) -> None:
        """`dtypes` are the parameters'. Under autocast they are float32, and a scaler is what
        shows that the model computes in float16."""
        narrow = (low for dtype, low in NARROW_DTYPES.items() if dtype in dtypes)
        self._dtype = next(narrow, FLOAT16 if scaler else FLOAT32)
        weights = "float32" if dtypes.isdisjoint(NARROW_DTYPES) else "master"
        self.writer = LogWriter(monitor, "torch", self._dtype.name, weights, scaler)
        self._probes: dict[str, Probe] = {}
        self._seen = 0

    def probe(self, stepped: Mapping[str, tuple[torch.Tensor, float]]) -> None:
        """Look at gradients that still carry their scale. `stepped` has the weights and rates."""
        since, self._seen = self._seen, gradients.now()
        for name, (weight, rate) in stepped.items():
            working = in_model(weight)
            found = working.grad
            if found is None or gradients.follow(working).added < since:
                continue
            if is_measurable(found) and found.is_floating_point() and found.numel():
                stored = NARROW_DTYPES.get(working.dtype, FLOAT32)
                numbers = _subset(found), _subset(weight), _largest(found), _largest(weight)
                self._probes[name] = Probe(found.numel(), stored, *numbers, is_paused=not rate)

    @property
    def wants_sample(self) -> bool:
        self.writer.writes &= not (is_distributed() and torch.distributed.get_rank())
        return self.writer.wants_sample

    def sample(self, stepped: Mapping[str, tuple[torch.Tensor, float]], scale: float) -> None:
        """Log what the step that was just applied did to the weights that were probed."""
        if self._probes:
            after = {name: _subset(stepped[name][0]) for name in self._probes}
            self.writer.sample(scale, measure(self._probes, after, self._dtype, scale))
        self._probes = {}

    def discard(self) -> None:
        self._probes = {}


def _subset(x: torch.Tensor) -> np.ndarray:
    return x.detach().reshape(-1)[subset(x.numel())].to(torch.float32, copy=True).numpy(force=True)


def _largest(x: torch.Tensor) -> float:
    return torch.linalg.vector_norm(widen(x.detach()), torch.inf).item()
