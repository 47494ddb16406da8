"""The optimizer's own copy of a parameter tree, and gradients laid out to match it."""

import fnmatch
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from amp import backends
from amp.backends.updates import Weights
from amp.ir import trees
from amp.ir.errors import unknown_name
from amp.ir.formats import FLOAT32, HALVES, is_float, is_inexact, is_inexact_number, normal_range
from amp.ir.sites import caller
from amp.ir.trees import Tree
from amp.primitives.elementwise import cast
from amp.tracing.mirror import copy_with
from amp.tracing.term import is_plain_array

_KERNEL_DTYPES = HALVES | {FLOAT32}
_ALIGNMENT = 64


class Parameters:
    """Each distinct float array of a tree is one parameter, however often it appears there."""

    def __init__(
        self, params: Tree, dtype: np.dtype, keep_fp32: Sequence[str], moments: int
    ) -> None:
        trees.check_parameters(params)
        params = copy_with(params, is_inexact_number, np.asarray)
        leaves, self._structure = trees.flatten(params)
        self._paths = trees.paths(self._structure)
        self._places = _places(leaves, self._paths)
        """For each parameter, its positions among the leaves."""
        if not self._places:
            raise ValueError("params holds no float array, so there is nothing to train")
        sources = [leaves[places[0]] for places in self._places]
        shapes = [x.shape for x in sources]
        masters = _side_by_side(shapes, FLOAT32)
        with np.errstate(over="ignore"):
            for master, source in zip(masters, sources, strict=True):
                master[...] = source

        kept = self._matching(keep_fp32)
        narrow = [
            i for i, x in enumerate(masters) if dtype in HALVES and x.ndim > 1 and i not in kept
        ]
        working = list(masters)
        for i, copy in zip(narrow, _side_by_side([shapes[i] for i in narrow], dtype), strict=True):
            copy[...] = backends.current().run(cast, [masters[i]], {}, dtype)
            copy.flags.writeable = False  # the next step would overwrite a write from the master
            working[i] = copy
        self.weights = Weights(
            masters, working, [_side_by_side(shapes, FLOAT32) for _ in range(moments)]
        )
        if problem := self.first_nonfinite():
            raise ValueError(problem)

        owners = {id(leaves[place]): i for i, places in enumerate(self._places) for place in places}
        self.tree = _copy(params, {key: working[i] for key, i in owners.items()})
        self._leaves = trees.flatten(self.tree)[0]

    def master(self) -> Tree:
        """A copy of the tree, with each parameter's float32 value."""
        pairs = zip(self.weights.working, self.weights.masters, strict=True)
        return _copy(self.tree, {id(working): master.copy() for working, master in pairs})

    def paths(self, chosen: Sequence[int]) -> tuple[str, ...]:
        return tuple(self._paths[place] for i in chosen for place in self._places[i])

    def check_intact(self) -> None:
        """An array that took a parameter's place in the working tree would never be trained."""
        leaves, structure = trees.flatten(self.tree)
        if structure == self._structure and all(map(operator.is_, leaves, self._leaves)):
            return
        found = dict(zip(trees.paths(structure), leaves, strict=True))
        places = itertools.chain.from_iterable(self._places)
        replaced = [
            self._paths[i] for i in places if found.get(self._paths[i]) is not self._leaves[i]
        ]
        if replaced:
            raise ValueError(
                f"{trees.summary(replaced)} in opt.params was replaced, which the optimizer cannot "
                "follow. Keep state that the model changes, such as running statistics, in another "
                "argument. To change a weight, make a new optimizer from an edited opt.master."
            )
        known = set(map(id, self._leaves))
        added = [
            p
            for p, x in found.items()
            if id(x) not in known and is_plain_array(x) and is_float(x.dtype)
        ]
        if added:
            caller().warn(
                f"the model stored {trees.summary(added)} in opt.params. Later steps take that for "
                "a constant: if it caches something made from the weights, they stop learning.",
                RuntimeWarning,
            )

    def gradients(self, grads: Tree) -> list[np.ndarray]:
        """One gradient for each parameter: the sum over its places, and zero for None."""
        leaves = trees.flatten_like(grads, self._structure, "gradients", "parameters")
        gathered = []
        for places, master in zip(self._places, self.weights.masters, strict=True):
            total = None
            for place in places:
                if leaves[place] is not None:
                    g = self._checked(leaves[place], master.shape, place)
                    total = g if total is None else _sum(total, g)
            gathered.append(np.zeros(master.shape, FLOAT32) if total is None else total)
        return gathered

    def _checked(self, leaf: Any, shape: tuple[int, ...], place: int) -> np.ndarray:
        g = np.asarray(leaf)
        if g.shape != shape:
            raise ValueError(
                f"the gradient of {self._paths[place]!r} has shape {g.shape}, "
                f"but the parameter has {shape}"
            )
        if g.dtype not in _KERNEL_DTYPES and g.dtype.kind not in "fiu":
            raise TypeError(f"the gradient of {self._paths[place]!r} has dtype {g.dtype}")
        return for_kernels(g)

    def _matching(self, patterns: Sequence[str]) -> set[int]:
        """The parameters with a path that matches a glob, or that lies under one that does."""
        owners = {
            self._paths[place]: i for i, places in enumerate(self._places) for place in places
        }
        found: set[int] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            globs = (pattern, f"{pattern}.*")
            paths = [p for p in owners if any(fnmatch.fnmatchcase(p, glob) for glob in globs)]
            if not paths:
                raise unknown_name("parameter in keep_fp32", pattern, owners)
            found.update(owners[path] for path in paths)
        return found

    def first_nonfinite(self) -> str | None:
        """What is wrong with the first working array that holds an inf or a NaN, if one does."""
        squares = backends.current().squared_norms(self.weights.working)
        for i in np.flatnonzero(~np.isfinite(squares)).tolist():
            (path, *_), dtype = self.paths([i]), self.weights.working[i].dtype
            largest = np.abs(self.weights.masters[i]).max()
            if not np.isfinite(largest):
                return f"the parameter {path!r} holds an inf or a NaN in float32"
            return (
                f"the parameter {path!r} reaches {largest:.3g}, and {dtype} ends at "
                f"{normal_range(dtype)[1]:g}; pass keep_fp32=[{path!r}]"
            )
        return None


def for_kernels(g: np.ndarray) -> np.ndarray:
    """`g` as the backends take it: C-contiguous and aligned, in float32 or 16 bits."""
    flags = g.flags
    if g.dtype in _KERNEL_DTYPES and flags.c_contiguous and flags.aligned:
        return g
    with np.errstate(over="ignore"):
        return np.array(g, FLOAT32, order="C")


def _sum(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(first.astype(FLOAT32) + second.astype(FLOAT32))


def _copy(tree: Tree, replacements: dict[int, np.ndarray]) -> Tree:
    def replaced(x: np.ndarray) -> np.ndarray:
        return replacements[id(x)] if id(x) in replacements else x.copy()

    return copy_with(tree, is_plain_array, replaced)


def _places(leaves: Sequence[Any], paths: Sequence[str]) -> list[list[int]]:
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


def _side_by_side(shapes: Sequence[tuple[int, ...]], dtype: np.dtype) -> list[np.ndarray]:
    """Zeroed arrays in one allocation, which gets huge pages where each alone would not."""
    sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
    starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
    memory = np.empty(starts[-1] + _ALIGNMENT, np.uint8)
    memory.fill(0)
    skip = -memory.ctypes.data % _ALIGNMENT
    return [
        np.ndarray(shape, dtype, memory, skip + at)
        for shape, at in zip(shapes, starts[:-1], strict=True)
    ]
