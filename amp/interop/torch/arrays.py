"""Between tensors and NumPy arrays, bfloat16 included."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from amp.base.containers import parts
from amp.base.formats import BFLOAT16, FLOAT16

FORMATS = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

_IN_NUMPY = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(*FORMATS, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


def is_measurable(x: torch.Tensor) -> bool:
    """Whether it has plain memory to read, unlike a sparse tensor or one inside `torch.vmap`."""
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_meta)
    return (
        is_dense and x.dtype in _IN_NUMPY and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    )


def to_numpy(x: torch.Tensor) -> np.ndarray:
    """On the CPU it shares the tensor's memory."""
    if x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return x.numpy(force=True)


def from_numpy(x: np.ndarray) -> torch.Tensor:
    """A copy. float64, which is NumPy's default, becomes float32, which is PyTorch's."""
    if x.dtype == BFLOAT16:
        return torch.from_numpy(x.view(np.int16).copy()).view(torch.bfloat16)
    dtype = x.dtype.newbyteorder("=")
    return torch.from_numpy(x.astype(np.float32 if dtype == np.float64 else dtype))


def named_numbers(x: Any, name: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in any container, by their dotted paths. Arrays become tensors."""
    if isinstance(x, torch.Tensor | float | int):
        yield name, x
    elif isinstance(x, np.ndarray | np.generic):
        if x.dtype.kind in "biufc" or x.dtype == BFLOAT16:
            yield name, from_numpy(np.asarray(x))
    elif isinstance(x, torch.distributions.Distribution):
        yield from named_numbers(vars(x), name, above)
    elif id(x) not in above:
        for key, part in parts(x):
            yield from named_numbers(part, f"{name}.{key}", (*above, id(x)))
