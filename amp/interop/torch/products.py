"""Simulate the recipes below 16 bits in PyTorch: round both operands, and multiply in float32.

Eagerly on the CPU, amp's kernels do that. Elsewhere the rounding is made of PyTorch's own ops, so
that it runs on any device and can be compiled, at about ten passes over each operand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from amp import backends
from amp.base import rounding
from amp.base.formats import FLOAT32
from amp.base.recipes import Rounded
from amp.interop.torch.arrays import is_measurable, to_numpy
from amp.interop.torch.calls import TorchCall
from amp.interop.torch.casting import CASTABLE
from amp.primitives.scaled import scaled_matmul

Watcher = Callable[[Rounded, torch.Tensor, torch.Tensor], None]
"""A watcher is shown each product that is rounded, with its operands before that."""

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NAMES = {
    "addmm": ("input", "mat1", "mat2"),
    "bmm": ("input", "mat2"),
    "linear": ("input", "weight", "bias"),
    "matmul": ("input", "other"),
    "mm": ("input", "mat2"),
}
"""The names of each product's tensor parameters."""
_RANKS = {"addmm": 2, "bmm": 3, "mm": 2}


class Factors(NamedTuple):
    """Spells a call as `alpha * (left @ right) + beta * added`."""

    left: torch.Tensor
    right: torch.Tensor
    added: torch.Tensor | None = None
    alpha: float = 1
    beta: float = 1

    @property
    def weight(self) -> int | None:
        """The position of the operand of rank 2, or of the right one if both have it."""
        return 1 if self.right.ndim == 2 else 0 if self.left.ndim == 2 else None


def factors_of(call: TorchCall) -> Factors | None:
    """Return the factors of a product of dense floats, or None for any other call."""
    if call.op not in _NAMES or call.in_place:
        return None
    given = dict(zip(_NAMES[call.op], call.args, strict=False)) | call.kwargs
    tensors: list[Any] = [given.get(name) for name in _NAMES[call.op]]
    for x in call.operands():
        if x.dtype not in CASTABLE or x.layout != torch.strided or x.is_nested:
            return None
    if call.op in _RANKS and any(x.ndim != _RANKS[call.op] for x in tensors[-2:]):
        return None  # PyTorch will raise.
    if call.op == "linear":
        return Factors(tensors[0], tensors[1].t(), tensors[2])
    if call.op == "addmm":
        added, left, right = tensors
        return Factors(left, right, added, given.get("alpha", 1), given.get("beta", 1))
    is_reflected = getattr(call.function, "__name__", "") == "__rmatmul__"
    return Factors(*tensors[:: -1 if is_reflected else 1])


def simulate(
    factors: Factors, rounded: Rounded, dtype: torch.dtype, watch: Watcher | None
) -> torch.Tensor:
    """Cast the factors to `dtype`, multiply them as `rounded` says, and round the result once."""
    left, right = factors.left.to(dtype), factors.right.to(dtype)
    matrices = left if left.ndim > 1 else left[None], right if right.ndim > 1 else right[:, None]
    result = _ScaledMatmul.apply(*matrices, rounded, watch)
    result = result if left.ndim > 1 else result.squeeze(-2)
    result = result if right.ndim > 1 else result.squeeze(-1)
    result = result if factors.alpha == 1 else factors.alpha * result
    if factors.added is not None and factors.beta:
        result = result + factors.beta * factors.added.to(dtype).float()
    return result.to(dtype)


def _product(
    left: torch.Tensor, right: torch.Tensor, rounded: Rounded | None, watch: Watcher | None
) -> torch.Tensor:
    pair = rounded and rounded.operands
    if rounded and pair and watch:
        watch(rounded, left, right)
    if pair and _are_plain_arrays(left, right):
        operands, attrs = [to_numpy(left), to_numpy(right)], {"rounded": rounded}
        return torch.from_numpy(backends.current().run(scaled_matmul, operands, attrs, FLOAT32))
    with torch.autocast(left.device.type, enabled=False):
        left, right = left.float(), right.float()
        if not pair:
            return left @ right
        return rounding.round_to(torch, left, pair[0]) @ rounding.round_to(
            torch, right, pair[1], -2
        )


def _are_plain_arrays(*operands: torch.Tensor) -> bool:
    """Return whether amp's kernels can read the tensors, and no tracer would miss what they do."""
    if torch.compiler.is_compiling():
        return False
    return all(type(x) in _PLAIN and x.is_cpu and is_measurable(x) for x in operands)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, -2)


class _ScaledMatmul(torch.autograd.Function):
    """Gives the float32 sums. Each product of the gradient rounds the unrounded operands afresh."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: torch.Tensor, y: torch.Tensor, rounded: Rounded, watch: Watcher | None
    ) -> torch.Tensor:
        return _product(x, y, rounded, watch)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        x, y, context.rounded, context.watch = inputs
        context.save_for_backward(x, y)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, g: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, y), (of_x, of_y) = context.saved_tensors, context.rounded.gradients
        dx = dy = None
        # A weight that the batch shares gets its gradient from one product.
        if context.needs_input_grad[0]:
            pair = (_rows(g.mT).mT, _rows(y.mT)) if x.ndim == 2 < g.ndim else (g, y.mT)
            dx = _product(*pair, of_x, context.watch).sum_to_size(x.shape).to(x.dtype)
        if context.needs_input_grad[1]:
            pair = (_rows(x).mT, _rows(g)) if y.ndim == 2 else (x.mT, g)
            dy = _product(*pair, of_y, context.watch).sum_to_size(y.shape).to(y.dtype)
        return dx, dy, None, None
