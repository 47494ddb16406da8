"""Turn the calls of one run into the audit's events.

An event is a call of a PyTorch function, and not an aten op: that is where autocast decides, and
the calls are the same under every policy, while the aten ops below them are not.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from amp.auditor.subject import Event, Key, Matmul, Observer, Place, Terms, place_of
from amp.base.formats import NARROW_FORMATS
from amp.base.sites import Site
from amp.interop.torch import casting, devices, paths, products, storage
from amp.interop.torch.arrays import (
    NARROW_DTYPES,
    is_measurable,
    is_narrow,
    named_numbers,
    to_numpy,
    widen,
)
from amp.interop.torch.calls import TorchCall, map_tensors, site_below, tensors_in
from amp.interop.torch.emulation import Emulation
from amp.interop.torch.mode import OUTSIDE, AppliedPolicy, PolicyMode, RunningModule
from amp.interop.torch.provenance import Provenance, Tracker
from amp.policy.policy import Policy, listing
from amp.policy.site_entry import ROOT, SiteEntry

_MOVEMENTS = {
    *("chunk", "clone", "contiguous", "detach", "embedding", "expand", "expand_as", "flatten"),
    *("flip", "float", "gather", "get", "getitem", "index_select", "movedim", "narrow", "permute"),
    *("repeat", "repeat_interleave", "requires_grad", "reshape", "reshape_as", "roll", "select"),
    *("split", "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as"),
    *("empty", "empty_like", "empty_strided", "new_empty"),  # which hold nothing to measure
}
_CASTS = {"to", "type", "type_as", *(x for f in NARROW_FORMATS for x in (f.name, *f.synonyms))}
_FILLS = ("clamp", "clamp_min", "full", "full_like", "masked_fill", "setitem", "where")
_SATURATING = ("erf", "hardsigmoid", "hardtanh", "sigmoid", "tanh")
_SUMS = ("cumsum", "linear", "matmul", "mean", "sum", "var")
_ADDS: dict[str, Terms] = {"add": "two", "sub": "two", **dict.fromkeys(_SUMS, "many")}


class Watch(AppliedPolicy):
    """Holds the policy of one run of the audit, and what that run has observed."""

    def __init__(self, policy: Policy, observer: Observer, known: set[Key], learning: bool) -> None:
        """Start a run. `known` holds the float32 run's calls; a `learning` run adds to it."""
        super().__init__(policy, checked=True)
        self.actions = {**({} if self.is_cast else devices.AS_ON_CUDA), **self.actions}
        self.tracker, self.emulation = Tracker(observer), Emulation()
        self.known, self.learning = known, learning
        self.originals: set[int] = set()
        """The ids of the user's own weights, which no run may touch."""
        self.refusal: Exception | None = None
        """The first error of an op that runs in float32, but not in 16 bits."""
        self.is_passive = False
        """Whether amp makes no casts of its own, so that the model runs as in PyTorch alone."""
        self.recasts: set[tuple[str, torch.dtype]] = set()
        """Where amp made a cast that PyTorch alone may not: the module's class, and the dtype."""
        self.modules: dict[str, torch.nn.Module] = {}
        self.unseen: dict[int, tuple[torch.Tensor, Event]] = {}
        """In a cast model, the weights and arguments that no op has used yet, by their ids."""
        self.occurrences: Counter[Key] = Counter()

    def mode(self) -> PolicyMode:
        """Return the mode of what a checkpoint recomputes, which has been measured already."""
        return _JudgingMode(self)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Report the calls that are made in a block, inside the model and around it."""
        mode = _WatchingMode(self)
        mode.scopes[0] = RunningModule(OUTSIDE, (), sys._getframe(2))
        with mode:
            yield

    def expect(self, root: torch.nn.Module, arguments: Mapping[Any, Any]) -> None:
        """Take note of the model and the arguments of this run, before it starts."""
        self.modules = paths.modules_of(root)
        for name, parameter in root.named_parameters():
            self.tracker.origins[parameter] = Provenance((name,))
        if not self.is_cast:
            return
        for name, x in named_numbers(arguments, "argument"):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                self._expect(x, Event(name, "the cast", Place(name=name.replace(".", " ", 1))))
        for stored in storage.stored_in(root):
            whole = None if stored.is_buffer else self._whole_layer(stored.path)
            what = f"the {'buffer' if stored.is_buffer else 'parameter'} {stored.name}"
            entries = (whole or stored.entry,)
            self._expect(
                stored.tensor, Event(stored.full_name, what, Place(name=stored.path), entries)
            )

    def forget(self) -> None:
        """Let go of the run's tensors at once, since the model's wrappers keep this object."""
        self.unseen.clear()

    def _expect(self, x: torch.Tensor, event: Event) -> None:
        if is_measurable(x):
            event.rounded_to = NARROW_DTYPES.get(x.dtype)
            self.unseen.setdefault(id(x), (x, event))

    def entry(self, path: str, op: str, site: Site | None) -> SiteEntry:
        """Return the entry that would keep an op of the module at `path` in float32."""
        if self.is_passive:
            return SiteEntry(module=path)
        return (self.is_cast and self._whole_layer(path)) or _entry(path, op, site)

    def _whole_layer(self, path: str) -> SiteEntry | None:
        """Return the entry for a layer with weights and no submodules, which is kept as a whole."""
        module = self.modules[path]
        is_layer = module._parameters and not module._modules
        is_model = path == ROOT and not type(module).__module__.startswith("torch.")
        return SiteEntry(module=path) if is_layer and not is_model else None


class _JudgingMode(PolicyMode):
    """Gives each op the narrower of the dtypes that it would have on the CPU and on CUDA."""

    plan: Watch

    def choose(self, call: TorchCall) -> tuple[str | None, torch.dtype | None]:
        device, dtype = super().choose(call)
        if device is not None and (self.plan.is_passive or self.scopes[-1].path == OUTSIDE):
            return device, devices.worse_alone(call, device)
        return device, dtype


class _WatchingMode(_JudgingMode):
    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = TorchCall(function, args, kwargs)
        watch, op, scope, given = self.plan, call.op, self.scopes[-1], call.operands()
        if not watch.originals.isdisjoint(map(id, given)):
            raise TypeError(
                "the audit runs a copy of the module, but this reaches the original's weights, "
                "as through a global or a closure. Reach them through `self`."
            )
        for x in given:
            if id(x) in watch.unseen:
                watch.tracker.see(watch.unseen.pop(id(x))[1], x)
        if op in _MOVEMENTS:
            return self._passed_on(call)
        site = site_below(self.scopes[0].frame)
        watch.occurrences[scope.path, site, op] += 1
        key = (scope.path, site, op, watch.occurrences[scope.path, site, op])
        if watch.learning:
            watch.known.add(key)
        elif key not in watch.known:  # as under `if x.dtype == torch.float16`
            return self._passed_on(call)

        device, dtype = self.choose(call)
        entries = watch.tracker.origin(given).entries
        if (
            device is not None
            and scope.path != OUTSIDE
            and op in casting.LISTED
            and not call.in_place
        ):
            entries = (watch.entry(scope.path, op, site_below(scope.frame)),)
        place = place_of(site, name=scope.path) if site else Place(name=scope.path)
        event = Event(key, op, place, entries, _ADDS.get(op))

        to = dtype or _by_autocast(call, device)
        cast = call if to is None else call.mapped(lambda x: self.cast(x, to))
        listed = None if call.in_place else listing(watch.policy, op).list
        if listed == "allow":
            cast = self._with_seen_operands(cast, given, event)
        if dtype is not None and self._is_amps_own(call, dtype):
            watch.recasts.add((type(watch.modules[scope.path]).__name__, dtype))
        event.sources = watch.tracker.origin(
            cast.operands() if listed == "allow" else given
        ).sources

        flops_before = watch.emulation.flops
        simulated = watch.has_recipes and self.simulated(cast, self._watcher(op, place))
        result = simulated.run() if simulated else self._run(cast, call, device, dtype, place)
        event.flops = watch.emulation.flops - flops_before
        if simulated:  # The emulation does not see amp's kernels.
            event.flops = 2 * result.numel() * simulated.args[0].left.shape[-1]
        if not call.in_place:  # an op that returns its operand must not take over its history
            result = map_tensors(lambda x: _alias(x) if any(x is y for y in given) else x, result)
        self._see_results(call, result, event)
        return result

    def _watcher(self, op: str, place: Place) -> products.Watcher | None:
        """Return what shows the observer the products of a call, if it asks to see them."""
        see, scope = self.plan.tracker.observer.products, self.scopes[-1]
        if see is None or op not in self.plan.takes_recipes or scope.path == OUTSIDE:
            return None
        # A module with only a weight and a bias is one site. In any other, each line is a site.
        module = self.plan.modules[scope.path]
        is_layer = scope.path != ROOT and not module._modules and len(module._parameters) <= 2
        whole = SiteEntry(module=scope.path)
        entry = whole if is_layer else _entry(scope.path, op, site_below(scope.frame))
        matmul = Matmul(entry, op, place)
        return lambda rounded, left, right: see(matmul, rounded, to_numpy(left), to_numpy(right))

    def _is_amps_own(self, call: TorchCall, dtype: torch.dtype) -> bool:
        """Return whether a cast comes from the lists, and not from PyTorch or a site entry."""
        if self.scopes[-1].path == OUTSIDE or self._pins(call.op):
            return False
        return self.plan.is_cast or (dtype == torch.float32 and devices.may_be_narrow(call))

    def _passed_on(self, call: TorchCall) -> Any:
        result = super().handle(call.function, call.args, call.kwargs)
        if tensors := list(tensors_in(result)):
            origin = self.plan.tracker.origin(call.operands())
            for x in tensors:
                self.plan.tracker.origins[x] = origin
        return result

    def _with_seen_operands(
        self, cast: TorchCall, given: list[torch.Tensor], of: Event
    ) -> TorchCall:
        """Report each operand through an alias, whose gradient comes from this op alone."""
        originals = enumerate(given)

        def seen(x: torch.Tensor) -> torch.Tensor:
            position, original = next(originals)
            if not (x.is_floating_point() and is_measurable(x)):
                return x
            alias, origin = _alias(x), self.plan.tracker.origin([original])
            low = NARROW_DTYPES.get(x.dtype) if x.dtype != original.dtype else None
            key = (of.key, "operand", position)
            self.plan.tracker.see(of.sibling(key, "operand", low, origin.sources), alias)
            return alias

        return cast.mapped(seen)

    def _run(
        self,
        cast: TorchCall,
        call: TorchCall,
        device: str | None,
        dtype: torch.dtype | None,
        at: Place,
    ) -> Any:
        """Run a call, and retry in float32 if it refuses 16 bits, as `masked_fill` does with -1e9.

        The refusal is raised at the end of the run, so that later faults are found too.
        """
        try:
            return casting.run_as_cast(cast, call, device) if device and dtype else cast.run()
        except RuntimeError as error:
            low = next((x.dtype for x in cast.operands() if is_narrow(x.dtype)), None)
            if low is None or self.plan.learning:
                raise
            self.plan.refusal = self.plan.refusal or RuntimeError(f"{error}, in {call.op} at {at}")
        wide = casting.run_as_cast(cast.mapped(widen), call, device or "cpu")
        if call.in_place:
            return wide if wide is None else call.args[0].copy_(wide)
        return map_tensors(lambda x: x.to(low) if x.dtype == torch.float32 else x, wide)

    def _see_results(self, call: TorchCall, result: Any, of: Event) -> None:
        is_setitem = of.op == "setitem"
        fill = _fill(call) if of.op in _FILLS else 0.0
        for position, x in enumerate(tensors_in(call.args[0] if is_setitem else result)):
            if not is_measurable(x) or not (x.is_floating_point() or of.sources):
                continue
            rounds = not (of.op in _CASTS and x.dtype == call.args[0].dtype)
            low = NARROW_DTYPES.get(x.dtype) if rounds else None
            event = of.sibling((of.key, position), "result", low, of.sources)
            event.flops, event.low_flops, event.fill = of.flops * (not position), bool(low), fill
            event.saturates = of.op in _SATURATING and x.is_cpu
            # The rest of a buffer that is being filled may not be initialised.
            self.plan.tracker.see(event, x, x.detach()[call.args[1]] if is_setitem else None)
            if call.in_place and x._base is not None:
                self.plan.tracker.origins[x._base] = self.plan.tracker.origin([x._base, x])


def _by_autocast(call: TorchCall, device: str | None) -> torch.dtype | None:
    """Return the dtype to which autocast itself would narrow a product's operands.

    The audit makes that cast first. Autocast shares a weight's cast among its uses, so that their
    gradients add up in 16 bits, but would not do so for the aliases that the audit observes.
    """
    if call.op not in casting.CAST_BY_AUTOCAST or call.in_place or device is None:
        return None
    return torch.get_autocast_dtype(device) if casting.in_autocast(device) else None


def _alias(x: torch.Tensor) -> torch.Tensor:
    return x.view_as(x) if is_measurable(x) else x


def _fill(call: TorchCall) -> float:
    numbers = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, int | float))
    return float(min(numbers, default=0.0))


@functools.lru_cache(maxsize=1 << 14)
def _entry(path: str, op: str, site: Site | None) -> SiteEntry:
    return SiteEntry(module=path, op=op, source=(site and site.expression) or None)
