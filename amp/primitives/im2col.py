"""Compute convolutions as unfold and matmul, a tile at a time, so that scratch memory is bounded.

Channels come last in memory, which makes the unfold copy long runs. Results are left that way,
and elementwise ops keep the layout, so a stack of convolutions transposes only its first input.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amp.base.formats import Array, widened
from amp.primitives.shapes import Shape
from amp.primitives.windows import Window, overlap_add, windows

TILE_BYTES = 4 << 20

_FEW_CHANNELS = 8

Tile = tuple[slice, ...]
Binary = Callable[[Array, Array, np.dtype], Array]
"""Computes with two arrays, and rounds the result to a dtype."""


class Geometry(NamedTuple):
    """Place `o` reads the input at `o * stride + k * dilation - before`, or zero outside it."""

    stride: Shape
    dilation: Shape
    before: Shape
    groups: int


@dataclass(frozen=True)
class Convolver:
    """A convolver runs the convolutions with these array functions, NumPy's by default."""

    empty: Callable[[Shape, np.dtype], Array] = np.empty
    assign: Callable[[Array, Array], object] = lambda target, x: target.__setitem__(..., x)
    add: Binary = lambda x, y, dtype: (x + y).astype(dtype, copy=False)
    matmul: Binary = lambda x, y, dtype: (x @ y).astype(dtype, copy=False)
    matmul_flattened: Callable[[Array, int, Array, np.dtype], Array] | None = None
    """This multiplies patches where they lie, given how many of their axes are the rows.

    Without it, or if it returns None, they are first copied into a matrix.
    """
    tile_factor: int = 1
    """How many times `TILE_BYTES` a tile may take."""

    def conv(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        geometry: Geometry,
        to: Shape,
        dtype: Array = None,
    ) -> np.ndarray:
        out = self.empty((len(x), *to, len(weight)), dtype or np.result_type(x, weight, bias))
        self._correlate(_channels_last(x), _grouped(weight, geometry), bias, geometry, out)
        return np.moveaxis(out, -1, 1)

    def conv_transpose(
        self,
        y: Array,
        weight: Array,
        bias: Array,
        geometry: Geometry,
        to: Shape,
        dtype: Array = None,
    ) -> np.ndarray:
        """Run one `conv` for each phase, since places equal modulo the stride use the same taps."""
        channels = weight.shape[1] * geometry.groups
        out = self.empty((len(y), *to, channels), dtype or np.result_type(y, weight, bias))
        if weight.shape[1] < _FEW_CHANNELS and len(weight) > 1:
            self._spread(_channels_last(y), _grouped(weight, geometry), bias, geometry, out)
            return np.moveaxis(out, -1, 1)
        flipped = _grouped(weight, geometry).swapaxes(1, 2)
        axes = zip(weight.shape[2:], *geometry[:3], strict=True)
        for phase in itertools.product(*itertools.starmap(_phases, axes)):
            places, taps, dilation, before = zip(*phase, strict=True)
            part, kernel = out[:, *places], flipped[:, :, :, *taps]
            if kernel.size:
                dense = Geometry((1,) * len(to), dilation, before, geometry.groups)
                self._correlate(_channels_last(y), kernel, bias, dense, part)
            else:
                self.assign(part, bias)
        return np.moveaxis(out, -1, 1)

    def conv_weight(
        self, x: Array, y: Array, geometry: Geometry, to: Shape, dtype: Array = None
    ) -> np.ndarray:
        dtype, groups = dtype or np.result_type(x, y), geometry.groups
        inputs, outputs = x.shape[1] // groups, y.shape[1] // groups
        y, wide = _channels_last(y), widened(dtype)
        total = None
        for tile, patches in self._unfold(_channels_last(x), to, geometry, y.shape):
            rows = self._packed(y[tile]).reshape(-1, groups, outputs).swapaxes(0, 1)
            part = self._multiply(patches, rows, wide, transposed=True)
            total = part if total is None else self.add(total, part, wide)
        out = self.empty((groups * outputs, inputs, *to), dtype)
        target = np.moveaxis(_grouped(out, geometry), (1, 2), (-1, -2))
        self.assign(target, 0 if total is None else total.reshape(target.shape))
        return out

    def _correlate(
        self, x: np.ndarray, kernel: np.ndarray, bias: Array, geometry: Geometry, out: np.ndarray
    ) -> None:
        """Fill `out`, for a `kernel` of (groups, outputs, inputs, *taps)."""
        groups, outputs, inputs, *taps = kernel.shape
        matrix = self._packed(np.moveaxis(kernel, 2, -1))
        matrix = matrix.reshape(groups, outputs, math.prod(taps) * inputs).mT
        has_bias = np.ndim(bias) > 0
        for tile, patches in self._unfold(x, taps, geometry, out.shape):
            product = self._multiply(patches, matrix, widened(out.dtype) if has_bias else out.dtype)
            if has_bias:
                product = self.add(product, bias.reshape(groups, 1, outputs), out.dtype)
            target = out[tile].reshape(*out[tile].shape[:-1], groups, outputs)
            self.assign(target, product.swapaxes(0, 1).reshape(target.shape))

    def _spread(
        self, y: np.ndarray, kernel: np.ndarray, bias: Array, geometry: Geometry, out: np.ndarray
    ) -> None:
        """Multiply first, and add each tap's plane into place: an unfold would dwarf the result."""
        groups, outputs, _, *taps = kernel.shape
        along = tuple(map(Window, itertools.count(2), taps, geometry.stride, geometry.dilation))
        matrix, wide = self._packed(kernel).reshape(groups, outputs, -1).mT, widened(out.dtype)
        total = self.empty((out.shape[-1], *out.shape[:-1]), wide)
        self.assign(total, 0)
        room = self.tile_factor * TILE_BYTES // (groups * matrix.shape[1] * wide.itemsize)
        for tile in _tiles(y.shape[:-1], room):
            places = y[tile].shape[:-1]
            rows = self._packed(y[tile]).reshape(-1, groups, outputs).transpose(1, 2, 0)
            planes = self.matmul(matrix, rows, wide).reshape(len(total), *taps, *places)
            planes = np.moveaxis(planes, range(1, 1 + len(taps)), range(-len(taps), 0))
            spans = _spans(tile, along, geometry)
            shape = (len(total), places[0], *(stop - start for start, stop in spans))
            target = total[:, tile[0], *(slice(max(a, 0), max(b, 0)) for a, b in spans)]
            block = overlap_add(planes, along=along, to=shape)
            corner = block[:, :, *(slice(max(-start, 0), None) for start, _ in spans)]
            target += corner[*map(slice, target.shape)]
        self.assign(out, self.add(np.moveaxis(total, 0, -1), bias, out.dtype))

    def _unfold(
        self, x: np.ndarray, taps: Sequence[int], geometry: Geometry, output: Shape
    ) -> Iterator[tuple[Tile, np.ndarray]]:
        """Yield each tile of the output, and a view of (*places, groups, *taps, channels)."""
        rank, groups = len(taps), geometry.groups
        along = tuple(map(Window, itertools.count(1), taps, geometry.stride, geometry.dilation))
        is_copied = groups > 1 or not self.matmul_flattened
        depth = math.prod(taps if is_copied else geometry.stride) * x.shape[-1]
        # Each tile reads the whole weight, so a large weight needs a large tile.
        room = max(
            self.tile_factor * TILE_BYTES // max(depth * x.itemsize, output[-1] * 4, 1),
            2 * output[-1] // groups,
        )
        for tile in _tiles(output[:-1], room):
            slab = self._padded(x[tile[0]], _spans(tile, along, geometry))
            slab = slab.reshape(*slab.shape[:-1], groups, x.shape[-1] // groups)
            yield tile, np.moveaxis(windows(slab, along=along), rank + 2, -1)

    def _multiply(
        self, patches: np.ndarray, right: np.ndarray, dtype: np.dtype, *, transposed: bool = False
    ) -> np.ndarray:
        """Multiply each group's matrix of places by taps and channels, or its transpose."""
        axes = patches.ndim // 2
        places, groups = math.prod(patches.shape[:axes]), patches.shape[axes]
        if self.matmul_flattened and groups == 1:
            first = axes if transposed else 0
            left = patches.transpose(*range(first, patches.ndim), *range(first))
            row_axes = patches.ndim - axes if transposed else axes
            product = self.matmul_flattened(left, row_axes, right[0], dtype)
            if product is not None:
                return product[None]
        depth = math.prod(patches.shape[axes + 1 :])
        left = self._packed(patches).reshape(places, groups, depth).swapaxes(0, 1)
        return self.matmul(left.mT if transposed else left, right, dtype)

    def _padded(self, x: np.ndarray, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """Return these spans of the spatial axes, zero outside `x`, with contiguous channels."""
        inside = x[:, *(slice(max(start, 0), max(stop, 0)) for start, stop in spans)]
        shape = (len(x), *(stop - start for start, stop in spans), x.shape[-1])
        if inside.shape == shape:
            return inside if x.strides[-1] == x.itemsize else self._packed(inside)
        slab = self.empty(shape, x.dtype)
        self.assign(slab, 0)
        corner = slab[:, *(slice(max(-start, 0), None) for start, _ in spans)]
        self.assign(corner[*map(slice, inside.shape)], inside)
        return slab

    def _packed(self, x: np.ndarray) -> np.ndarray:
        if x.flags.c_contiguous:
            return x
        packed = self.empty(x.shape, x.dtype)
        self.assign(packed, x)
        return packed


NUMPY = Convolver()


def _channels_last(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, 1, -1)


def _grouped(weight: np.ndarray, geometry: Geometry) -> np.ndarray:
    return weight.reshape(geometry.groups, len(weight) // geometry.groups, *weight.shape[1:])


def _spans(tile: Tile, along: Sequence[Window], geometry: Geometry) -> list[tuple[int, int]]:
    """Return the range of each spatial axis of the input that a tile of the output reads."""
    return [
        (cut.start * window.stride - before, (cut.stop - 1) * window.stride - before + window.span)
        for cut, window, before in zip(tile[1:], along, geometry.before, strict=True)
    ]


def _tiles(shape: Shape, room: int) -> Iterator[Tile]:
    """Cut `shape` into blocks of about equal size, and of at most `room` places."""
    room, cuts = max(room, 1), []
    for n in reversed(shape):
        size = math.ceil(n / math.ceil(n / room)) if n else 1
        cuts.append([slice(start, min(start + size, n)) for start in range(0, n, size)])
        room = max(room // size, 1)
    return itertools.product(*reversed(cuts))


def _phases(
    size: int, stride: int, dilation: int, before: int
) -> list[tuple[slice, slice, int, int]]:
    """Return the places, taps, dilation and padding of each phase of one transposed axis."""
    shared = math.gcd(stride, dilation)
    phases = []
    for start in range(stride):
        taps = [k for k in range(size) if (start + before - k * dilation) % stride == 0]
        backwards = slice(taps[-1], None, -stride // shared) if taps else slice(0)
        padding = (taps[-1] * dilation - start - before) // stride if taps else 0
        phases.append((slice(start, None, stride), backwards, dilation // shared, padding))
    return phases
