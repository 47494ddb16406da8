"""Copy an array from a GPU to the host, without waiting until the copy is read."""

import collections
import threading

import numpy as np

from amp.backends.cuda import driver
from amp.base.formats import Array

# Pinned memory that was dropped in mid-copy would be handed out again and then overwritten.
_in_flight: collections.deque["Download"] = collections.deque()
_lock = threading.Lock()


class Download:
    """A download copies the value that `x` has at this point of its device's current stream."""

    def __init__(self, x: Array) -> None:
        cuda = driver.cupy.cuda
        self._device = x.device
        with self._device:
            pinned = cuda.alloc_pinned_memory(max(x.nbytes, 1))
            self._value = np.frombuffer(pinned, x.dtype, x.size).reshape(x.shape)
            x.get(out=self._value, blocking=False)
            self._arrived = cuda.get_current_stream().record(cuda.Event(disable_timing=True))
        with _lock:
            while _in_flight and _in_flight[0].ready():
                _in_flight.popleft()
            _in_flight.append(self)

    def ready(self) -> bool:
        return bool(self._arrived.done)

    def get(self) -> np.ndarray:
        """Return the host array, after waiting for this copy but for nothing queued later."""
        if not self.ready():
            self._arrived.synchronize()
        return self._value.copy()

    def upload(self) -> Array:
        """Queue a copy back to the device, behind this one. The host does not wait."""
        with self._device:
            driver.cupy.cuda.get_current_stream().wait_event(self._arrived)
            # CuPy would read an array of no axes here and now, before it has arrived.
            return driver.cupy.asarray(self._value.reshape(-1)).reshape(self._value.shape)
