"""Where a plain array lives: on the host, as NumPy's, or on a GPU, as CuPy's.

Nothing here imports CuPy. Whoever has one of its arrays has imported it already.
"""

import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from amp.base.errors import DeviceError
from amp.base.formats import Array

Device: TypeAlias = Any
"""A `cupy.cuda.Device`, or None for the host."""


def device_type() -> Any:
    """`cupy.ndarray`, or None if CuPy has not been imported."""
    return getattr(sys.modules.get("cupy"), "ndarray", None)


def on_device(x: object) -> bool:
    """Whether `x` is a CuPy array. A tracer is not, whatever it stands for."""
    return type(x) is device_type()


def is_array(x: object) -> bool:
    """Whether `x` is a NumPy or CuPy array, or a tracer of one."""
    return isinstance(x, (np.ndarray, device_type() or ()))


def array_module(x: object) -> Any:
    """`cupy` or `numpy`, whichever makes arrays like `x`."""
    return sys.modules["cupy"] if on_device(x) else np


def device_of(x: Array) -> Device:
    return x.device if on_device(x) else None


def common_device(arrays: Iterable[Array]) -> Device:
    """The GPU that all the CuPy arrays among `arrays` are on, or None if there are none."""
    kind = device_type()
    found: Array = None
    for x in arrays:
        if type(x) is kind:
            if found is None:
                found = x
            elif x.data.device_id != found.data.device_id:
                raise DeviceError(
                    f"arrays are on different devices, GPU {found.data.device_id} and GPU "
                    f"{x.data.device_id}. Move one with `with other.device: x = cupy.asarray(x)`."
                )
    return None if found is None else found.device


def may_share_memory(x: Array, y: Array) -> bool:
    """Whether their spans of memory overlap."""
    if type(x) is type(y) is np.ndarray:
        return np.may_share_memory(x, y)
    return on_device(x) == on_device(y) and np.may_share_memory(x, y)


def phantom(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """A host array with these strides in elements, to ask NumPy about. It must not be read."""
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)


def empty(shape: tuple[int, ...], dtype: Any, device: Device) -> Array:
    if device is None:
        return np.empty(shape, dtype)
    with device:
        return sys.modules["cupy"].empty(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: Any, device: Device) -> Array:
    if device is None:
        return np.zeros(shape, dtype)
    with device:
        return sys.modules["cupy"].zeros(shape, dtype)


def to_device(x: Array, device: Device) -> Array:
    """`x` on `device`; itself if it is there. An upload is queued, and a download waits."""
    if device is None:
        return to_host(x)
    with device:
        return sys.modules["cupy"].asarray(x)


def to_host(x: Array) -> Array:
    """`x`, or a NumPy copy of it if it is on a GPU, for which this waits."""
    return x.get() if on_device(x) else x
