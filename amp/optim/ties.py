"""Which leaves of a tree are one array."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from amp.ir.formats import is_float, is_inexact
from amp.tracing.term import is_plain_array


def places_of_floats(leaves: Sequence[Any], paths: Sequence[str]) -> list[list[int]]:
    """For each distinct float array, its positions among the leaves."""
    places: dict[Any, list[int]] = {}
    for place, (x, path) in enumerate(zip(leaves, paths, strict=True)):
        if is_plain_array(x) and is_inexact(x.dtype):
            if not is_float(x.dtype):
                raise TypeError(
                    f"the parameter {path!r} is {x.dtype}; only real floats can be trained"
                )
            layout = (x.ctypes.data if x.size else id(x), x.shape, x.strides, x.dtype)
            places.setdefault(layout, []).append(place)
    _check_disjoint([(leaves[first], paths[first]) for first, *_ in places.values()])
    return list(places.values())


def _check_disjoint(named: Sequence[tuple[Any, str]]) -> None:
    """Copying a weight and its transpose apart would untie them in silence."""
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
