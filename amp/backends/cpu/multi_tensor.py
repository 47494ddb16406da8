"""Call the optimizer's C++ kernels. `updates.MultiTensor` has their contracts.

Each takes a table of arrays, so its cost per array is nanoseconds.
"""

from array import array
from collections.abc import Iterable
from ctypes import c_bool, c_float, c_int, c_void_p

import numpy as np

from amp.backends.cpu.runtime import Library, empty, including
from amp.backends.reference import planning
from amp.backends.reference.multi_tensor import (  # noqa: F401
    allocate,
    conform,
    download,
    fetch,
    update_scaling,
    upload,
    zero_if,
)
from amp.backends.updates import PLAN_BYTES, Arrays, Method, Scaling, Settings, Weights
from amp.base.formats import FLOAT32, FORMATS, Array

_GRAIN = 1 << 16
"""A task has this many elements whatever the number of threads, so sums do not depend on that."""

_library = Library(
    "multi_tensor",
    including("cpu/multi_tensor.cpp"),
    amp_squared_norms=(None, c_void_p, c_void_p),
    amp_accumulate=(None, c_void_p, c_void_p, c_float, c_bool),
    amp_trust_norms=(None, *[c_void_p] * 4),
    amp_update=(None, c_int, *[c_void_p] * 4),
    amp_assign_values=(None, c_void_p, c_void_p),
    amp_read_values=(None, c_void_p, c_void_p),
)


class _HostTable:
    """This is the `Table` of kernels/cpu/multi_tensor.cpp. It keeps its columns alive."""

    def __init__(self, arrays: Arrays) -> None:
        self._starts = _column([0, *[x.size for x in arrays]]).cumsum()
        formats = _column([FORMATS[x.dtype].code for x in arrays])
        self._columns = (self._starts, formats, _objects(arrays))
        self._words = np.array([len(arrays), _GRAIN, *map(_address, self._columns)], np.intp)
        self._as_parameter_ = c_void_p(_address(self._words))

    def partial_sums(self, *shape: int) -> np.ndarray:
        return np.zeros((len(self._starts) + self._starts[-1] // _GRAIN, *shape))

    def by_array(self, partial: np.ndarray) -> np.ndarray:
        starts = self._starts[:-1]
        return np.add.reduceat(partial, np.arange(len(starts)) + starts // _GRAIN)


def squared_norms(arrays: Arrays) -> np.ndarray:
    table = _HostTable(arrays)
    partial = table.partial_sums()
    _library.amp_squared_norms(table, _address(partial))
    return table.by_array(partial)


def accumulate(
    sums: Arrays, arrays: Arrays, factor: float, scale: Array = None, *, first: bool
) -> None:
    factor = factor if scale is None else factor / float(scale)
    targets = _objects(sums)
    _library.amp_accumulate(_HostTable(arrays), _address(targets), factor, first)


def unscale(grads: Arrays, scale: Array) -> tuple[list[np.ndarray], bool]:
    unscaled = [empty(g.shape, FLOAT32) for g in grads]
    accumulate(unscaled, grads, 1.0, scale, first=True)
    return unscaled, not np.isfinite(squared_norms(unscaled)).all()


def decide(
    settings: Settings, scaling: Scaling, counters: np.ndarray, squares: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """Decide as the reference does, and return its plan as the bytes of an `amp::UpdatePlan`."""
    plan, verdict = planning.decide(settings, scaling, counters, squares)
    if plan is None:
        return bytes(PLAN_BYTES), verdict
    floats, integers = plan[:-3], (plan.closes, plan.always_adapt, plan.key, True)
    return bytes(array("f", floats)) + bytes(array("I", integers)), verdict


def trust_norms(plan: bytes, grads: Arrays, weights: Weights) -> np.ndarray:
    table = _HostTable(grads)
    partial = table.partial_sums(2)
    _library.amp_trust_norms(plan, table, _rows(weights), _address(partial))
    return table.by_array(partial)


def update(
    method: Method, plan: bytes, grads: Arrays, weights: Weights, squares: Array = None
) -> None:
    norms = None if squares is None else _address(squares)
    _library.amp_update(method, plan, _HostTable(grads), _rows(weights), norms)


def assign(weights: Weights, values: Arrays) -> None:
    _library.amp_assign_values(_HostTable(values), _rows(weights))


def values(weights: Weights) -> list[np.ndarray]:
    found = [np.empty(x.shape, FLOAT32) for x in weights.working]
    _library.amp_read_values(_HostTable(found), _rows(weights))
    return found


def _rows(weights: Weights) -> int:
    return _address(weights.packed(_address, upload))


def _address(x: np.ndarray) -> int:
    return x.ctypes.data


def _objects(arrays: Arrays) -> np.ndarray:
    """Return the array objects' addresses. Asking each for its data would take a microsecond."""
    return np.fromiter(map(id, arrays), np.uintp, len(arrays))


def _column(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)
