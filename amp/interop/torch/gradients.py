"""Follow each parameter's `.grad` through backward passes: its dtype, and the scale it carries.

A 16-bit parameter's `.grad` is widened to float32 as it arrives, so that micro-batches add up in
float32. It is the only copy of that sum, so whatever clears or clips it is obeyed.

The loss scale is recorded with the parameter, and not with the optimizer that ran the backward
pass, since one loss may reach the parameters of several.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from amp.interop.torch.arrays import is_narrow, widen
from amp.interop.torch.reduction import HiddenSum, Reduction, Stamp, is_distributed, set_gradient
from amp.optim.scaling import LossScaler


class BackwardPass(NamedTuple):
    """Describes one call of an optimizer's `backward`."""

    scale: float
    scaler: LossScaler | None
    loss: torch.Tensor
    poison: torch.Tensor | None
    """This is NaN if the loss is not finite, and else 0. It is None if it is known to be 0."""


_clock = itertools.count(1)
_running: dict[int, BackwardPass] = {}
"""The backward pass that each thread is in."""
_followed: dict[int, "Gradient"] = {}
"""By the id of their parameter."""


def now() -> int:
    """Return a number that is above every `Gradient.added` so far."""
    return next(_clock)


def followed(parameter: torch.Tensor) -> "Gradient | None":
    return _followed.get(id(parameter))


def follow(parameter: torch.Tensor) -> "Gradient":
    """Return a parameter's one `Gradient`, which lasts as long as the parameter."""
    return followed(parameter) or Gradient(parameter)


class Gradient:
    def __init__(self, parameter: torch.Tensor) -> None:
        _followed[id(parameter)], self._parameter = self, weakref.ref(parameter)
        weakref.finalize(parameter, _followed.pop, id(parameter)).atexit = False
        self._wide: HiddenSum | None = None
        """This is set while the gradient of a 16-bit parameter is kept in float32."""
        self.added = 0
        """When a backward pass last added to it, by the clock of `now`."""
        self.forget()
        was_trained = parameter.requires_grad
        parameter.requires_grad_(True)  # A frozen parameter takes no hook, and may be thawed.
        parameter.register_hook(torch.utils.hooks.unserializable_hook(lambda g: self._before(g)))
        parameter.register_post_accumulate_grad_hook(self._after)
        parameter.requires_grad_(was_trained)

    def __reduce__(self) -> tuple[Any, ...]:
        return follow, (self.parameter,)

    @property
    def parameter(self) -> Any:
        return self._parameter()

    def forget(self) -> None:
        """Drop what is known of earlier backward passes, whose sum has been cleared."""
        self.scale = 1.0
        self.passes: list[BackwardPass] = []
        """The passes that have added to it since it was last cleared or stepped on."""
        self.norm: torch.Tensor | None = None
        """Its unscaled norm as a scaled pass left it, which shows an edit and an overflow."""
        self._left: Stamp | None = None
        self.was_edited = False
        self.is_mixed = False
        """Whether `loss.backward()` has added to it while it carried a scale."""
        self.is_stepped = False

    def keep_wide(self) -> None:
        """Keep the gradient in float32 from now on, if the parameter is 16-bit."""
        parameter = self.parameter
        if is_narrow(parameter.dtype):
            if self._wide is None or (parameter.grad is not None and self._is_narrow()):
                set_gradient(parameter, None if parameter.grad is None else widen(parameter.grad))
            self._wide = self._wide or HiddenSum(parameter)

    def keep_narrow(self) -> None:
        """Give the gradient the parameter's dtype again, for an optimizer with no masters."""
        self._wide = None
        if (parameter := self.parameter) is not None and parameter.grad is not None:
            parameter.grad = parameter.grad.to(parameter.dtype)

    def rescale(self, scale: float) -> None:
        if scale != self.scale:
            self.note_edit()
            with torch.no_grad():
                for part in self._earlier():
                    part.mul_(scale / self.scale)
        self.scale = scale

    def note_edit(self) -> None:
        """Set `was_edited` if the sum has been written to in place since a scaled pass left it."""
        left, self._left, found = self._left, None, self.parameter.grad
        if left and self.scale != 1 and left.was_written(found) and self.norm is not None:
            # Zeros are right at any scale, and so is a gradient that was unscaled by hand.
            norm = norm_of(found)
            self.was_edited |= bool(norm) and not norm.isclose(self.norm, rtol=0.05, atol=0)

    def _measure(self) -> None:
        self.norm, self._left = (
            norm_of(self.parameter.grad) / self.scale,
            Stamp(self.parameter.grad),
        )

    def _is_narrow(self) -> bool:
        return is_narrow(self.parameter.grad.dtype)

    def _earlier(self) -> list[torch.Tensor]:
        """Return the tensors that hold the sum so far."""
        shown = self.parameter.grad
        return (self._wide and self._wide.parts()) or ([] if shown is None else [shown])

    def _before(self, term: torch.Tensor | None) -> torch.Tensor | None:
        """Prepare for a term to be added. `torch.autograd.grad` calls this too, and adds none."""
        if term is None:
            return None
        if _needs_reduction():
            _reduction().end_with_backward()
        earlier, running = self._earlier(), self._running()
        if not earlier or (not running and self.scale != 1 and not any(map(norm_of, earlier))):
            self.forget()
        elif self.is_stepped:
            self.passes, self.is_stepped = [], False
        if running:
            self.rescale(running.scale)
        if self._wide:
            self._wide.before_adding()
        # Autograd rounds it so, unless the parameter takes a gradient of any dtype.
        dtype = self.parameter.dtype
        return None if term.dtype == dtype else term.to(dtype).to(term.dtype)

    def _after(self, parameter: torch.Tensor) -> None:
        if parameter.grad is None:
            return
        self.added, self.norm, self._left = now(), None, None
        if (running := self._running()) is None:
            self.is_mixed |= self.scale != 1
        else:
            if not self.passes or self.passes[-1] is not running:
                self.passes.append(running)
            if running.poison is not None:
                _add_to_first_element(parameter.grad, running.poison)
        if self._wide:
            self._wide.after_adding()
        elif (
            parameter.grad.dtype != parameter.dtype and getattr(parameter, "grad_dtype", 0) is None
        ):
            self.keep_narrow()

    def _running(self) -> BackwardPass | None:
        if self.parameter.is_cpu or threading.get_ident() in _running:
            return _running.get(threading.get_ident())
        return next(reversed(_running.values()), None)  # An accelerator has a thread of its own.


