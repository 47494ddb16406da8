"""`MixedPrecision`: scale, backward, check, unscale, clip, update, cast."""

import math
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

from amp.backends.updates import Storage
from amp.ir.arguments import count, flag, real
from amp.ir.errors import unknown_name
from amp.ir.formats import FLOAT16, FLOAT32, parse_format
from amp.ir.sites import caller
from amp.ir.trees import Tree
from amp.optim import checkpoint
from amp.optim.parameters import Parameters
from amp.optim.results import StepResult
from amp.optim.rules import Optimizer, check_optimizer
from amp.optim.scaling import LossScaler
from amp.optim.stepper import Stepper
from amp.policy import Policy
from amp.tracing.autocast import under_optimizer
from amp.tracing.boundary import Boundary
from amp.tracing.grad import scaled_loss, split_aux
from amp.tracing.variables import Variables

_STORAGE = {storage.name.lower(): storage for storage in Storage}


class MixedPrecision:
    """Trains a copy of `params` with `optimizer`, in 16 bits over float32 master weights.

    `weights="kahan"` and `"stochastic"` do without the masters; `seed` is for the latter. Arrays
    of rank below 2, and those whose dotted path matches a glob in `keep_fp32`, stay float32; with
    `weights="float32"` all do. Those in `frozen` are not trained, and the model may change them.
    Those in `no_decay` get no weight decay. `scaler` is a `LossScaler`, None, or "auto": dynamic
    for float16, else none. Each `accumulate` calls make one step, on their mean gradient. A step
    with a non-finite loss or gradient changes nothing but the scale.

    >>> import amp, numpy as np
    >>> opt = MixedPrecision(amp.optim.SGD(0.25), {"w": np.zeros((1, 1))}, dtype="bfloat16")
    >>> step = opt.minimize(lambda p, x: np.mean((x @ p["w"] - 2) ** 2), np.ones((4, 1)))
    >>> step.loss, opt.params["w"]
    (4.0, array([[1]], dtype=bfloat16))
    """

    def __init__(
        self,
        optimizer: Optimizer,
        params: Tree,
        *,
        dtype: Any = "float16",
        weights: str = "master",
        scaler: LossScaler | Literal["auto"] | None = "auto",
        clip_norm: float | None = None,
        accumulate: int = 1,
        keep_fp32: Sequence[str] = (),
        frozen: Sequence[str] = (),
        no_decay: Sequence[str] = (),
        seed: int = 0,
    ) -> None:
        check_optimizer(optimizer)
        if weights not in tuple(_STORAGE):
            raise unknown_name("weights", weights, _STORAGE)
        low = parse_format(dtype)
        if scaler == "auto":
            scaler = LossScaler() if low == FLOAT16 else None
        if not isinstance(scaler, LossScaler | None):
            raise TypeError(f"scaler must be 'auto', None or an amp.LossScaler, not {scaler!r}")
        accumulate = count("accumulate", accumulate, at_least=1)
        rule = optimizer._rule._replace(
            clip_norm=math.inf if clip_norm is None else real("clip_norm", clip_norm, above=0),
            seed=_folded(count("seed", seed, at_least=0)),
        )
        averages = ["slow"] if rule.period else []
        averages += ["open_window", "closed_window"] if rule.min_window else []
        self._parameters = Parameters(
            params,
            FLOAT32 if weights == "float32" else low,
            keep_fp32,
            rule.method.moments,
            averages=averages,
            storage=_STORAGE[weights],
            frozen=frozen,
            no_decay=no_decay,
        )
        self._stepper = Stepper(self._parameters, rule, optimizer._schedule, scaler, accumulate)
        self._policy = Policy(low)
        self._has_scaler = scaler is not None
        self._identity = {"optimizer": optimizer._name, "dtype": low.name, "weights": weights}

    @property
    def params(self) -> Tree:
        """The working tree, which each step updates in place. Its 16-bit arrays are read-only."""
        return self._parameters.tree

    @property
    def master(self) -> Tree:
        """A copy of the tree with each parameter's float32 value."""
        with self._stepper.kernels() as kernels:
            return self._parameters.tree_of(kernels.values(self._parameters.weights))

    @property
    def averaged(self) -> Tree:
        """A copy of the tree with the float32 means that `amp.optim.ModelAverage` keeps."""
        if not self._stepper.rule.min_window:
            raise AttributeError("no average is kept: wrap the optimizer in amp.optim.ModelAverage")
        with self._stepper.kernels() as kernels:
            return self._parameters.tree_of(self._stepper.averages(kernels))

    @property
    def scale(self) -> float:
        """The loss scale of the next step; 1 without a scaler."""
        return self._stepper.scaler.scale

    def minimize(
        self, fn: Callable[..., Any], /, *args: Any, has_aux: bool = False, **kwargs: Any
    ) -> StepResult:
        """Take one step on the loss `fn(self.params, *args, **kwargs)`.

        If `fn` is not decorated it runs under `autocast` with this optimizer's dtype. With
        `has_aux` it returns `(loss, aux)`.
        """
        self._parameters.check_intact()
        scale = self._stepper.scaling().scale
        with Boundary() as boundary:
            # Entered first, so that every way to reach a weight leads to the same variable.
            working = boundary.enter(self._parameters.weights.working)
            with Variables(working, in_place=True) as variables:
                model, params, args, kwargs = boundary.enter((fn, self.params, args, kwargs))
                result = under_optimizer(model, self._policy)(params, *args, **kwargs)
                loss, aux = split_aux(result) if has_aux else (result, None)
                scaled = scaled_loss(loss, scale)
                if not scaled.open_tapes():
                    message = "the loss does not depend on the parameters, so nothing is learnt"
                    caller().warn(message, RuntimeWarning)
            grads, loss, aux = boundary.release((variables.gradients_of(scaled), loss, aux))
        self._parameters.check_intact()
        with self._stepper.kernels() as kernels:
            grads = list(map(kernels.conform, grads))
            return self._stepper.step(kernels, grads, scaled=True, loss=loss, aux=aux)

    def step(self, grads: Tree, *, scaled: bool | None = None) -> StepResult:
        """Take one step with gradients from any source, in the tree of `params`.

        While there is a scaler, `scaled` must say whether they are of the loss times `self.scale`.
        """
        if scaled is None and self._has_scaler:
            raise TypeError(
                "this optimizer has a loss scaler, so say whether the gradients carry opt.scale: "
                "pass scaled=True or scaled=False"
            )
        scaled = flag("scaled", scaled or False)
        self._parameters.check_intact()
        with self._stepper.kernels() as kernels:
            grads = self._parameters.gradients(grads, kernels)
            return self._stepper.step(kernels, grads, scaled=scaled, loss=None, aux=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to go on bit for bit, as one safetensors file.

        If that fails or is killed, what was at `path` is still whole.
        """
        self._parameters.check_intact()
        checkpoint.save(path, self._stepper, self._described())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the state that an optimizer like this one saved. `params` is updated in place.

        A file that is damaged, or does not fit, raises `ValueError` and changes nothing.
        """
        self._parameters.check_intact()
        checkpoint.load(path, self._stepper, self._described())

    def _described(self) -> dict[str, str]:
        """What a checkpoint and the optimizer that loads it must have in common."""
        kind = "dynamic" if self._stepper.scaler.dynamic else "static"
        return self._identity | {"scaler": kind if self._has_scaler else "none"}


def _folded(seed: int) -> int:
    """The 32 bits that key a run's random rounding."""
    return zlib.crc32(str(seed).encode())
