"""Define `Master`, the float32 copy of a 16-bit parameter that an optimizer steps."""

import copy
import weakref
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import _foreach_supported_types

from amp.base.sites import caller
from amp.interop.torch import gradients
from amp.interop.torch.arrays import is_narrow, widen
from amp.interop.torch.reduction import set_gradient

_masters: "weakref.WeakValueDictionary[int, Master]" = weakref.WeakValueDictionary()


def master_of(parameter: torch.Tensor, value: torch.Tensor | None = None) -> "Master":
    """Return a parameter's one master, which all the optimizers that train it share.

    A new master starts from `value`, or else from the parameter's own.
    """
    if (master := _masters.get(id(parameter))) is None:
        start = (parameter if value is None else value).detach()
        master = Master(start.to(parameter.device, torch.float32, copy=True), requires_grad=False)
        master.working, _masters[id(parameter)] = parameter, master
        master.note_agreement()
        gradients.follow(parameter).keep_wide()
        weakref.finalize(master, gradients.follow(parameter).keep_narrow).atexit = False
    return master


def in_model(weight: torch.Tensor) -> torch.Tensor:
    """Return the model's parameter for an entry of `param_groups`."""
    return weight.working if isinstance(weight, Master) else weight


class _SameKey(torch.Tensor):
    """Compares a master with its parameter by element, and is true when a dict or a list asks."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __bool__(self) -> bool:
        return True


class Master(torch.nn.Parameter):
    """Stands for a 16-bit parameter in `param_groups`.

    Its `grad`, `requires_grad` and hooks are those of the parameter. So a trainer that clips,
    clears or freezes through the optimizer acts on the model's own.
    """

    working: torch.Tensor
    """The parameter that the model reads."""

    def __hash__(self) -> int:
        return id(self.working)

    def __eq__(self, other: object) -> Any:
        """As a key, a master is its parameter, so `optimizer.state[parameter]` finds its state."""
        result = super().__eq__(other)
        return result.as_subclass(_SameKey) if other is self.working else result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Master":
        return master_of(copy.deepcopy(self.working, memo), self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return master_of, (self.working, self.detach())

    @property
    def grad(self) -> torch.Tensor | None:
        return self.working.grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        set_gradient(self.working, gradient)

    @property
    def requires_grad(self) -> bool:
        return self.working.requires_grad

    @requires_grad.setter
    def requires_grad(self, is_trained: bool) -> None:
        self.working.requires_grad = is_trained

    def requires_grad_(self, requires_grad: bool = True) -> "Master":
        self.requires_grad = requires_grad
        return self

    def register_hook(self, hook: Any) -> Any:
        return self.working.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.working.register_post_accumulate_grad_hook(hook)

    @property
    def data(self) -> torch.Tensor:
        """Unlike a tensor's own `data`, this counts its writes, so that they reach the model."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, widen(value))
        torch.autograd.graph.increment_version(self)

    @property
    def is_ahead(self) -> bool:
        """Whether it was written to since the model last got its value."""
        return self._version != self._agreed[0]

    @property
    def is_behind(self) -> bool:
        """Whether the parameter was written to since then, other than through `data`."""
        return self.working._version != self._agreed[1]

    def align_gradient(self) -> None:
        """Give the gradient this tensor's strides, which a fused optimizer takes for granted."""
        gradient = self.grad
        if gradient is not None and not gradient.is_sparse and gradient.stride() != self.stride():
            self.grad = torch.empty_like(self).copy_(gradient)

    def note_agreement(self) -> None:
        self._agreed = self._version, self.working._version

    @torch.no_grad()
    def write_model(self) -> None:
        self.working.copy_(self)
        self.note_agreement()

    @torch.no_grad()
    def follow_model(self) -> None:
        """Take any weights that were written to the parameter, as by loading or clamping."""
        working = self.working
        if self.is_ahead and not self.is_behind:
            return
        if self.is_ahead:
            caller().warn(
                "a weight was written both in the model and through the optimizer's param_groups "
                "since the last step. The model's values are kept.",
                RuntimeWarning,
            )
        if self.device != working.device:
            self.data = self.to(working.device)
        rounded = self.to(working.dtype)
        can_look = working.is_cpu and is_narrow(working.dtype)  # A GPU would have to wait.
        if not (can_look and _has_same_bits(rounded, working)):
            self.copy_(torch.where(rounded == working, self, working))
        self.note_agreement()


def _has_same_bits(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Compare 16-bit tensors as integers, which NumPy does several times as fast as PyTorch."""
    return np.array_equal(*(each.detach().view(torch.int16).numpy() for each in (x, y)))


# Optimizers take their multi-tensor kernels only for the types in this list.
_foreach_supported_types.append(Master)