@contextlib.contextmanager
def backward_pass(
    loss: torch.Tensor, scaler: LossScaler | None, own: Iterable[Gradient]
) -> Iterator[torch.Tensor]:
    """Yield the scaled loss, for the block to call `backward` on.

    A loss that is not finite may have finite gradients, so it puts a NaN in each. Whatever averages
    the gradients then carries that to every rank, and all of them skip the step.
    """
    total = widen(loss.detach()).sum()
    poison = None if total.is_cpu and total.isfinite() else total * 0
    running = BackwardPass(scaler.scale if scaler else 1.0, scaler, total, poison)
    for parameter in _parameters_of(loss) if running.scale != 1 else ():
        follow(parameter)  # A plain optimizer must not step on what this pass leaves there.
    for gradient in own:
        gradient.note_edit()
        gradient.rescale(running.scale)
    stamps = [(p, g, Stamp(p.grad)) for p, g in _all()] if is_distributed() else []
    reduction = _reduction() if _needs_reduction() else None
    thread, start = threading.get_ident(), now()
    _running[thread] = running
    try:
        yield widen(loss) * running.scale
    finally:
        _running.pop(thread, None)
        if reduction:
            reduction.end()
    for parameter, gradient, stamp in stamps:
        # DDP writes a gradient even for a parameter that only another rank has used.
        if gradient.added < start and not stamp.matches(parameter.grad):
            gradient.forget()
            gradient.scale, gradient.passes, gradient.added = running.scale, [running], now()
    for parameter, gradient in _all() if scaler else ():
        if gradient.added > start and gradient.passes and parameter.grad is not None:
            gradient._measure()


def take_edits() -> bool:
    """Return whether any gradient has been edited under a loss scale since this was last called.

    That includes the parameters of no optimizer: a clip of the whole model counts their norm too.
    """
    found = False
    for _, gradient in _all():
        if gradient._left and gradient._left.was_written(gradient.parameter.grad):
            gradient.note_edit()
        found, gradient.was_edited = found or gradient.was_edited, False
    return found


def norm_of(gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.detach()
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.linalg.vector_norm(widen(values))


def _parameters_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the parameters in a loss's graph. A reentrant checkpoint hides its own."""
    waiting = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if edges := node.next_functions:
            for child, _ in edges:
                if child is not None and child not in seen:
                    seen.add(child)
                    waiting.append(child)
        elif isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
            yield leaf


def _all() -> list[tuple[torch.Tensor, Gradient]]:
    """Return every followed parameter, and keep each alive while the list is."""
    return [(p, g) for g in list(_followed.values()) if (p := g.parameter) is not None]


def _needs_reduction() -> bool:
    return is_distributed() and not Reduction.is_under_way()


def _reduction() -> Reduction:
    return Reduction([g._wide for _, g in _all() if g._wide])


def _add_to_first_element(gradient: torch.Tensor, number: torch.Tensor) -> None:
    values = gradient._values() if gradient.is_sparse else gradient.detach()
    if values.numel():
        values[(0,) * values.ndim].add_(number.to(values.device))
