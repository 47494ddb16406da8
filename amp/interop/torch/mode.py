"""Intercept each call of a PyTorch function, and cast its operands as the policy says.

`torch.compile` and `torch.export` run this code as they trace, so the casts end up in their graph.
Dynamo, the compiler's tracer, has no frames to show and cannot warn, so those parts are skipped.
"""

import dataclasses
import types
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from amp.base.errors import PrecisionWarning
from amp.base.recipes import NO_RECIPE, Rounded, rounded_by
from amp.interop.torch import casting, products
from amp.interop.torch.calls import TorchCall, is_checkpointed_below, parse_name, site_below
from amp.policy.policy import Policy, listing, recipe_names, recipes_at
from amp.policy.site_entry import MATMULS, SiteEntry, covers_module, matches

OUTSIDE = ""
"""Stands for the path of the code around the model, which no site entry reaches."""
CHECKPOINTED = (
    "the ops of a checkpointed function are left to PyTorch, since they run again where no "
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
    """Whether the first call has been checked for a policy that cannot act."""
    compiled_recipes: dict[str, dict[tuple[str, int | None], Rounded | None]] = field(
        default_factory=dict
    )
    """For Dynamo, each module's recipes by the op and the position of its weight."""

    def __post_init__(self) -> None:
        self.actions = casting.actions(self.policy)
        self.low: torch.dtype = getattr(torch, self.policy.dtype)
        self.is_cast = self.policy.level == "O2"
        """Whether the model is cast, so that the policy acts with no autocast."""
        self.has_recipes = bool(recipe_names(self.policy))
        self.takes_recipes = {
            x for x in MATMULS["module"] if listing(self.policy, x).list == "allow"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def mode(self) -> "PolicyMode":
        return PolicyMode(self)

    def stale(self) -> list[SiteEntry]:
        """Return the entries that have had no effect. In a cast model some act on weights alone."""
        entries = (e for e in self.policy.sites if not e.tensor and e not in self.matched)
        if not self.has_recipes:
            entries = (e for e in entries if not e.matmul)
        return [e for e in entries if e.matmul or not (self.is_cast and e.is_whole)]

    def prepare_recipes(self, path: str) -> None:
        """Work out a module's recipes ahead of Dynamo, which cannot trace that.

        It has no source to tell ops apart, so an entry that names one leaves them all with none.
        """
        if not self.has_recipes:
            return
        sites = [
            dataclasses.replace(e, source=None, matmul=NO_RECIPE) if e.source else e
            for e in self.policy.sites
            if e.matmul and covers_module(e, path)
        ]
        policy = dataclasses.replace(self.policy, sites=sites)
        self.compiled_recipes[path] = {
            (op, weight): _rounded(policy, op, None, path, weight, set())
            for op in self.takes_recipes
            for weight in (None, 0, 1)
        }

    def active_mode(self) -> "PolicyMode | None":
        """Return this policy's mode, if a call of the model is under way in this thread."""
        for mode in _get_current_function_mode_stack():
            if isinstance(mode, PolicyMode) and mode.plan is self:
                return mode
        return None


Plan = AppliedPolicy
"""The name under which release 0.1 pickled this class. It exists only to load those files."""


class RunningModule(NamedTuple):
    """Describes a module whose `forward` is on the stack."""

    path: str
    entries: tuple[SiteEntry, ...]
    frame: types.FrameType | None
    """The frame that called it, or None under Dynamo."""


class PolicyMode(TorchFunctionMode):
    """Applies a policy to the PyTorch calls made during one call of the model."""

    def __init__(self, plan: AppliedPolicy) -> None:
        super().__init__()
        self.plan = plan
        self._cast_weights: dict[tuple[Any, ...], torch.Tensor] = {}
        self.scopes = [RunningModule(OUTSIDE, (), None)]

    def __torch_function__(
        self, function: Any, classes: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.multi_head_attention_forward:
            with self:
                return _OPENED_ATTENTION(*args, **(kwargs or {}))
        return self.handle(function, args, kwargs or {})

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.plan.has_recipes and (
            simulated := self.simulated(TorchCall(function, args, kwargs))
        ):
            return simulated.run()
        if not self.scopes[-1].entries and parse_name(function)[0] not in self.plan.actions:
            return function(*args, **kwargs)
        call = TorchCall(function, args, kwargs)
        device, dtype = self.choose(call)
        if device is None or dtype is None:
            return call.run()
        return casting.run_as_cast(call.mapped(lambda x: self.cast(x, dtype)), call, device)

    def simulated(self, call: TorchCall, watch: products.Watcher | None = None) -> TorchCall | None:
        """Return the call that simulates a product's recipe, or None if it has none."""
        plan, path, frame = self.plan, self.scopes[-1].path, self._frame()
        if call.op not in plan.takes_recipes or path == OUTSIDE:
            return None
        factors, device = products.factors_of(call), casting.device_of(call.operands())
        if factors is None:
            return None
        if frame is None:
            rounded = plan.compiled_recipes[path][call.op, factors.weight]
        else:
            site, weight = site_below(frame), factors.weight
            rounded = _rounded(plan.policy, call.op, site, path, weight, plan.matched)
        is_governed = plan.is_cast or plan.low == torch.float32 or casting.in_autocast(device)
        if rounded is None or not is_governed or self._pins(call.op):
            return None
        if frame is not None and is_checkpointed_below(frame):
            plan.checkpointed = True
            warnings.warn(f"the policy's recipe cannot apply: {CHECKPOINTED}", PrecisionWarning, 4)
            return None
        return TorchCall(products.simulate, (factors, rounded, plan.low, watch), {})

    def cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Cast an operand. A weight is cast once in a model's call, however often it is used."""
        if x.dtype not in casting.CASTABLE:
            return x
        if x.dtype == dtype:
            return self._as_exported(x)
        is_trained = isinstance(x, torch.nn.Parameter) and x.requires_grad
        if not (is_trained and torch.is_grad_enabled()) or torch.compiler.is_compiling():
            return x.to(dtype)
        key = (id(x), x._version, dtype)  # The cast's graph keeps `x`, and so its id, alive.
        if key not in self._cast_weights:
            self._cast_weights[key] = x.to(dtype)
        return self._cast_weights[key]

    def choose(self, call: TorchCall) -> tuple[str | None, torch.dtype | None]:
        """Return the device on which the policy governs a call, and the dtype that it imposes."""
        op, plan, frame = call.op, self.plan, self._frame()
        action, device = plan.actions.get(op), casting.device_of(call.operands())
        if call.in_place or op not in casting.LISTED:
            if action not in ("narrow if mixed", "promote if mixed"):
                return None, None
            return device, casting.chosen_dtype(action, call, device, plan.low)
        pins = self._pins(op)
        if not (plan.is_cast or casting.in_autocast(device)):
            return (
                (device, torch.float32) if pins and torch.compiler.is_exporting() else (None, None)
            )
        if frame is not None and is_checkpointed_below(frame):
            plan.checkpointed |= action is not None and not plan.is_cast
            if pins:
                problem = f"the policy's site entry ({pins[0]}) cannot apply"
                warnings.warn(f"{problem}: {CHECKPOINTED}", PrecisionWarning, 4)
            return None, None
        low = plan.low if plan.is_cast else torch.get_autocast_dtype(device)
        return device, casting.chosen_dtype("widen" if pins else action, call, device, low)

    def _frame(self) -> types.FrameType | None:
        """Return the running module's frame. After a graph break, Dynamo traces below it."""
        return None if torch.compiler.is_dynamo_compiling() else self.scopes[-1].frame

    def _pins(self, op: str) -> list[SiteEntry]:
        """Return the entries that keep the running module's `op` in float32."""
        path, entries, frame = self.scopes[-1].path, self.scopes[-1].entries, self._frame()
        if frame is None:  # With no source to tell them apart, an entry keeps every such op.
            return [entry for entry in entries if entry.op is None or entry.op == op]
        site = site_below(frame) if any(entry.source for entry in entries) else None
        pins = [entry for entry in entries if matches(entry, op, site, path)]
        self.plan.matched.update(pins)
        return pins

    def _as_exported(self, x: torch.Tensor) -> torch.Tensor:
        """Return an operand that has its dtype already.

        A graph that is exported outside autocast may yet be run inside it, so it gets a cast.
        """
        is_needed = torch.compiler.is_exporting() and not isinstance(x, torch.nn.Parameter)
        if not is_needed or self.plan.is_cast or casting.in_autocast(x.device.type):
            return x
        return torch.ops.aten._to_copy.default(x, dtype=x.dtype)


def _rounded(
    policy: Policy, op: str, site: Any, path: str, weight: int | None, matched: set[SiteEntry]
) -> Rounded | None:
    shape = None if weight is None else (0, 0)  # A module's entry never gives a shape.
    return rounded_by(recipes_at(policy, op, site, path, shape, matched), weight)


def _opened(function: Any) -> Any:
    """Copy a function without its `__torch_function__` check, so that the mode sees its ops."""
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
    opened = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


def _compile_only_inlined(function: Any) -> None:
    """Keep Dynamo from compiling a function by itself, as it would after a graph break.

    Its guards take one tensor property for another, so `x.dtype` could return `x.ndim`.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):  # Older releases of PyTorch lack it.
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


_compile_only_inlined(PolicyMode.__torch_function__)
_OPENED_ATTENTION = _opened(torch.nn.functional.multi_head_attention_forward)
