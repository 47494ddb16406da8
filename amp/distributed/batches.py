"""Cut a call's positional arguments into micro-batches."""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from amp.base import trees
from amp.base.devices import on_device
from amp.tracing.mirror import copy_with


class MicroBatch(NamedTuple):
    args: tuple[Any, ...]
    share: float
    """The fraction of the batch's rows that it holds, which is its weight in the mean loss."""


def rows_of(args: tuple[Any, ...]) -> int | None:
    """Return the common length of the arrays in `args`, or None if there is no array."""
    lengths = sorted({len(x) for x in trees.flatten(args)[0] if _has_rows(x)})
    if len(lengths) > 1:
        raise ValueError(
            "a pipeline cuts each positional array along its first axis, but these have "
            f"{lengths[0]} and {lengths[1]} rows. Pass by keyword what is not to be cut."
        )
    if lengths == [0]:
        raise ValueError("the batch has no rows")
    return lengths[0] if lengths else None


def cut(args: tuple[Any, ...], rows_by_stage: Sequence[int | None], most: int) -> list[MicroBatch]:
    """Cut `args` into at most `most` micro-batches of nearly equal size, none of them empty."""
    known = {rows for rows in rows_by_stage if rows is not None}
    if len(known) > 1:
        raise ValueError(f"the stages were given batches of different lengths: {rows_by_stage}")
    rows = known.pop() if known else most
    count = min(most, rows)
    edges = [rows * i // count for i in range(count + 1)]
    return [
        MicroBatch(copy_with(args, _has_rows, itemgetter(slice(start, end))), (end - start) / rows)
        for start, end in itertools.pairwise(edges)
    ]


def _has_rows(x: Any) -> bool:
    """Return whether `x` is an array to cut. Strings count too, to stay aligned with the batch."""
    return (isinstance(x, np.ndarray) or on_device(x)) and x.ndim > 0
