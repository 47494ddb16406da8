"""`apply_policy`: each module's `forward` says where we are, and a mode casts each call."""

import functools
import os
import sys
import types
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from amp.interop.torch import casting
from amp.interop.torch.calls import Call, is_checkpointed_below, site_below
from amp.ir.errors import PrecisionWarning, unknown_name
from amp.ir.sites import Site
from amp.policy.policy import Policy, resolve
from amp.policy.site_entry import ROOT, SiteEntry, covers_module, matches

M = TypeVar("M", bound=torch.nn.Module)

CHECKPOINTED = (
    "a checkpointed function's own ops are left to torch.autocast, since they are run again "
    "outside the module, where no policy reaches. Checkpoint a module instead."
)

_MODE: ContextVar["PolicyMode | None"] = ContextVar("amp.torch", default=None)
_CAST_BY_AUTOCAST = ("conv1d", "conv2d", "conv3d", "linear")
"""On every device. Left to it, their weights are cast once per `torch.autocast` block."""


def apply_policy(module: M, policy: Policy | str | os.PathLike[str] | None) -> M:
    """Make `module` follow `policy` whenever it runs under `torch.autocast`, and return it.

    It is changed in place, but its parameters and its `state_dict` are not, nor what it computes
    outside `torch.autocast`. A second policy replaces the first, and None removes it.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    >>> model = apply_policy(model, Policy("float16", sites=[{"module": "1"}]))
    >>> with torch.autocast("cpu", torch.float16):
    ...     model[0](torch.ones(2)).dtype, model(torch.ones(2)).dtype
    (torch.float16, torch.float32)
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"apply_policy takes a torch.nn.Module, not {type(module).__name__}")
    chosen = resolve(policy, "torch")
    install(module, chosen and Plan(chosen))
    return module


def applied_policy(module: torch.nn.Module) -> Policy | None:
    forward = vars(module).get("forward")
    return forward.plan.policy if isinstance(forward, _Forward) else None


@dataclass(eq=False)
class Plan:
    """What the modules of one model share."""

    policy: Policy
    matched: set[SiteEntry] = field(default_factory=set)
    checkpointed: set[str] = field(default_factory=set)
    """The modules that checkpoint a function which is not a module."""
    checked: bool = False
    """The user has been told of the entries that match no op."""

    def mode(self) -> "PolicyMode":
        return PolicyMode(self)


def install(root: torch.nn.Module, plan: Plan | None) -> None:
    """Checks everything before it changes anything."""
    modules = {path or ROOT: module for path, module in root.named_modules()}
    entries = plan.policy.sites if plan else ()
    _check(modules, plan)
    covering = {path: tuple(e for e in entries if covers_module(e, path)) for path in modules}
    used = {entry for found in covering.values() for entry in found}
    for entry in entries:
        if entry not in used:
            error = unknown_name("module", entry.module, modules)
            raise ValueError(f"the policy does not fit {type(root).__name__}: {error}")
    for path, module in modules.items():
        if isinstance(old := vars(module).get("forward"), _Forward):
            del module.forward
            if old.was_own:
                module.forward = old.__wrapped__
        if plan:
            was_own = "forward" in vars(module)
            module.forward = _Forward(module.forward, was_own, plan, path, covering[path])


def _check(modules: dict[str, torch.nn.Module], plan: Plan | None) -> None:
    if plan and plan.policy.level != "O1":
        raise ValueError(f"torch.autocast has only level O1, not {plan.policy.level}")
    whole = getattr(vars(modules[ROOT]).get("forward"), "plan", None)
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
            raise TypeError(
                f"the module {path!r} is scripted or compiled, so its ops cannot be seen. "
                "Pass the model as it was before torch.jit or torch.compile."
            )
        forward = vars(module).get("forward")
        if isinstance(forward, _Forward) and (
            forward.plan is not whole or path == ROOT != forward.path
        ):
            raise ValueError(
                f"the module {path!r} follows a policy that was applied to a larger or a smaller "
                "model. Remove that first, with apply_policy(that_model, None)."
            )


class Scope(NamedTuple):
    """A module that is running."""

    path: str
    entries: tuple[SiteEntry, ...]
    frame: types.FrameType


@dataclass(eq=False)
class _Forward:
    """Stands in for a module's `forward`. Hooks would miss a direct call, and a Ctrl-C."""

    __wrapped__: Callable[..., Any]
    was_own: bool
    """The instance had a `forward` of its own, which removing this one must put back."""
    plan: Plan
    path: str
    entries: tuple[SiteEntry, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = _MODE.get()
        if mode is None or mode.plan is not self.plan:
            return self._outermost(args, kwargs)
        mode.scopes.append(Scope(self.path, self.entries, sys._getframe()))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            mode.scopes.pop()

    def _outermost(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan, mode = self.plan, self.plan.mode()
        if self.path == ROOT:
            _check_autocast(plan.policy)
        token = _MODE.set(mode)
        try:
            with mode:
                result = self(*args, **kwargs)
        finally:
            _MODE.reset(token)
        if self.path == ROOT and not plan.checked:
            plan.checked = True
            for entry in plan.policy.sites:
                if entry not in plan.matched:
                    problem = f"the policy's site entry ({entry}) matched no op"
                    warnings.warn(f"{problem}; has the source changed?", PrecisionWarning, 2)
        return result


class PolicyMode(TorchFunctionMode):
    """Sees each call of a PyTorch function, for the length of one call of the model."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.caster = plan, casting.Caster()
        self.scopes: list[Scope] = []

    def __torch_function__(
        self, function: Any, classes: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.multi_head_attention_forward:
            with self:
                return _opened(function)(*args, **(kwargs or {}))
        return self.handle(Call(function, args, kwargs or {}))

    def handle(self, call: Call) -> Any:
        device, dtype = self.choose(call)
        if device is None or dtype is None:
            return call.run()
        if call.op in _CAST_BY_AUTOCAST and dtype == torch.get_autocast_dtype(device):
            return call.run()
        return casting.run_as_cast(call.mapped(lambda x: self.caster.cast(x, dtype)), call, device)

    def choose(self, call: Call) -> tuple[str | None, torch.dtype | None]:
        """The device on which the policy governs this call, and the dtype that it imposes."""
        op, scope = call.op, self.scopes[-1]
        if not casting.is_listed(op) or call.in_place:
            return None, None
        site: Site | None = None
        if any(entry.source for entry in scope.entries):
            site = site_below(scope.frame)
        pins = [entry for entry in scope.entries if matches(entry, op, site, scope.path)]
        self.plan.matched.update(pins)
        device = casting.autocast_device(call.operands())
        if device is None:
            return None, None
        if is_checkpointed_below(scope.frame):
            self.plan.checkpointed.add(scope.path)
            if pins:
                problem = f"the policy's site entry ({pins[0]}) cannot apply"
                warnings.warn(f"{problem}: {CHECKPOINTED}", PrecisionWarning, 4)
            return None, None
        return device, casting.chosen_dtype(self.plan.policy, call, device, bool(pins))


def _check_autocast(policy: Policy) -> None:
    for device in ("cpu", "cuda", "mps", "xpu"):
        dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        if torch.is_autocast_enabled(device) and policy.dtype not in (dtype, "float32"):
            raise ValueError(
                f"the policy is for {policy.dtype}, but torch.autocast is in {dtype}. "
                f'Use torch.autocast("{device}", torch.{policy.dtype}).'
            )


@functools.cache
def _opened(function: Any) -> Any:
    """A copy that does not hand itself to the mode as a whole, so that its ops are seen."""
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
    opened = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened
