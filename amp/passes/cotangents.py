"""Sum the cotangents of each value during a backward pass.

A loop that reads or writes an array row by row must not pay for the whole array at each row. So
the cotangent of a small read is kept as a *patch*, a part with its index. Many patches are added
into one array in place, and that array is handed back from each write to the one before it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from amp.base.formats import Array, cotangent_dtype, widened
from amp.ir.graph import Value
from amp.passes.regions import is_small, locate
from amp.primitives import Primitive
from amp.primitives.accumulation import index_add
from amp.primitives.elementwise import add, cast
from amp.primitives.movement import Index, getitem, scatter_add

_FEW = 8
"""Up to this many patches are each padded with zeros, which the compiler fuses best."""


class Updater(Protocol):
    def __call__(
        self, op: Primitive, x: Array, y: Array, *arrays: Array, index: Index, donate: bool
    ) -> Array:
        """Run `setitem` or `index_add`. With `donate`, the result may take the memory of `x`."""


class Patch(NamedTuple):
    """A patch is a cotangent that is zero outside an index."""

    part: Array
    indices: tuple[Array, ...]
    at: Index
    step: Any


_NOTHING = (None, None, None, False)


class Cotangents:
    """This sums each value's cotangents in float32, and rounds the total once.

    The latest part is held back, so that the last addition can write the value's own dtype. A sum
    is *private* if nothing else holds its array, which may then be updated in place.
    """

    def __init__(self, emit_in: Callable[[Any, np.dtype], None], update: Updater) -> None:
        self._emit_in, self._update = emit_in, update
        self._sums: dict[Value, tuple[Array | None, Array, Any, bool]] = {}
        """The total so far, the latest part, that part's step, and whether the sum is private."""
        self.patched: dict[Value, tuple[list[Patch], int]] = {}
        """The patches that are not in the sum yet, and how many elements they have."""

    def add(self, value: Value, part: Array, step: Any, private: bool = False) -> None:
        total, latest, _, _ = self._sums.get(value, _NOTHING)
        if total is not None:
            self._emit_in(step, widened(value.dtype))
            latest = add(total, latest)
        self._sums[value] = (latest, part, step, private and latest is None)

    def add_patch(self, value: Value, patch: Patch) -> None:
        patches, size = self.patched.get(value) or ([], 0)
        patches.append(patch)
        self.patched[value] = patches, size + patch.part.size
        if size >= math.prod(value.shape):  # they would soon outweigh their sum
            self._apply_patches(value)

    def pass_patches(
        self, view: Value, source: Value, op: Primitive, attrs: Mapping[str, Any]
    ) -> bool:
        """If a view has nothing but small patches, give them to its source, and return True."""
        patches, size = self.patched[view]
        if view in self._sums or not is_small(size, math.prod(view.shape)):
            return False
        looks = ([(op, attrs), (getitem, {"index": patch.at})] for patch in patches)
        regions = [region for each in looks if (region := locate(source.shape, each))]
        if len(regions) < len(patches):
            return False
        del self.patched[view]
        for patch, region in zip(patches, regions, strict=True):
            self._emit_in(patch.step, patch.part.dtype)
            self.add_patch(source, Patch(region.arranged(patch.part), (), region.at, patch.step))
        return True

    def pop(self, value: Value) -> Array | None:
        """Remove and return a value's cotangent, in that value's dtype. None stands for zero."""
        if value in self.patched:
            self._apply_patches(value)
        if value not in self._sums:
            return None
        total, latest, step, _ = self._sums.pop(value)
        dtype = cotangent_dtype(value.dtype)
        if total is None and latest.dtype == dtype:
            return latest
        self._emit_in(step, dtype)
        return cast(latest) if total is None else add(total, latest)

    def pop_private(self, value: Value) -> Array | None:
        """Remove and return a value's cotangent if it is private. It is not rounded."""
        if value in self.patched:
            self._apply_patches(value)
        return self._sums.pop(value)[1] if self._sums.get(value, _NOTHING)[3] else None

    def _apply_patches(self, value: Value) -> None:
        patches, _ = self.patched.pop(value)
        total, latest, _, private = self._sums.get(value, _NOTHING)
        if len(patches) <= _FEW and not private:
            for part, indices, index, step in patches:
                self._emit_in(step, cotangent_dtype(value.dtype))
                self.add(value, scatter_add(part, *indices, index=index, to=value.shape), step)
            return
        for part, indices, index, step in patches:
            self._emit_in(step, widened(value.dtype))
            if latest is None:
                latest = scatter_add(part, *indices, index=index, to=value.shape)
                continue
            if total is not None:
                total, latest = None, add(total, latest)
            latest = self._update(index_add, latest, part, *indices, index=index, donate=private)
            private = True
        self._sums[value] = (None, latest, step, True)
