"""Keep the model and an optimizer's masters in agreement, as each one's code runs.

The optimizer works on masters, but a closure and a hook work on the model. So the masters are
written to the model before each of those, and follow the model afterwards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp.base.trees import summary
from amp.interop.torch import gradients
from amp.interop.torch.gradients import Gradient
from amp.interop.torch.masters import Master, in_model


class SteppedWeights:
    """Reads the optimizer's groups afresh each time, since trainers add to them."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner
        self.names: dict[torch.Tensor, str] = {}
        """The model's names for its parameters, where a trainer knows them."""
        self.is_busy = False
        """Whether a method of the optimizer is running, and so has the masters."""

    def all(self) -> list[torch.Tensor]:
        """Return what the optimizer steps: masters, and the parameters that need none."""
        return [p for group in self.inner.param_groups for p in group["params"]]

    def masters(self) -> list[Master]:
        return [p for p in self.all() if isinstance(p, Master)]

    def gradients(self) -> list[Gradient]:
        return [gradients.follow(in_model(p)) for p in self.all()]

    def named(self) -> dict[str, tuple[torch.Tensor, float]]:
        """Return each weight and its learning rate, by its name or else by its position."""
        named: dict[str, tuple[torch.Tensor, float]] = {}
        for group in self.inner.param_groups:
            given = group.get("param_names") or [None] * len(group["params"])
            for p, name in zip(group["params"], given, strict=True):
                name = name or self.names.get(in_model(p)) or str(len(named))
                rate = 1.0 if group.get("lr") is None else float(group["lr"])
                named[f"{name} ({len(named)})" if name in named else name] = p, rate
        return named

    def listed(self, positions: list[int]) -> str:
        names = list(self.named())
        return summary([names[i] for i in positions])

    def follow_model(self) -> None:
        for master in self.masters():
            master.follow_model()

    def write_model(self) -> None:
        """Write the masters that have changed. Autograd may still need the other weights."""
        for master in self.masters():
            if master.is_ahead:
                master.write_model()

    @contextlib.contextmanager
    def in_masters(self) -> Iterator[None]:
        """Run a block of the inner optimizer's code, and give the model what it has written."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False
        if stray := [i for i, p in enumerate(self.all()) if getattr(p, "is_behind", False)]:
            raise RuntimeError(
                f"{type(self.inner).__name__} wrote to the 16-bit parameters {self.listed(stray)} "
                "themselves, since it holds them outside its param_groups. It cannot be given "
                "master weights."
            )
        self.write_model()

    def call_in_model(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the user's code from inside the inner optimizer's."""
        self.write_model()
        was_busy, self.is_busy = self.is_busy, False
        try:
            return function(*args)
        finally:
            self.is_busy = was_busy
            self.follow_model()

    def step(self, *closure: Callable[[], Any], **options: Any) -> Any:
        with self._hooks_in_model(), self.in_masters():
            result = self.inner.step(*closure, **options)
            self._touch_masters()
        return result

    def _touch_masters(self) -> None:
        """Count the masters as written, since a fused kernel does not."""
        for master in self.masters():
            torch.autograd.graph.increment_version(master)

    @contextlib.contextmanager
    def _hooks_in_model(self) -> Iterator[None]:
        def after_step(hook: Callable[..., Any], *args: Any) -> Any:
            if hook is next(iter(saved[1].values())):
                self._touch_masters()
            return self.call_in_model(hook, *args)

        tables = self.inner._optimizer_step_pre_hooks, self.inner._optimizer_step_post_hooks
        saved = [dict(table) for table in tables]
        for table, call in zip(tables, (self.call_in_model, after_step), strict=True):
            table.update({key: functools.partial(call, hook) for key, hook in table.items()})
        try:
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.update({key: hook for key, hook in hooks.items() if key in table})
