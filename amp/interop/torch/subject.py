"""Let the audit run PyTorch modules."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from amp.auditor.subject import Key, Observer, Output
from amp.base.arguments import Arguments
from amp.base.containers import reachable
from amp.interop.torch.applied import install
from amp.interop.torch.arrays import (
    from_numpy,
    is_measurable,
    is_narrow,
    named_numbers,
    to_numpy,
    widen,
)
from amp.interop.torch.mode import CHECKPOINTED
from amp.interop.torch.watching import Provenance, Watch
from amp.policy.policy import Policy


class TorchSubject:
    """Runs a fresh copy of `module` each time, from one seed, under the real `torch.autocast`."""

    def __init__(
        self, module: torch.nn.Module, batches: Sequence[Arguments], given: Policy, grad: bool
    ) -> None:
        self.name, self.batches = type(module).__name__, len(batches)
        self._module, self._batches, self._given, self._grad = module, batches, given, grad
        self._known: dict[int, set[Key]] = {}
        state = [*module.parameters(), *module.buffers()]
        if any(torch.nn.parameter.is_lazy(x) or x.is_meta for x in state):
            raise ValueError(f"{self.name} has parameters without values: load or initialise them")
        if grad and not any(x.requires_grad for x in module.parameters()):
            raise ValueError(f"no parameter of {self.name} requires a gradient")
        inputs = [x for _, x in reachable(batches) if isinstance(x, torch.Tensor)]
        self._device = next((x.device for x in state + inputs if not x.is_cpu), torch.device("cpu"))
        self.notes = [
            f"The {name} of batch {batch} holds a NaN."
            for batch, (args, kwargs) in enumerate(batches)
            for name, x in named_numbers({**dict(enumerate(args)), **kwargs}, "argument")
            if torch.as_tensor(x).isnan().any()
        ]
        if any(is_narrow(x.dtype) for x in state):
            self.notes.append(
                "Parameters or buffers are stored in 16 bits. The float32 run widens them, so what "
                "they lost in being stored is not measured, and no policy reaches their gradients."
            )

    def run(self, policy: Policy, batch: int, observer: Observer) -> list[Output]:
        learning, is_low = batch not in self._known, policy.dtype != "float32"
        watch = Watch(policy, observer, self._known.setdefault(batch, set()), learning)
        watch.originals = set(map(id, (*self._module.parameters(), *self._module.buffers())))
        with self._isolated():
            module, (args, kwargs) = self._fresh(self._batches[batch], widened=not is_low)
            install(module, watch)
            try:
                for name, parameter in module.named_parameters():
                    watch.origins[parameter] = Provenance((name,))
                dtype = getattr(torch, policy.dtype) if is_low else None
                with watch.emulation:
                    with torch.autocast(self._device.type, dtype, enabled=is_low):
                        result = module(*args, **kwargs)
                    numbers = dict(named_numbers(result, "output"))
                    outputs = self._outputs(numbers, watch)
                    if self._grad:
                        outputs += self._gradients(module, numbers, watch)
            finally:
                install(module, None)  # or its cycles keep the copy until the next collection
        if policy == self._given:
            self._note_on(watch)
        if watch.refusal is not None:
            raise watch.refusal
        return outputs

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Run a block with its own seed and gradient mode, and then restore the caller's."""
        kind = self._device.type
        count = 0 if kind == "cpu" else torch.get_device_module(kind).device_count()
        with (
            torch.random.fork_rng(range(count), device_type=kind),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # each run would repeat them
            (torch if count else torch.default_generator).manual_seed(0)
            yield

    def _fresh(self, batch: Arguments, *, widened: bool) -> tuple[torch.nn.Module, Arguments]:
        """Copy the module and a batch.

        Tensors are cloned first, since `deepcopy` refuses one that has a history.
        """
        copies: dict[int, Any] = {}
        for _, x in reachable(batch):
            if isinstance(x, np.ndarray):
                tensor = from_numpy(x).to(self._device)
                copies[id(x)] = widen(tensor) if widened else tensor
        held = [vars(module) for module in self._module.modules()]
        for _, x in reachable((batch, held)):
            if isinstance(x, torch.Tensor):
                data = (widen(x.detach()) if widened else x.detach()).clone()
                if isinstance(x, torch.nn.Parameter):
                    data = torch.nn.Parameter(data, x.requires_grad and self._grad)
                else:
                    data.requires_grad_(x.requires_grad and x.is_leaf)
                vars(data).update(vars(x))
                copies[id(x)] = data
        try:
            return copy.deepcopy((self._module, batch), copies)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"the audit runs copies of {self.name} and its arguments, which fails: {error}"
            ) from None

    def _outputs(self, numbers: dict[str, Any], watch: Watch) -> list[Output]:
        outputs = []
        for name, number in numbers.items():
            if is_measurable(x := torch.as_tensor(number)):
                outputs.append(Output(name, to_numpy(x).copy(), watch.origin([x]).sources))
            else:
                self._note(f"{name} is not dense, and is not compared.")
        if not outputs:
            raise ValueError(f"{self.name} returns no dense tensor or number to compare")
        return outputs

    def _gradients(
        self, module: torch.nn.Module, numbers: dict[str, Any], watch: Watch
    ) -> list[Output]:
        loss, is_low = self._loss(numbers)
        scale = watch.observer.loss_scale(watch.low_gradients, is_low)
        watch.backward = True
        (loss * scale).backward()
        outputs = []
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                values = to_numpy(widen(parameter.grad.to_dense()) / scale)
                outputs.append(Output(f"gradient {name}", values, watch.gradients_into(name), True))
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
        self._note(f"There is no scalar loss, so the gradients are of a random mean of {name}.")
        weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.device)
        return (x * weights).mean().real, False

    def _note_on(self, watch: Watch) -> None:
        stale = [entry for entry in self._given.sites if entry not in watch.matched]
        self._note(*(f"The policy's site entry ({entry}) matched no op." for entry in stale))
        if watch.checkpointed:
            self._note(f"In this model, {CHECKPOINTED}")
        if watch.beyond_autocast:
            self._note(
                "This holds under apply_policy. torch.autocast alone keeps fewer ops in float32, "
                "above all on the CPU, so apply the policy even if it has no sites."
            )

    def _note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]
