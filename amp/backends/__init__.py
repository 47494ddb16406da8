"""Choose the backend that computes ops. `protocol.Backend` says what each one provides."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from amp.backends import reference
from amp.backends.cache import BuildError
from amp.backends.protocol import Backend
from amp.base import devices
from amp.base.errors import unknown_name
from amp.base.formats import Array

_override: ContextVar[Backend | None] = ContextVar("backend", default=None)
_default: Backend | None = None
_first_warning = threading.Lock()


def current() -> Backend:
    """Return the backend for NumPy arrays. The first call may compile it."""
    return _override.get() or _default or _choose_default()


def of(arrays: Iterable[Array]) -> Backend:
    """Return the backend for these plain arrays: CUDA's if any is CuPy's, and else `current()`."""
    if "cupy" in sys.modules and devices.device_type() in map(type, arrays):
        return _cuda()
    return _override.get() or _default or _choose_default()


@contextlib.contextmanager
def use(name: str) -> Iterator[Backend]:
    """Run a block, in this thread, on the backend "reference" or "cpu"."""
    backend = _load("backend", name)
    token = _override.set(backend)
    try:
        yield backend
    finally:
        _override.reset(token)


@functools.cache
def _cuda() -> Backend:
    from amp.backends import cuda

    return cuda


def _load(what: str, name: str) -> Backend:
    if name == "reference":
        return reference
    if name != "cpu":
        raise unknown_name(what, name, ("reference", "cpu"))
    from amp.backends import cpu

    cpu.runtime.start()
    return cpu


def _choose_default() -> Backend:
    global _default
    if forced := os.environ.get("AMP_BACKEND"):
        _default = _load("AMP_BACKEND", forced)
        return _default
    try:
        _default = _load("backend", "cpu")
    except BuildError as error:
        _default = reference
        if _first_warning.acquire(blocking=False):
            message = (
                "amp is using its slow reference backend (AMP_BACKEND=reference chooses it "
                f"without this warning), because {error}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _default
