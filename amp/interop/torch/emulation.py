"""Emulate 16-bit kernels for the audit: widen, compute in float32, and round once.

Tensors really have the dtypes that autocast gives them, so promotion, `finfo` and branches on a
dtype are PyTorch's own. Only the products are replaced, since on most processors its float16 matmul
is far slower than its float32 one.
"""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from amp.interop.torch.arrays import is_narrow, widen
from amp.interop.torch.calls import TorchCall, map_tensors, tensors_in

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_MATMULS = {"bmm": 0, "dot": 0, "mm": 0, "mv": 0, "addbmm": 1, "addmm": 1, "addmv": 1, "baddbmm": 1}
"""Maps each aten matmul to the position of its left factor."""
_PRODUCTS = {*_MATMULS, "convolution", "convolution_backward", _ATTENTION, f"{_ATTENTION}_backward"}
_DRAWS = {"normal", "normal_", "rand", "rand_like", "randn", "randn_like", "uniform_"}
"""From one seed, these give other numbers in 16 bits than in float32."""


class Emulation(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        """The FLOPs of all matmuls and convolutions so far."""
        self.has_drawn = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, function: Any, classes: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, call = function.overloadpacket.__name__, TorchCall(function, args, kwargs or {})
        is_replaced = name in _DRAWS or (name in _PRODUCTS and args[0].is_cpu)
        result = _rounded_once(name, call) if is_replaced else call.run()
        self.has_drawn |= name in _DRAWS
        self.flops += _flops(name, args, result)
        return result


def _rounded_once(name: str, call: TorchCall) -> Any:
    dtype = call.kwargs.get("dtype") or next((x.dtype for x in call.operands()), None)
    if not is_narrow(dtype) or "out" in call.kwargs:
        return call.run()
    if not name.startswith(_ATTENTION) and any(x.dtype != dtype for x in call.operands()):
        return call.run()  # PyTorch refuses mixed operands, and widening them would hide that.
    wide = call.mapped(widen)
    if "dtype" in wide.kwargs:
        wide.kwargs["dtype"] = torch.float32
    result = wide.run()
    if name.endswith("_"):
        return call.args[0].copy_(result)
    if name == _ATTENTION:  # its logsumexp is float32 in every format
        return result[0].to(dtype), result[1]
    return map_tensors(lambda x: x.to(dtype), result)


def _flops(name: str, args: tuple[Any, ...], result: Any) -> float:
    """Return the FLOPs of an aten matmul, convolution or attention, and 0 for any other op."""
    if name in _MATMULS:
        left, right = args[_MATMULS[name]], args[_MATMULS[name] + 1]
        return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
    if name == "convolution":
        x, weight, transposed = args[0], args[1], args[6]
        return 2 * (x if transposed else result).numel() * math.prod(weight.shape[1:])
    if name.startswith("_scaled_dot_product") and not name.endswith("backward"):
        return 2 * (args[0].numel() + next(tensors_in(result)).numel()) * args[1].shape[-2]
    return 0
