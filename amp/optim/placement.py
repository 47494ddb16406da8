"""Pick the optimizer's kernels by the device that its arrays are on."""

import contextlib
from collections.abc import Iterator, Sequence

from amp import backends
from amp.backends.updates import MultiTensor
from amp.base.devices import Device, common_device, device_of
from amp.base.errors import DeviceError
from amp.base.formats import Array


@contextlib.contextmanager
def kernels_for(arrays: Sequence[Array]) -> Iterator[MultiTensor]:
    """Yield the `multi_tensor` kernels for these arrays, with their GPU made current."""
    with common_device(arrays) or contextlib.nullcontext():
        yield backends.of(arrays).multi_tensor


def check_on(device: Device, x: Array, what: str, others: str) -> None:
    """Raise `DeviceError` unless `x` is on `device`, or is a scalar on the host."""
    if (found := device_of(x)) != device and (x.ndim or found is not None):
        raise DeviceError(
            f"{what} is on {_name(found)}, but {others} are on {_name(device)}. "
            "Move it with `cupy.asarray` or `.get()`."
        )


def _name(device: Device) -> str:
    return "the host" if device is None else f"GPU {device.id}"
