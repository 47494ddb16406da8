"""`MixedPrecision`: scale, backward, check, unscale, clip, update, cast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from amp import backends
from amp.ir import trees
from amp.ir.arguments import flag, real
from amp.ir.errors import NonFiniteError, unknown_name
from amp.ir.formats import FLOAT16, FLOAT32, parse_format
from amp.ir.sites import caller
from amp.ir.trees import Tree
from amp.optim.parameters import Parameters, for_kernels
from amp.optim.rules import Optimizer
from amp.optim.scaling import LossScaler, can_fall
from amp.policy import Policy
from amp.tracing.autocast import under_optimizer
from amp.tracing.boundary import Boundary
from amp.tracing.grad import scaled_loss, split_aux
from amp.tracing.variables import Variables

HOPELESS_SKIPS = 50
"""After this many skips in a row that a lower scale cannot cure, a step raises."""


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What one call of `minimize` or `step` did."""

    loss: float | None
    """Unscaled. None from `step`."""
    aux: Any
    applied: bool
    skipped: bool
    scale: float
    """The loss scale at which this step ran."""
    grad_norm: float
    """The global L2 norm, unscaled and before clipping."""
    nonfinite: tuple[str, ...]
    """The paths of the parameters whose gradients held an inf or a NaN."""


class MixedPrecision:
    """Trains a copy of `params` with `optimizer`, in 16 bits over float32 master weights.

    Arrays of rank below 2, and those whose dotted path matches a glob in `keep_fp32`, stay
    float32; with `weights="float32"` all do. `scaler` is a `LossScaler`, None, or "auto": dynamic
    for float16, else none. A step with a non-finite loss or gradient changes nothing but the scale.

    >>> import amp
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
        keep_fp32: Sequence[str] = (),
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"expected an optimizer such as amp.optim.AdamW(1e-3), not {optimizer!r}"
            )
        if weights not in ("master", "float32"):
            raise unknown_name("weights", weights, ("master", "float32"))
        low = parse_format(dtype)
        if scaler == "auto":
            scaler = LossScaler() if low == FLOAT16 else None
        if not isinstance(scaler, LossScaler | None):
            raise TypeError(f"scaler must be 'auto', None or an amp.LossScaler, not {scaler!r}")
        self._optimizer = optimizer
        self._policy = Policy(low)
        self._scaler = scaler
        self._clip_norm = None if clip_norm is None else real("clip_norm", clip_norm, above=0)
        self._parameters = Parameters(
            params, low if weights == "master" else FLOAT32, keep_fp32, optimizer._method.moments
        )
        self._applied = 0
        self._hopeless = 0

    @property
    def params(self) -> Tree:
        """The working tree, which each step updates in place. Its 16-bit arrays are read-only."""
        return self._parameters.tree

    @property
    def master(self) -> Tree:
        """A copy of the tree with each parameter's float32 value."""
        return self._parameters.master()

    @property
    def scale(self) -> float:
        """The loss scale of the next step; 1 without a scaler."""
        return 1.0 if self._scaler is None else self._scaler.scale

    def minimize(
        self, fn: Callable[..., Any], /, *args: Any, has_aux: bool = False, **kwargs: Any
    ) -> StepResult:
        """Take one step on the loss `fn(self.params, *args, **kwargs)`.

        If `fn` is not decorated it runs under `autocast` with this optimizer's dtype. With
        `has_aux` it returns `(loss, aux)`.
        """
        self._parameters.check_intact()
        scale = self.scale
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
        return self._apply(list(map(for_kernels, grads)), scale, float(loss), aux)

    def step(self, grads: Tree, *, scaled: bool | None = None) -> StepResult:
        """Take one step with gradients from any source, in the tree of `params`.

        While there is a scaler, `scaled` must say whether they are of the loss times `self.scale`.
        """
        if scaled is None and self._scaler is not None:
            raise TypeError(
                "this optimizer has a loss scaler, so say whether the gradients carry opt.scale: "
                "pass scaled=True or scaled=False"
            )
        carried = self.scale if flag("scaled", scaled or False) else 1.0
        self._parameters.check_intact()
        return self._apply(self._parameters.gradients(grads), carried)

    def _apply(
        self, grads: list[np.ndarray], carried: float, loss: float | None = None, aux: Any = None
    ) -> StepResult:
        backend, scale = backends.current(), self.scale
        squares = backend.squared_norms(grads)
        norm = math.sqrt(squares.sum()) / carried
        skipped = not (math.isfinite(norm) and math.isfinite(loss or 0))
        if skipped and (problem := self._parameters.first_nonfinite()):
            raise NonFiniteError(f"training has diverged: {problem}")
        if not skipped:
            coefficients = self._optimizer._coefficients(self._applied)
            clip = 1.0 if self._clip_norm is None else min(1.0, self._clip_norm / (norm + 1e-6))
            coefficients = coefficients._replace(gradient_factor=clip / carried)
            backend.update(self._optimizer._method, coefficients, grads, self._parameters.weights)
            self._applied += 1

        self._hopeless = self._hopeless + 1 if skipped and not can_fall(self._scaler) else 0
        if self._scaler is not None:
            self._scaler.update(skipped)
        nonfinite = self._parameters.paths(np.flatnonzero(~np.isfinite(squares)).tolist())
        if self._hopeless >= HOPELESS_SKIPS:
            culprit = f"the gradient of {trees.summary(nonfinite)}" if nonfinite else "the loss"
            raise NonFiniteError(
                f"{self._hopeless} steps in a row were skipped at a loss scale of {scale:g}, which "
                f"cannot fall further: {culprit} is inf or NaN. The weights are those of the last "
                "good step. Run a step inside `with amp.check_nan_inf():` to find the op."
            )
        return StepResult(
            loss=loss,
            aux=aux,
            applied=not skipped,
            skipped=skipped,
            scale=scale,
            grad_norm=norm,
            nonfinite=nonfinite,
        )
