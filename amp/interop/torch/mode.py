"""Intercept each call of a PyTorch function, and cast its operands as the policy says."""

import functools
import types
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from amp.base.errors import PrecisionWarning
from amp.interop.torch import casting
from amp.interop.torch.calls import TorchCall, is_checkpointed_below, parse_name, site_below
from amp.policy.policy import Policy
from amp.policy.site_entry import SiteEntry, matches

CHECKPOINTED = (
    "the ops of a checkpointed function are left to torch.autocast, since they run again where no "
    "policy reaches them. Checkpoint a module instead."
)


@dataclass(eq=False)
class AppliedPolicy:
    """Holds a policy and the state that the modules of one model share."""

    policy: Policy
    matched: set[SiteEntry] = field(default_factory=set)
    checkpointed: bool = False
    """Whether an op that the policy would have cast was in a checkpointed function."""
    checked: bool = False
    """Whether the user has been warned of the entries that match no op."""

    def mode(self) -> "PolicyMode":
        return PolicyMode(self)


Plan = AppliedPolicy
"""The name under which release 0.1 pickled this class. It exists only to load those files."""


class RunningModule(NamedTuple):
    """Describes a module whose `forward` is on the stack."""

    path: str
    entries: tuple[SiteEntry, ...]
    frame: types.FrameType


class PolicyMode(TorchFunctionMode):
    """Applies a policy to the PyTorch calls made during one call of the model."""

    def __init__(self, plan: AppliedPolicy) -> None:
        super().__init__()
        self.plan = plan
        self._cast_weights: dict[tuple[Any, ...], torch.Tensor] = {}
        self.scopes: list[RunningModule] = []
        self._departures = casting.departures(plan.policy)

    def __torch_function__(
        self, function: Any, classes: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.multi_head_attention_forward:
            with self:
                return _opened(function)(*args, **(kwargs or {}))
        return self.handle(function, args, kwargs or {})

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.scopes[-1].entries and parse_name(function)[0] not in self._departures:
            return function(*args, **kwargs)
        call = TorchCall(function, args, kwargs)
        device, dtype = self.choose(call)
        if device is None or dtype is None:
            return call.run()
        return casting.run_as_cast(call.mapped(lambda x: self.cast(x, dtype)), call, device)

    def cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Cast an operand. A weight is cast once in a model's call, however often it is used."""
        if x.dtype == dtype or x.dtype not in casting.CASTABLE:
            return x
        if not (isinstance(x, torch.nn.Parameter) and x.requires_grad and torch.is_grad_enabled()):
            return x.to(dtype)
        key = (id(x), x._version, dtype)  # The cast's graph keeps `x`, and so its id, alive.
        if key not in self._cast_weights:
            self._cast_weights[key] = x.to(dtype)
        return self._cast_weights[key]

    def choose(self, call: TorchCall) -> tuple[str | None, torch.dtype | None]:
        """Return the device on which the policy governs a call, and the dtype that it imposes."""
        op, scope = call.op, self.scopes[-1]
        if op not in casting.LISTED or call.in_place:
            return None, None
        site = site_below(scope.frame) if any(entry.source for entry in scope.entries) else None
        pins = [entry for entry in scope.entries if matches(entry, op, site, scope.path)]
        self.plan.matched.update(pins)
        device = casting.autocast_device(call.operands())
        if device is None:
            return None, None
        if is_checkpointed_below(scope.frame):
            self.plan.checkpointed |= op in self._departures
            if pins:
                problem = f"the policy's site entry ({pins[0]}) cannot apply"
                warnings.warn(f"{problem}: {CHECKPOINTED}", PrecisionWarning, 4)
            return None, None
        return device, casting.chosen_dtype(self.plan.policy, call, device, bool(pins))


@functools.cache
def _opened(function: Any) -> Any:
    """Copy a function without its `__torch_function__` check, so that the mode sees its ops."""
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
    opened = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened
