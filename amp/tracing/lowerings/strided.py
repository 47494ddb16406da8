"""Lower `x.flat` and `as_strided`, which address an array's elements by their place in memory."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.tracing.box import Origin
from amp.tracing.lowerings.dispatch import NoRule, array, lowers
from amp.tracing.tracer import Tracer


@lowers("flat")
class Flat:
    """This is `x.flat`: it reads and writes the elements of `x` by their index in C order."""

    def __init__(self, x: Array) -> None:
        self.base, self.index = x, 0

    @property
    def coords(self) -> tuple[int, ...]:
        shape = self.base.shape  # At the end it points one row past the last.
        return (
            tuple(map(int, np.unravel_index(self.index, (shape[0] + 1, *shape[1:]))))
            if shape
            else ()
        )

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def copy(self) -> Array:
        return self[:]

    def __getitem__(self, index: Any) -> Array:
        if _is_in_range(index, len(self)):
            return self.base[tuple(map(int, np.unravel_index(index % len(self), self.base.shape)))]
        return self.base.reshape(-1)[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        flat = index % len(self) if _is_in_range(index, len(self)) else np.arange(len(self))[index]
        if not isinstance(value, int | float):  # NumPy repeats the values as often as it needs.
            value = np.resize(array(value), np.shape(flat))
        x = self.base if self.base.ndim else self.base[None]
        x[np.unravel_index(flat, x.shape)] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.base, dtype).reshape(-1)


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: compare(self[:], other)


for _name in ("eq", "ge", "gt", "le", "lt", "ne"):
    setattr(Flat, f"__{_name}__", _comparison(getattr(operator, _name)))


def _is_in_range(index: Any, size: int) -> bool:
    return type(index) is int and -size <= index < size


class _Gather:
    """This is the `op` of a strided view. It is taken again after a write, and takes none."""

    def __call__(self, x: Tracer, *, elements: np.ndarray) -> Tracer:
        return x.reshape(-1)[elements]

    def __str__(self) -> str:
        return "as_strided"


def strided_view(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Array:
    """Do `as_strided` by a gather. The strides are in the bytes of the dtype that `x` reports."""
    shape, strides = x.shape if shape is None else shape, x.strides if strides is None else strides
    own, wanted = _offsets(x.shape, x.strides).reshape(-1), _offsets(shape, strides)
    is_reported = type(x) is Tracer and x.current_region.scope.policy is not None
    if is_reported and (own % 8).any() and not (np.array(strides) % 8).any():
        raise NoRule  # They may be written out for float64, which reports float32 under autocast.
    x = array(x)
    order = np.argsort(own)
    elements = order[np.searchsorted(own, wanted, sorter=order).clip(max=x.size - 1)]
    if not x.size or not np.array_equal(own[elements], wanted):  # It reaches outside `x`.
        raise NoRule
    gather: Any = _Gather()
    view = gather(x, elements=elements)
    view.origin = Origin(gather, x, (), {"elements": elements}, x.root, x.root._term)
    return view


def _offsets(shape: Any, strides: Any) -> np.ndarray:
    """Return the distance in bytes from the first element to each."""
    steps = np.ix_(*(np.arange(int(n)) * int(s) for n, s in zip(shape, strides, strict=True)))
    return np.asarray(sum(steps, np.int64(0)))
