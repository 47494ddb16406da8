"""Implement `apply_policy`, which wraps each `forward` to track the running module."""

import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from amp.base.errors import PrecisionWarning, unknown_name
from amp.base.files import FilePath
from amp.interop.torch.mode import AppliedPolicy, PolicyMode, RunningModule
from amp.policy.policy import Policy, resolve
from amp.policy.site_entry import ROOT, SiteEntry, covers_module

M = TypeVar("M", bound=torch.nn.Module)

_MODE: ContextVar[PolicyMode | None] = ContextVar("amp.torch", default=None)
_MARK = "_amp_forward"
"""A module's attribute for its `_Forward`, which others may since have wrapped in their own."""


def apply_policy(module: M, policy: Policy | FilePath | None) -> M:
    """Make `module` follow `policy` whenever it runs under `torch.autocast`, and return it.

    It is changed in place, but its parameters and its `state_dict` are not, nor what it computes
    outside `torch.autocast`. A second policy replaces the first, and None removes it.

    Args:
        module: The model, as it was before `torch.jit` or `torch.compile`.
        policy: A `Policy` of level O1, the path of one, or None.

    Raises:
        TypeError: `module` is not a module, or is scripted or compiled.
        ValueError: The policy does not fit, or a part of `module` follows another model's policy.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    >>> model = apply_policy(model, Policy("float16", sites=[{"module": "1"}]))
    >>> with torch.autocast("cpu", torch.float16):
    ...     model[0](torch.ones(2)).dtype, model(torch.ones(2)).dtype
    (torch.float16, torch.float32)
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"apply_policy takes a torch.nn.Module, not {type(module).__name__}")
    chosen = resolve(policy, "torch")
    install(module, None if chosen is None else AppliedPolicy(chosen))
    return module


def applied_policy(module: torch.nn.Module) -> Policy | None:
    forward = vars(module).get(_MARK)
    return forward and forward.plan.policy


def install(root: torch.nn.Module, plan: AppliedPolicy | None) -> None:
    """Wrap the `forward` of every module, or with None unwrap it. On error nothing changes."""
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
        own = vars(module)
        if old := own.pop(_MARK, None):
            old.plan = None
            if own.get("forward") is old:
                del own["forward"]
                own |= {"forward": old.own} if old.own else {}
        if plan:
            forward = _Forward(module, own.get("forward"), plan, path, covering[path])
            own["forward"] = own[_MARK] = forward


def _check(modules: dict[str, torch.nn.Module], plan: AppliedPolicy | None) -> None:
    if plan and plan.policy.level != "O1":
        raise ValueError(f"torch.autocast has only level O1, not {plan.policy.level}")
    whole = getattr(vars(modules[ROOT]).get(_MARK), "plan", None)
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
            raise TypeError(
                f"the module {path!r} is scripted or compiled, so its ops cannot be seen. "
                "Pass the model as it was before torch.jit or torch.compile."
            )
        forward = vars(module).get(_MARK)
        if forward and (forward.plan is not whole or path == ROOT != forward.path):
            raise ValueError(
                f"the module {path!r} follows a policy that was applied to a larger or a smaller "
                "model. Remove that first, with apply_policy(that_model, None)."
            )


@dataclass(eq=False)
class _Forward:
    """Stands in for a module's `forward`. Hooks would miss a direct call, and a Ctrl-C."""

    module: torch.nn.Module
    own: Callable[..., Any] | None
    """A `forward` that the instance had of its own, which removing this one must put back."""
    plan: AppliedPolicy | None
    """The policy's shared state, or None once the policy has been removed."""
    path: str
    entries: tuple[SiteEntry, ...]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `forward`.

        It is looked up each time because a stored method would be pickled by its function's name,
        which may not be `forward`.
        """
        module = self.module
        return self.own or _class_forward(type(module)).__get__(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.plan is None:
            return self.__wrapped__(*args, **kwargs)
        mode = _MODE.get()
        if mode is None or mode.plan is not self.plan:
            return self._outermost(self.plan, args, kwargs)
        mode.scopes.append(RunningModule(self.path, self.entries, sys._getframe()))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            mode.scopes.pop()

    def _outermost(self, plan: AppliedPolicy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = plan.mode()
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
                    warnings.warn(entry.unmatched(), PrecisionWarning, 2)
        return result


def _class_forward(cls: type) -> Any:
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


def _check_autocast(policy: Policy) -> None:
    for device in ("cpu", "cuda", "mps", "xpu"):
        dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        if torch.is_autocast_enabled(device) and policy.dtype not in (dtype, "float32"):
            raise ValueError(
                f"the policy is for {policy.dtype}, but torch.autocast is in {dtype}. "
                f'Use torch.autocast("{device}", torch.{policy.dtype}).'
            )
