"""Let the audit run PyTorch modules."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from typing import Any

import numpy as np
import torch

from amp.auditor.subject import Key, Observer, Output
from amp.base.arguments import Arguments
from amp.base.containers import reachable
from amp.base.formats import is_float
from amp.interop.torch import storage
from amp.interop.torch.applied import install
from amp.interop.torch.arrays import is_measurable, is_narrow, named_numbers, to_numpy, widen
from amp.interop.torch.emulation import Emulation
from amp.interop.torch.mode import CHECKPOINTED
from amp.interop.torch.provenance import Tracker
from amp.interop.torch.targets import Target, fresh_copy
from amp.interop.torch.watching import Watch
from amp.policy.policy import Policy

Preparation = Callable[[torch.nn.Module, Policy], None]
"""Changes a module in place, as its user would before running it."""

_MOST_REAL_FLOPS = 1e9
"""A larger batch is served with emulated products, since a CPU's float16 ones can take minutes."""


class TorchSubject:
    """Runs a fresh copy of the model each time, from one seed, with PyTorch's own dtypes."""

    recipes: Set[str] = frozenset()

    def __init__(
        self,
        target: Target,
        batches: Sequence[Arguments],
        given: Policy,
        trained: Collection[str],
        has_policy: bool,
        stands: bool,
    ) -> None:
        """`trained` names the parameters whose gradients are checked too.

        If the model `stands`, it is cast already, and the given policy casts none of its tensors.
        """
        self._stands, self.is_trained = stands, bool(trained)
        self._needs_gradients = self.is_trained
        self._emulated: set[int] = set()
        """The batches that are too large for real kernels, or that draw random numbers."""
        self.has_policy = has_policy
        """Whether the user gave a policy, and so will run the model under `apply_policy`."""
        self.name, self.batches = target.name, len(batches)
        self.target, self._batches, self._given, self._trained = target, batches, given, trained
        self._known: dict[int, set[Key]] = {}
        state = [*target.module.parameters(), *target.module.buffers()]
        inputs = [x for _, x in reachable(batches) if isinstance(x, torch.Tensor)]
        self._device = next((x.device for x in state + inputs if not x.is_cpu), torch.device("cpu"))
        self._casts_arguments = not (
            storage.narrow_dtype(target.module) or any(is_narrow(x.dtype) for x in inputs)
        )
        self._has_float_arguments = any(
            is_float(x.dtype) if isinstance(x, np.ndarray) else x.is_floating_point()
            for _, x in reachable(batches)
            if isinstance(x, np.ndarray | torch.Tensor)
        )
        self._has_float64 = any(x.dtype == torch.float64 for x in inputs)
        self._keeps_arguments = False
        self.notes = [
            f"The {name} of batch {batch} holds a NaN."
            for batch, (args, kwargs) in enumerate(batches)
            for name, x in named_numbers({**dict(enumerate(args)), **kwargs}, "argument")
            if torch.as_tensor(x).isnan().any()
        ]
        self.without_amp: Preparation | None = None
        """If it is set, the runs have this in place of `apply_policy`."""
        self.recasts: dict[Policy, set[tuple[str, torch.dtype]]] = {}
        """For each policy that has been run, its `Watch.recasts`."""

    def run(self, policy: Policy, batch: int, observer: Observer) -> list[Output]:
        is_first = batch not in self._known
        try:
            return self._watched(policy, batch, observer)
        except RuntimeError as error:
            if self._needs_gradients or not is_first or "grad" not in str(error):
                raise
        # It takes gradients of its own, as a force field does, so it is not served under no_grad.
        self._needs_gradients = True
        del self._known[batch]
        return self._watched(policy, batch, observer)

    def serve(self, policy: Policy, batch: int, prepare: Preparation) -> list[Output]:
        """Run a batch with nothing that the model, or PyTorch's choice of a path, could notice."""
        with (
            self.prepared(policy, self._batches[batch], prepare) as (_, function, (args, kwargs)),
            Emulation() if batch in self._emulated else contextlib.nullcontext(),
            self.autocast(policy),
        ):
            numbers = dict(named_numbers(function(*args, **kwargs), "output"))
        return self._outputs(numbers, None)

    def _watched(self, policy: Policy, batch: int, observer: Observer) -> list[Output]:
        learning = batch not in self._known
        watch = Watch(policy, observer, self._known.setdefault(batch, set()), learning)
        # If another format is said to need no fix, it must not need amp's casts either.
        is_other = policy.dtype not in (self._given.dtype, "float32") and not self.has_policy
        watch.is_passive, original = self.without_amp is not None or is_other, self.target.module
        watch.originals = set(map(id, (*original.parameters(), *original.buffers())))
        with self.prepared(policy, self._batches[batch], self.without_amp) as copies:
            module, function, (args, kwargs) = copies
            install(module, watch)
            watch.expect(module, {**dict(enumerate(args)), **kwargs})
            with watch.emulation:
                with self.autocast(policy), watch.watching():
                    result = function(*args, **kwargs)
                numbers = dict(named_numbers(result, "output"))
                outputs = self._outputs(numbers, watch.tracker)
                if self._trained:
                    outputs += self._gradients(module, numbers, watch.tracker)
            watch.forget()
        if learning and (watch.emulation.has_drawn or watch.emulation.flops > _MOST_REAL_FLOPS):
            self._emulated.add(batch)
        if not watch.is_passive:
            self.recasts.setdefault(policy, set()).update(watch.recasts)
        if policy == self._given and not watch.is_passive:
            self._note_on(watch)
        if watch.refusal is not None:
            raise watch.refusal
        if is_other and not self.is_trained:  # The advice to use that format is a verdict too.
            return self.serve(policy, batch, self.cast)
        return outputs

    def cast(self, module: torch.nn.Module, policy: Policy) -> None:
        """Cast a copy of the model as a policy's level says, unless it is judged as it stands."""
        is_untouched = self._stands and policy == self._given
        if policy.level == "O2" and policy.dtype != "float32" and not is_untouched:
            storage.cast(module, policy)

    def widen_arguments(self, policy: Policy) -> str:
        """Stop casting the arguments at level O2. Return what to tell the user, if runs change."""
        if policy.level != "O2" or not (self._casts_arguments and self._has_float_arguments):
            return ""
        self._keeps_arguments = True
        how = "uncast, and the float64 ones in float64" if self._has_float64 else "in float32"
        return f"Pass the float arguments {how}: no fix holds once they are {policy.dtype}."

    def autocast(self, policy: Policy) -> contextlib.AbstractContextManager[Any]:
        """Return the `torch.autocast` of a run, which is off but at level O1 in 16 bits."""
        is_on = policy.dtype != "float32" and policy.level == "O1"
        dtype = getattr(torch, policy.dtype) if is_on else None
        return torch.autocast(self._device.type, dtype, enabled=is_on)

    @contextlib.contextmanager
    def prepared(
        self, policy: Policy, batch: Arguments, prepare: Preparation | None = None
    ) -> Iterator[tuple[torch.nn.Module, Callable[..., Any], Arguments]]:
        """Yield copies of the module and a batch with the dtypes of a run, and what to call."""
        change = widen if policy.dtype == "float32" else lambda x: x
        with self._isolated(), fresh_copy(self.target, batch, self._device, change) as copies:
            module, _, arguments = copies
            install(module, None)
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(name in self._trained)
            (prepare or self.cast)(module, policy)
            if policy.level == "O2" and policy.dtype != "float32" and not self._keeps_arguments:
                self._cast_arguments(arguments, batch, getattr(torch, policy.dtype))
            yield copies

    def _cast_arguments(self, copies: Arguments, given: Arguments, dtype: torch.dtype) -> None:
        """Cast the arguments as the user of a cast model would, unless that user has done so."""
        originals = dict(reachable(given))
        has_done_so = dtype == storage.narrow_dtype(self.target.module)
        for path, x in reachable(copies):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                was_array = isinstance(originals.get(path), np.ndarray)
                is_cast = (
                    self._casts_arguments or was_array or (is_narrow(x.dtype) and not has_done_so)
                )
                if is_cast and not any(
                    key in ("_parameters", "_buffers") for key in map(str, path)
                ):
                    x.data = x.data.to(dtype)

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Run a block with its own seed and gradient mode, and then restore the caller's."""
        kind = self._device.type
        count = 0 if kind == "cpu" else torch.get_device_module(kind).device_count()
        with (
            torch.random.fork_rng(range(count), device_type=kind),
            torch.inference_mode(False),
            torch.set_grad_enabled(self._needs_gradients),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # each run would repeat them
            (torch if count else torch.default_generator).manual_seed(0)
            yield

    def _outputs(self, numbers: dict[str, Any], tracker: Tracker | None) -> list[Output]:
        outputs = []
        for name, number in numbers.items():
            if is_measurable(x := torch.as_tensor(number)):
                sources = tracker.origin([x]).sources if tracker else ()
                outputs.append(Output(name, to_numpy(x).copy(), sources))
            else:
                self.note(f"{name} is not dense, and is not compared.")
        if not outputs:
            raise ValueError(f"{self.name} returns no dense tensor or number to compare")
        return outputs

    def _gradients(
        self, module: torch.nn.Module, numbers: dict[str, Any], tracker: Tracker
    ) -> list[Output]:
        loss, is_low = self._loss(numbers)
        scale = tracker.observer.loss_scale(tracker.low_gradients, is_low)
        tracker.backward = True
        (loss * scale).backward()
        outputs = []
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                values = to_numpy(widen(parameter.grad.to_dense()) / scale)
                outputs.append(
                    Output(f"gradient {name}", values, tracker.gradients_into(name), True)
                )
        return outputs

    def _loss(self, numbers: dict[str, Any]) -> tuple[torch.Tensor, bool]:
        """Return the loss in at least float32, and whether the model gave it in 16 bits."""
        found = {name: x for name, x in numbers.items() if getattr(x, "requires_grad", False)}
        if not found:
            raise ValueError(f"no output of {self.name} depends on a parameter")
        name = "output.loss" if "output.loss" in found else next(iter(found))
        x = widen(found[name])
        if x.numel() == 1 and not x.is_complex():
            return x.sum(), is_narrow(found[name].dtype)
        self.note(f"There is no scalar loss, so the gradients are of a random mean of {name}.")
        weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.device)
        return (x * weights).mean().real, False

    def _note_on(self, watch: Watch) -> None:
        self.note(*(f"The policy's site entry ({e}) matched no op." for e in watch.stale()))
        if watch.checkpointed:
            self.note(f"In this model, {CHECKPOINTED}")

    def note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]
