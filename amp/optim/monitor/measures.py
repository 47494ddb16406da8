"""Measure each parameter's underflow, lost updates and headroom in one step.

The shares come from an evenly spaced subset of each array, so that little leaves a GPU.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.base.formats import FORMATS, is_narrow, normal_range
from amp.optim.monitor.log import Health

_MOST_ELEMENTS = 8192
_FAINT = 16
"""A gradient under this many times the format's smallest number has four bits left at most."""
_HINT = 0.1
"""With no loss scale, this share of faint values elsewhere marks a zero gradient as underflow."""


class Probe(NamedTuple):
    """Holds the `subset` of one parameter and of its gradient, just before a step, in float32."""

    size: int
    stored: np.dtype
    """The dtype of the array that the model reads."""
    gradient: np.ndarray
    """This is at the loss scale, as the backward pass gave it."""
    weight: np.ndarray
    largest_gradient: float
    largest_weight: float
    is_paused: bool
    """Whether its learning rate is 0."""


def subset(size: int) -> slice:
    """Pick elements of a flat array, with a stride that visits every column of any shape."""
    stride = max(1, math.ceil(size / _MOST_ELEMENTS))
    while math.gcd(stride, size) > 1:
        stride += 1
    return slice(None, None, stride)


def measure(
    probes: Mapping[str, Probe], stepped: Mapping[str, np.ndarray], dtype: np.dtype, scale: float
) -> dict[str, Health]:
    """Compare each probe with the `stepped` weights. `dtype` is the model's compute format."""
    limit = _FAINT * float(ml_dtypes.finfo(dtype).smallest_subnormal)
    nonzero = {name: np.abs(x.gradient[x.gradient != 0]) for name, x in probes.items()}
    # A gradient of zeros alone says nothing of its own range, so the others speak for it.
    pooled = _faint_share(np.concatenate([np.zeros(0), *nonzero.values()]), limit, 1.0)
    unknown = 1.0 if scale <= 1 and pooled > _HINT else pooled
    if not FORMATS[dtype].needs_loss_scaling:
        unknown = 0.0
    is_cast = any(is_narrow(x.stored) for x in probes.values())
    measured = {}
    for name, x in probes.items():
        zeros = 1 - nonzero[name].size / x.gradient.size
        largest = normal_range(x.stored if is_cast else dtype)[1]
        measured[name] = Health(
            x.size,
            # Unused rows and dead units give zeros too, but leave no faint values beside them.
            _short(zeros * _faint_share(nonzero[name], limit, unknown)),
            _lost(x, stepped[name]),
            _short(_ratio(_norm(stepped[name] - x.weight), _norm(x.weight))),
            _doublings(x.largest_gradient, largest),
            _doublings(x.largest_weight, largest),
        )
    return measured


def _faint_share(sizes: np.ndarray, limit: float, if_empty: float) -> float:
    return float(np.mean(sizes < limit)) if sizes.size else if_empty


def _lost(probe: Probe, stepped: np.ndarray) -> float | None:
    """Weigh the elements that did not move by their gradients, as SGD weighs its update."""
    sizes = np.abs(probe.gradient, dtype=np.float64)
    if probe.is_paused or not sizes.any():
        return None
    return _short(sizes[stepped == probe.weight].sum() / sizes.sum())


def _norm(x: np.ndarray) -> float:
    return math.sqrt(np.square(x, dtype=np.float64).sum())


def _ratio(x: float, y: float) -> float:
    return x / y if y else math.inf if x else 0.0


def _doublings(largest: float, limit: float) -> float:
    return round(math.log2(limit) - math.log2(largest), 1) if largest else math.inf


def _short(x: float) -> float:
    return float(f"{x:.3g}")
