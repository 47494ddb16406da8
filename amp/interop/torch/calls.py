"""Describe a call of a PyTorch function: its listed name, its tensors and its source line."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from amp.base.sites import Site, is_library

_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_CHECKPOINT_FILE = os.path.join(_TORCH_FOLDER, "utils", "checkpoint.py")
_ARITHMETIC = ("add", "floordiv", "matmul", "mod", "mul", "pow", "sub", "truediv")
_SPELLINGS = {
    "absolute": "abs",
    "arccos": "acos",
    "arcsin": "asin",
    "arctan": "atan",
    "arctan2": "atan2",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "expit": "sigmoid",
    "floordiv": "floor_divide",
    "idiv": "div",
    "mod": "remainder",
    "multiply": "mul",
    "negative": "neg",
    "rdiv": "reciprocal",  # `c / x` is `x.reciprocal() * c`
    "rtruediv": "reciprocal",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
}


@dataclass(slots=True)
class TorchCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def op(self) -> str:
        """The listed name, which a function shares with its method, operator and in-place form."""
        return parse_name(self.function)[0]

    @property
    def in_place(self) -> bool:
        """Whether the call writes to an operand, whose dtype no policy can then change."""
        by_name = parse_name(self.function)[1]
        return by_name or bool(self.kwargs.get("inplace")) or self.kwargs.get("out") is not None

    def operands(self) -> list[torch.Tensor]:
        return list(tensors_in((*self.args, *self.kwargs.values())))

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "TorchCall":
        """Return the call with each of its `operands` changed, in their order."""
        args = map_tensors(change, self.args)
        kwargs = {name: map_tensors(change, x) for name, x in self.kwargs.items()}
        return TorchCall(self.function, args, kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def tensors_in(x: Any) -> Iterator[torch.Tensor]:
    if isinstance(x, torch.Tensor):
        yield x
    elif isinstance(x, tuple | list):
        for item in x:
            yield from tensors_in(item)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return change(x)
    if not isinstance(x, tuple | list) or isinstance(x, torch.Size):
        return x
    items = [map_tensors(change, item) for item in x]
    return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)


def is_pytorch(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER)


def site_below(top: FrameType | None) -> Site | None:
    """Return the innermost line outside PyTorch and amp, among the frames that `top` called."""
    for frame in _frames_below(top):
        file = frame.f_code.co_filename
        if not (is_pytorch(file) or is_library(file)):
            return Site(frame.f_code, frame.f_lasti)
    return None


def is_checkpointed_below(top: FrameType) -> bool:
    """Return whether `torch.utils.checkpoint` is on the stack between `top` and the caller."""
    return any(frame.f_code.co_filename == _CHECKPOINT_FILE for frame in _frames_below(top))


def _frames_below(top: FrameType | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not top:
        yield frame
        frame = frame.f_back


def parse_name(function: Any) -> tuple[str, bool]:
    """Return the op that a function's name stands for, and whether it works in place."""
    return _parsed(getattr(function, "__name__", ""))


# This is all that `torch.compiler.assume_constant_result` does, after seconds of imports.
vars(parse_name)["_dynamo_marked_constant"] = True


@functools.cache
def _parsed(name: str) -> tuple[str, bool]:
    name = name.partition(".")[0]  # an overload, as in aten.mm.default
    op, in_place = name.strip("_"), name.endswith("_") and not name.endswith("__")
    for prefix in ("fft_", "linalg_", "special_"):
        op = op.removeprefix(prefix)
    op = op.removesuffix("_with_indices")
    if op[1:] in _ARITHMETIC and op[0] in "ir" and op not in _SPELLINGS:
        op, in_place = op[1:], op[0] == "i"
    return _SPELLINGS.get(op, op), in_place or name in ("__idiv__", "__setitem__")
