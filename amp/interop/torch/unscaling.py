"""Take the loss scale out of an optimizer's gradients, and refuse those that cannot be trusted."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amp.base.sites import caller
from amp.interop.torch import gradients
from amp.interop.torch.gradients import BackwardPass, Gradient, norm_of
from amp.interop.torch.masters import Master
from amp.optim.scaling import LossScaler

_SAME_NORM = 1e-4
"""Two norms of one gradient, at different scales, differ by less than this."""


class Inspection(NamedTuple):
    """Describes an optimizer's gradients, once they are unscaled."""

    norm: float
    nonfinite: list[int]
    """The positions of the parameters whose gradients hold an inf or a NaN, or did."""
    loss: float | None
    """The sum of the losses that they are the gradient of, if `backward` was given those."""
    scalers: list[LossScaler]
    """The scalers of those backward passes."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm)


def unscale(held: Sequence[Gradient]) -> Inspection:
    """Unscale the gradients in place, and measure them, with one wait for the device."""
    present = {i: g for i, g in enumerate(held) if g.parameter.grad is not None}
    if any(g.is_mixed for g in present.values()):
        raise unscaled_backward()
    were_scaled = [i for i, g in present.items() if g.scale != 1]
    for gradient in held:
        gradient.rescale(1.0)
    passes: list[BackwardPass] = max((g.passes for g in present.values()), key=len, default=[])
    left = {i: g.norm for i, g in present.items() if g.norm is not None}
    norms = [norm_of(g.parameter.grad) for g in present.values()]
    numbers = iter(floats([*norms, *left.values(), *(each.loss for each in passes)]))
    found, before = ({i: next(numbers) for i in keys} for keys in (present, left))

    # Clipping by value hides an overflow, which the norm from before it still shows.
    nonfinite = [i for i, norm in found.items() if not math.isfinite(norm + before.get(i, 0))]
    norm = math.hypot(*found.values(), *(before.get(i, 0) for i in nonfinite))
    # A write through `data` leaves no trace but another norm.
    was_edited = gradients.take_edits() or any(
        _differ(before.get(i), found[i]) for i in were_scaled
    )
    if was_edited and not nonfinite:
        caller().warn(
            "gradients were changed while they carried the loss scale, so a clip or an added term "
            "was off by that factor. Call optimizer.unscale() first, or pass clip_norm=. Only an "
            "optimizer's own parameters are unscaled, so clip no others with them.",
            RuntimeWarning,
        )
    used = (each.scaler for g in present.values() for each in g.passes[-1:])
    scalers = list(dict.fromkeys(filter(None, used)))
    return Inspection(norm, nonfinite, sum(numbers) if passes else None, scalers)


def unscaled_backward() -> RuntimeError:
    return RuntimeError(
        "these gradients do not carry the loss scale: "
        "call optimizer.backward(loss) in place of loss.backward()"
    )


def floats(scalars: list[torch.Tensor]) -> list[float]:
    """Read scalar tensors as floats, with a single wait for the device."""
    return torch.stack([x.to(scalars[0].device) for x in scalars]).tolist() if scalars else []


@functools.cache
def guard_plain_optimizers() -> None:
    """Check the gradients of every optimizer that is not wrapped, as it starts a step."""
    register_optimizer_step_pre_hook(_check_plain)


def _differ(before: float | None, after: float) -> bool:
    """Whether a norm has changed, other than to zero, which is right at any scale."""
    return before is not None and after != 0 and not math.isclose(before, after, rel_tol=_SAME_NORM)


@torch._disable_dynamo
def _check_plain(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if hasattr(optimizer, "_has_master_weights"):
        return
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if isinstance(parameter, Master) or (gradient := gradients.followed(parameter)) is None:
            continue
        gradient.keep_narrow()
        if gradient.scale == 1 or gradient.norm is None or parameter.grad is None:
            continue
        found, unscaled = floats([norm_of(parameter.grad), gradient.norm])
        if found and not math.isclose(found, unscaled, rel_tol=0.05):  # unscaled by hand
            raise RuntimeError(
                f"this {type(optimizer).__name__} is about to step on gradients that carry the "
                f"loss scale ({gradient.scale:g}) of another optimizer's backward. Wrap it too, "
                "with wrap_optimizer."
            )
