"""Find tied weights: the leaves of a tree that are the same array."""

import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from amp.base.devices import on_device
from amp.base.formats import is_inexact
from amp.tracing.term import is_plain_array


def places_of_floats(leaves: Sequence[Any], paths: Sequence[str]) -> list[list[int]]:
    """Return the positions among the leaves of each distinct float array."""
    places: dict[Any, list[int]] = {}
    for place, x in enumerate(leaves):
        if is_plain_array(x) and is_inexact(x.dtype):
            layout = (_footprint(x).ctypes.data if x.size else id(x), x.shape, x.strides, x.dtype)
            places.setdefault(layout, []).append(place)
    _check_disjoint([(_footprint(leaves[first]), paths[first]) for first, *_ in places.values()])
    return list(places.values())


def _footprint(x: Any) -> np.ndarray:
    """Return a NumPy array with the addresses of `x`. If `x` is on a GPU, it must not be read."""
    if not on_device(x):
        return x
    layout = {"shape": x.shape, "strides": x.strides, "typestr": f"|V{x.itemsize}", "version": 3}
    return np.asarray(
        SimpleNamespace(__array_interface__=layout | {"data": (x.data.ptr or 1, True)})
    )


def _check_disjoint(named: Sequence[tuple[Any, str]]) -> None:
    """Refuse overlapping views, such as a weight and its transpose, which copying would untie."""
    spans = [(*byte_bounds(x), x, path) for x, path in named]
    spans.sort(key=operator.itemgetter(0))
    for i, (_, end, x, path) in enumerate(spans):
        for j in range(i + 1, len(spans)):
            start, _, other, other_path = spans[j]
            if start >= end:
                break
            if np.shares_memory(x, other):
                raise ValueError(
                    f"the parameters {path!r} and {other_path!r} are different views of the same "
                    "memory. To tie them, keep one and take the view in the model; else copy one."
                )
