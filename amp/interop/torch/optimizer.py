"""Give any PyTorch optimizer float32 master weights and loss scaling."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp.base.arguments import real
from amp.base.errors import NonFiniteError
from amp.base.trees import summary
from amp.interop.torch.arrays import NARROW_DTYPES, is_narrow, widen
from amp.interop.torch.calls import map_tensors
from amp.optim.results import HOPELESS_SKIPS
from amp.optim.scaling import LossScaler, chosen_scaler

VERSION = 1
_SCALER_STATE = ("scale", "good_steps", "bad_steps")


def wrap_optimizer(
    optimizer: torch.optim.Optimizer,
    *,
    scaler: LossScaler | str | None = "auto",
    clip_norm: float | None = None,
) -> "MasterWeights":
    """Return an optimizer that steps float32 copies of 16-bit parameters, and scales the loss.

    Call its `backward(loss)` in place of `loss.backward()`.

    Args:
        optimizer: The optimizer to wrap. It is taken over, and must not be stepped directly.
        scaler: A `LossScaler`, None, or "auto": dynamic if a parameter is float16, and else none.
        clip_norm: The largest global L2 norm of the unscaled gradients.

    Raises:
        TypeError: `optimizer` or `scaler` has the wrong type.
        ValueError: The optimizer is wrapped already, or `clip_norm` is not positive.

    >>> w = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    >>> opt = wrap_optimizer(torch.optim.SGD([w], lr=0.001))
    >>> for _ in range(250):  # each step alone is too small for bfloat16
    ...     opt.zero_grad()
    ...     opt.backward(w.sum())
    ...     opt.step()
    >>> w.item()
    0.75
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, MasterWeights) or hasattr(optimizer, "_has_master_weights"):
        raise ValueError("this optimizer is wrapped already")
    dtypes = {p.dtype for group in optimizer.param_groups for p in group["params"]}
    scaler = chosen_scaler(scaler, [low for dtype, low in NARROW_DTYPES.items() if dtype in dtypes])
    limit = None if clip_norm is None else real("clip_norm", clip_norm, above=0)
    return MasterWeights(optimizer, scaler, limit)


class MasterWeights(torch.optim.Optimizer):
    """Wraps an optimizer that holds the masters, and shares its groups, state and hooks."""

    def __init__(
        self, inner: torch.optim.Optimizer, scaler: LossScaler | None, clip_norm: float | None
    ) -> None:
        self.inner, self.scaler, self.clip_norm = inner, scaler, clip_norm
        self.skipped = False
        """Whether the last step found an inf or a NaN, and so changed nothing."""
        self.grad_norm = math.nan
        """The last step's global gradient norm, unscaled and before clipping."""
        self._working: dict[torch.Tensor, torch.Tensor] = {}  # by master
        self._losses: list[torch.Tensor] = []
        self._carried = 1.0  # the scale of those losses; another optimizer may move the scaler's
        self._futile_skips = 0
        inner._has_master_weights = True
        for group in inner.param_groups:
            self._adopt(group)

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "step"}  # A scheduler sets it.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"wrap_optimizer({self.inner!r})"

    @property
    def scale(self) -> float:
        """The loss scale of the next step; 1 without a scaler."""
        return self.scaler.scale if self.scaler else 1.0

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Call `loss.backward(**options)` at the loss scale. Several calls accumulate."""
        if not self._losses:
            self._carried = self.scale
        (widen(loss) * self._carried).backward(**options)
        self._losses.append(loss.detach())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale, clip, update and round; or skip it all if a gradient or the loss is not finite.

        A `closure` must call `backward`. Where its gradients overflow it is run again, at a lower
        scale, since an optimizer that asks for them cannot be told to skip.
        """
        self._follow_model()
        self.inner._opt_called = True  # Otherwise a scheduler warns after a skipped step.
        try:
            if closure is not None:
                result = self.inner.step(lambda: self._evaluate(closure))
            else:
                result = self.inner.step() if self._take_gradients() else None
        finally:
            for master in self._working:
                master.grad = None
        if not self.skipped:
            self._write_model()
            if self.scaler:
                self.scaler.update(False)
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)
        self._losses.clear()
        for parameter in self._working.values():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)
        group = self.inner.param_groups[-1]
        if not set(self._working.values()).isdisjoint(group["params"]):
            self.inner.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self._adopt(group)

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's state, with the masters and the loss scale under "amp"."""
        self._follow_model()
        scaler = self.scaler and {name: getattr(self.scaler, name) for name in _SCALER_STATE}
        masters = {i: p.detach() for i, p in enumerate(self._stepped()) if p in self._working}
        own = {"version": VERSION, "masters": masters, "scaler": scaler}
        return self.inner.state_dict() | {"amp": own | {"futile_skips": self._futile_skips}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, and write its masters to the model. A plain optimizer's state loads too."""
        own = state_dict.get("amp")
        masters = {i: p for i, p in enumerate(self._stepped()) if p in self._working}
        if own is not None:
            if own["version"] != VERSION:
                raise ValueError(f"version {own['version']} is not one that this release reads")
            for i in sorted(masters.keys() | own["masters"].keys()):
                saved, here = (_shape(found.get(i)) for found in (own["masters"], masters))
                if saved != here:
                    raise ValueError(f"parameter {i} was saved with {saved}, but now has {here}")
        self.inner.load_state_dict({key: x for key, x in state_dict.items() if key != "amp"})
        if own is not None:
            for i, master in masters.items():
                master.detach().copy_(own["masters"][i])
            self._write_model()
            self._futile_skips = own["futile_skips"]
            for name in _SCALER_STATE if self.scaler and own["scaler"] else ():
                setattr(self.scaler, name, own["scaler"][name])

    def _adopt(self, group: dict[str, Any]) -> None:
        for i, parameter in enumerate(group["params"]):
            if is_narrow(parameter.dtype):
                master = torch.nn.Parameter(parameter.detach().float())
                group["params"][i], self._working[master] = master, parameter
                if state := self.inner.state.pop(parameter, None):
                    self.inner.state[master] = {
                        name: map_tensors(widen, x) for name, x in state.items()
                    }

    def _stepped(self) -> Iterator[torch.Tensor]:
        return (p for group in self.inner.param_groups for p in group["params"])

    @torch.no_grad()
    def _follow_model(self) -> None:
        """Copy to the masters any weights that were written since the last step, as by loading."""
        for master, parameter in self._working.items():
            master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))

    @torch.no_grad()
    def _write_model(self) -> None:
        for master, parameter in self._working.items():
            parameter.copy_(master)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._write_model()
        while True:
            self.zero_grad()
            with torch.enable_grad():
                loss = closure()
            if self._take_gradients():
                return loss

    @torch.no_grad()
    def _take_gradients(self) -> bool:
        """Give the inner optimizer unscaled, clipped gradients, and say whether they are finite."""
        given = {p: self._working.get(p, p).grad for p in self._stepped()}
        if self.scaler and not self._losses and any(g is not None for g in given.values()):
            raise RuntimeError(
                "these gradients do not carry the loss scale: "
                "call optimizer.backward(loss) in place of loss.backward()"
            )
        if any(is_narrow(parameter.dtype) for parameter in given):
            raise RuntimeError(
                "a parameter became 16-bit after wrap_optimizer, so it has no master: "
                "give the model its dtype first"
            )
        norms = {}
        for i, (parameter, gradient) in enumerate(given.items()):
            if gradient is not None:
                parameter.grad = widen(gradient).div_(self._carried)
                norms[i] = _norm(parameter.grad)
        found = dict(zip(norms, _floats(list(norms.values())), strict=True))
        losses, self._losses = _floats([loss.sum() for loss in self._losses]), []
        self.grad_norm = math.hypot(*found.values())
        self.skipped = not all(map(math.isfinite, [self.grad_norm, *losses]))
        if self.skipped:
            self._skip([i for i, norm in found.items() if not math.isfinite(norm)])
            return False
        self._futile_skips = 0
        if self.clip_norm is not None and self.grad_norm > self.clip_norm:
            for parameter in given:
                if parameter.grad is not None:
                    parameter.grad.mul_(self.clip_norm / self.grad_norm)
        return True

    def _skip(self, at_fault: list[int]) -> None:
        scaler = self.scaler
        can_fall = scaler and scaler.dynamic and scaler.scale > scaler.min_scale * (1 + 1e-6)
        self._futile_skips = 0 if can_fall else self._futile_skips + 1
        if scaler:
            scaler.update(True)
        if self._futile_skips >= HOPELESS_SKIPS:
            names = [name for g in self.inner.param_groups for name in g.get("param_names", ())]
            listed = summary([names[i] if names else str(i) for i in at_fault])
            what = f"the gradients of the parameters {listed}" if at_fault else "the loss"
            raise NonFiniteError(
                f"{self._futile_skips} steps in a row had an inf or a NaN in {what}, at a loss "
                f"scale ({self.scale:g}) that cannot fall. amp.audit(model, ..., grad=True) finds "
                "the op."
            )


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.linalg.vector_norm(values)


def _floats(scalars: list[torch.Tensor]) -> list[float]:
    """Read scalar tensors as floats, with a single wait for the device."""
    return torch.stack([x.to(scalars[0].device) for x in scalars]).tolist() if scalars else []


def _shape(master: torch.Tensor | None) -> str:
    return "no master" if master is None else f"a master of shape {tuple(master.shape)}"
