"""The optimizer's kernels. Each takes a table of arrays, so its cost per array is nanoseconds."""

from collections.abc import Iterable, Sequence
from ctypes import c_int, c_int64, c_void_p

import numpy as np

from amp.backends.cpu.runtime import FORMATS, Library, including
from amp.backends.updates import Coefficients, Method, Weights

_GRAIN = 1 << 16
"""Elements in a task. It is fixed, so that sums do not depend on the number of threads."""

_library = Library(
    "multi_tensor",
    including("cpu/multi_tensor.cpp"),
    amp_squared_norms=(None, c_void_p, c_int64, c_void_p),
    amp_update=(None, c_int, c_void_p, c_void_p, c_void_p, c_int64),
)


class _Struct:
    """A C struct of integers and pointers to columns, which it keeps alive."""

    def __init__(self, *fields: int | np.ndarray) -> None:
        self._fields = fields
        self._words = np.array(
            [x if isinstance(x, int) else x.ctypes.data for x in fields], np.intp
        )
        self._as_parameter_ = c_void_p(self._words.ctypes.data)


def squared_norms(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """As `reference.squared_norms`."""
    starts = _starts(arrays)
    partial = np.zeros(len(arrays) + starts[-1] // _GRAIN + 1)
    _library.amp_squared_norms(_table(arrays, starts), _GRAIN, partial.ctypes.data)
    return np.add.reduceat(partial, np.arange(len(arrays)) + starts[:-1] // _GRAIN)


def update(
    method: Method, coefficients: Coefficients, grads: Sequence[np.ndarray], weights: Weights
) -> None:
    """As `reference.update`."""
    scalars = np.array(coefficients, np.float32)
    moments: list[np.ndarray | int] = [*map(_objects, weights.moments), 0, 0]
    state = _Struct(
        _formats(weights.working),
        _objects(weights.working),
        _objects(weights.masters),
        *moments[:2],
    )
    _library.amp_update(method, scalars.ctypes.data, _table(grads, _starts(grads)), state, _GRAIN)


def _table(arrays: Sequence[np.ndarray], starts: np.ndarray) -> _Struct:
    return _Struct(len(arrays), starts, _formats(arrays), _objects(arrays))


def _starts(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return _column([0, *[x.size for x in arrays]]).cumsum()


def _formats(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return _column([FORMATS[x.dtype] for x in arrays])


def _objects(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The addresses of the array objects. Asking each for its data would take a microsecond."""
    return np.fromiter(map(id, arrays), np.uintp, len(arrays))


def _column(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)
