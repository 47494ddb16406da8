"""Gather and scatter-add by any NumPy index of integer arrays, and check indices' bounds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from amp.backends.cuda import elementwise, walk
from amp.backends.cuda.launch import C_TYPES, CudaKernel, ceil_div, including
from amp.base.devices import on_device
from amp.base.formats import Array
from amp.primitives.movement import Index
from amp.primitives.shapes import Shape


class Selection(NamedTuple):
    """A selection is `x[index]`, as a view of `x` and the index arrays for some of its axes."""

    view: Array
    pickers: dict[int, Array]
    shape: Shape
    picked: slice
    """These are the axes of `shape` that the index arrays span."""

    def strides(self) -> list[Shape]:
        """Return the strides along `shape` of the view, and then of each index array."""
        start, stop = self.picked.start, self.picked.stop
        own = [step for i, step in enumerate(walk.strides_of(self.view)) if i not in self.pickers]
        before, after = (0,) * start, (0,) * (len(self.shape) - stop)
        return [
            (*own[:start], *[0] * (stop - start), *own[start:]),
            *(
                before + walk.strides_of(indices, self.shape[self.picked]) + after
                for indices in self.pickers.values()
            ),
        ]


def select(x: Array, index: Index) -> Selection | None:
    """Describe `x[index]`, or return None if the index has a boolean in it, or no array."""
    arrays = list(filter(on_device, index))
    if not arrays or any(np.result_type(i).kind not in "iu" for i in index if _is_advanced(i)):
        return None
    view = x[tuple(slice(None) if on_device(item) else item for item in index)]
    skipped = x.ndim - sum(item is not None and item is not ... for item in index)
    pickers, places, axis = {}, {}, 0
    for position, item in enumerate(index):
        if _is_advanced(item):
            places[position] = axis
        if on_device(item):
            pickers[axis] = item
        axis += skipped if item is ... else on_device(item) or not _is_advanced(item)
    try:
        common = np.broadcast_shapes(*(indices.shape for indices in arrays))
    except ValueError:
        shapes = " ".join(str(indices.shape) for indices in arrays)
        raise IndexError(f"indexing arrays could not be broadcast together: {shapes}") from None
    if 0 not in common and any(not view.shape[axis] for axis in pickers):
        raise IndexError("an index is out of bounds for an axis with size 0")
    # NumPy puts the picked axes first, unless the advanced indices are next to each other.
    start = places[min(places)] if max(places) - min(places) < len(places) else 0
    rest = [n for axis, n in enumerate(view.shape) if axis not in pickers]
    shape = (*rest[:start], *common, *rest[start:])
    return Selection(view, pickers, shape, slice(start, start + len(common)))


def gather(selection: Selection) -> Array:
    out = walk.empty(selection.shape, selection.view.dtype)
    strides = (walk.strides_of(out), *selection.strides())
    plan = walk.plan(selection.shape, strides)
    if any(steps[0] for steps in plan.strides[2:]):
        plan = walk.plan(selection.shape, strides, singly=True)
    _launch("gather", plan.runs(8), selection, plan, (out, selection.view), plan.strides[:2])
    return out


def add_into(selection: Selection, x: Array) -> None:
    """Add the array `x` to the selected float32 elements, duplicates in no fixed order."""
    plan = walk.plan(selection.shape, (walk.strides_of(x, selection.shape), *selection.strides()))
    _launch("scatter_add", plan.runs(1), selection, plan, (selection.view, x), plan.strides[1::-1])


def checked_index(x: Array, count: int, names: tuple[str, str]) -> Array:
    """Copy indices, and assert on the device that they are in bounds: raising would wait."""
    out, kernel = walk.empty(x.shape, x.dtype), checking_kernel(x.dtype, names)
    kernel(ceil_div(x.size, kernel.threads), out, elementwise.contiguous(x), x.size, count)
    return out


def _is_advanced(item: Any) -> bool:
    return item is not None and item is not ... and type(item) is not slice


def _launch(
    name: str,
    threads: int,
    selection: Selection,
    plan: walk.Walk,
    arrays: tuple[Array, Array],
    strides: Sequence[Shape],
) -> None:
    view, steps = selection.view, walk.strides_of(selection.view)
    arguments = [arrays[0], strides[0], arrays[1], strides[1]]
    for (axis, indices), own in zip(selection.pickers.items(), plan.strides[2:], strict=True):
        arguments += [indices, own, view.shape[axis], steps[axis]]
    dtypes = tuple(x.dtype for x in (*arrays, *selection.pickers.values()))
    kernel = kernel_for(name, dtypes, len(plan.shape))
    kernel(ceil_div(threads, kernel.threads), plan.shape, *arguments)


@functools.cache
def kernel_for(name: str, dtypes: tuple[np.dtype, ...], rank: int) -> CudaKernel:
    operands = [walk.declared("out", dtypes[0], rank, ""), walk.declared("x", dtypes[1], rank)]
    for i, dtype in enumerate(dtypes[2:]):
        parameters, tensor = walk.declared(f"i{i}", dtype, rank)
        parameters += f", amp::Index length{i}, amp::Index stride{i}"
        operands.append((parameters, f"amp::picker({tensor}, length{i}, stride{i})"))
    return CudaKernel(
        name,
        ", ".join([f"amp::Longs<{rank}> shape", *(parameters for parameters, _ in operands)]),
        f"amp::{name}(shape, {', '.join(tensor for _, tensor in operands)});",
        prelude=including("cuda/indexing.cuh"),
    )


@functools.cache
def checking_kernel(dtype: np.dtype, names: tuple[str, str]) -> CudaKernel:
    return CudaKernel(
        "checked_index",
        f"{C_TYPES[dtype]}* out, const {C_TYPES[dtype]}* x, amp::Index size, amp::Index count",
        f"""const amp::Index i = amp::thread_in_grid();
  if (i >= size) return;
  const amp::Index index = out[i] = x[i];
  assert(0 <= index && index < count && "{names[0]} is out of bounds for the {names[1]}");""",
    )
