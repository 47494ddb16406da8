"""Show DDP 16-bit gradients while a backward pass runs, and keep their sum in float32.

DDP averages whatever is in `.grad`, and refuses another dtype than the parameter's. So in a
distributed job the float32 sum is put aside for the length of each pass:

- The part that only this rank has, as under `no_sync`, is shown rounded, with the new term in it.
- The part that DDP has averaged already is not shown, and is added afterwards.

So each term is rounded once, when it is sent. amp has no collective of its own, and needs no
process group.
"""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from amp.interop.torch.arrays import widen

_OWN_HOOKS = 1
"""The number of hooks that amp gives a parameter for after its gradient has been added."""


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Set `.grad` to a tensor that may be wider than the parameter."""
    if hasattr(parameter, "grad_dtype"):
        parameter.grad_dtype = None  # Once set, this no longer follows the parameter's dtype.
        parameter.grad = gradient
    else:  # before PyTorch 2.10
        parameter.grad = None if gradient is None else gradient.to(parameter.dtype)
        if gradient is not None:
            parameter.grad.data = gradient


class Stamp:
    """Tells whether a tensor, or None, is still the same object and has not been written to."""

    def __init__(self, x: torch.Tensor | None) -> None:
        self._tensor: Any = None if x is None else weakref.ref(x)
        self._version: int = 0 if x is None else x._version

    def matches(self, x: torch.Tensor | None) -> bool:
        if x is None or self._tensor is None:
            return x is self._tensor
        return x is self._tensor() and x._version == self._version

    def was_written(self, x: Any) -> bool:
        """Whether `x` is the same tensor, and has been written to in place."""
        return x is not None and self._tensor and x is self._tensor() and not self.matches(x)


class HiddenSum:
    """Keeps one 16-bit parameter's `.grad` in float32, except between `hide` and `show`."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter: Any = weakref.ref(parameter)
        self._common: torch.Tensor | None = None
        """The part of the sum that DDP has averaged. Between passes it is None if that is all."""
        self._local: torch.Tensor | None = None
        """The rest of the sum, during a pass."""
        self._untouched: torch.Tensor | None = None
        """The whole sum as it was hidden, until a term arrives."""
        self._is_hidden = self._is_all_common = False
        self._left = Stamp(None)
        """What amp last left in `.grad`."""

    def parts(self) -> list[torch.Tensor]:
        """Return the tensors that the sum is hidden in."""
        return [x for x in (self._common, self._local) if x is not None and self._is_hidden]

    def hide(self) -> None:
        parameter = self._parameter()
        total = None if parameter.grad is None else widen(parameter.grad)
        if total is None or not self._left.matches(total):
            self._common, self._local = None, total
        elif self._is_all_common:
            self._common, self._local = total, None
        else:
            self._local = total if self._common is None else total - self._common
        self._is_hidden, self._untouched = True, total
        self._leave(None if self._local is None else self._local.to(parameter.dtype))

    def before_adding(self) -> None:
        self._untouched = None
        if self._is_hidden and self._local is not None:
            self._leave(None)

    def after_adding(self) -> None:
        parameter = self._parameter()
        if not self._is_hidden:
            set_gradient(parameter, widen(parameter.grad))
        elif self._local is None:
            self._leave(parameter.grad.to(parameter.dtype))
        else:
            self._leave(self._local.add_(parameter.grad).to(parameter.dtype))

    def show(self) -> None:
        parameter, common, local = self._parameter(), self._common, self._local
        total, self._untouched = self._untouched, None
        self._common, self._local, self._is_hidden = None, None, False
        if parameter is None:
            return
        was_written = not self._left.matches(parameter.grad)
        if local is None or was_written:
            local = None if parameter.grad is None else widen(parameter.grad)
        # A hook of the user's may write to `.grad` too, and that is no average.
        is_averaged = was_written and len(parameter._post_accumulate_grad_hooks) == _OWN_HOOKS
        self._is_all_common = is_averaged or local is None
        self._common = None if self._is_all_common else common
        if total is None or was_written:
            total = common if local is None else local if common is None else local.add_(common)
        self._leave(total)

    def _leave(self, gradient: torch.Tensor | None) -> None:
        set_gradient(self._parameter(), gradient)
        self._left = Stamp(self._parameter().grad)


class Reduction:
    """Hides some sums from when it is made until it ends, or until a failed pass drops it."""

    _latest: ClassVar[Any] = None

    def __init__(self, sums: Sequence[HiddenSum]) -> None:
        for each in sums:
            each.hide()
        self.end = Reduction._latest = weakref.finalize(self, _show, sums)

    @staticmethod
    def is_under_way() -> bool:
        return Reduction._latest is not None and Reduction._latest.alive

    def end_with_backward(self) -> None:
        """End when the running pass does. DDP writes its averages in a callback of the engine,
        so this waits for a second round of those."""
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: engine.queue_callback(self._end_unless_nested))

    def _end_unless_nested(self) -> None:
        if (node := torch._C._current_autograd_node()) is None:
            self.end()
            return

        # A reentrant checkpoint ran this pass, from a node of the one that DDP waits for.
        def go_on(*_: Any) -> None:
            handle.remove()
            self.end_with_backward()

        handle = node.register_hook(go_on)


def _show(sums: Sequence[HiddenSum]) -> None:
    for each in sums:
        each.show()
