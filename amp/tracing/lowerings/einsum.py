"""Lower `np.einsum` to transposes and batched matmuls, two operands at a time."""

import math
import string
from typing import Any

import numpy as np

from amp.base.devices import may_share_memory
from amp.base.formats import Array, is_inexact
from amp.primitives import promotion
from amp.primitives.shapes import miniature
from amp.tracing.lowerings.dispatch import array, lowers, with_dtype
from amp.tracing.lowerings.products import matmul
from amp.tracing.lowerings.shapes import laid_out_as, shape_only
from amp.tracing.tracer import term_of

Labelled = tuple[Array, str]

# These label the axes under an ellipsis. They are not ASCII, so no subscript can clash with them.
_BROADCAST_LABELS = "".join(map(chr, range(0x100, 0x140)))


@lowers(np.einsum)
def _einsum(*operands: Any, optimize: Any = False, dtype: Any = None) -> Array:
    subscripts, *arrays = operands if isinstance(operands[0], str) else _from_sublists(operands)
    arrays = list(map(array, arrays))
    result = with_dtype(dtype, lambda *xs: _evaluate(subscripts, xs), *arrays)
    if result.ndim < 2 or (
        len(arrays) == 1 and may_share_memory(*(term_of(x).data for x in (result, *arrays)))
    ):
        return result
    # NumPy derives the result's memory order from the operands', so run it on miniatures of them.
    models = [miniature(term_of(x).data) for x in arrays]
    return laid_out_as(np.einsum(subscripts, *models), result)


def _evaluate(subscripts: str, arrays: tuple[Array, ...]) -> Array:
    path = np.einsum_path(subscripts, *map(shape_only, arrays), optimize="greedy")[0][1:]
    # Each pair is summed in its own dtype, so booleans and integers are promoted first.
    dtype = promotion.common(*(np.empty(0, x.dtype) for x in arrays))
    arrays = tuple(x if is_inexact(x.dtype) else x.astype(dtype, copy=False) for x in arrays)
    labels, output = _parse(subscripts, [x.ndim for x in arrays])
    sizes: dict[str, int] = {}
    for x, names in zip(arrays, labels, strict=True):
        sizes.update(
            {n: size for n, size in zip(names, x.shape, strict=True) if sizes.get(n, 1) == 1}
        )
    pending = [_prepared(x, names, sizes) for x, names in zip(arrays, labels, strict=True)]
    for group in path:
        taken = [pending.pop(i) for i in sorted(group, reverse=True)]
        result = taken.pop()
        while taken:
            other = taken.pop()
            needed = output + "".join(names for _, names in (*taken, *pending))
            result = _contract(result, other, needed)
        pending.append(result)
    x, names = _summed(pending[0], output)
    x = x.transpose([names.index(n) for n in output]) if names != output else x
    return x if x.ndim else x[()]


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with the ellipses expanded."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spread = _BROADCAST_LABELS[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(n for n in inputs if n.isalpha() and inputs.count(n) == 1))
    elif spread and "..." not in output:
        raise ValueError("einsum: the operands have axes under '...', but the output has no '...'")
    labels = [
        t.replace("...", spread[len(spread) - n :]) for t, n in zip(terms, counts, strict=True)
    ]
    return labels, output.replace("...", spread)


def _prepared(x: Array, names: str, sizes: dict[str, int]) -> Labelled:
    """Take the diagonal for a repeated label, and drop the axes that broadcast."""
    for name in sorted(set(names)):
        while names.count(name) > 1:
            i, j = names.index(name), names.rindex(name)
            if x.shape[i] != x.shape[j]:
                raise ValueError(f"einsum: the label {name!r} has two sizes in one operand")
            x, names = x.diagonal(0, i, j), names[:i] + names[i + 1 : j] + names[j + 1 :] + name
    kept = "".join(n for n, size in zip(names, x.shape, strict=True) if size == sizes[n])
    return (x if kept == names else x.reshape([sizes[n] for n in kept])), kept


def _summed(operand: Labelled, needed: str) -> Labelled:
    x, names = operand
    axis = tuple(i for i, n in enumerate(names) if n not in needed)
    if axis:
        x = x.sum(axis) if is_inexact(x.dtype) else x.sum(axis, x.dtype)
    return x, "".join(n for n in names if n in needed)


def _contract(first: Labelled, second: Labelled, needed: str) -> Labelled:
    (x, left), (y, right) = _summed(first, needed + second[1]), _summed(second, needed + first[1])
    if x.ndim == 2 != y.ndim and not set(left) & set(right) & set(needed):
        (x, left), (y, right) = (y, right), (x, left)  # A recipe looks for the weight on the right.
    sizes = dict(zip(left + right, x.shape + y.shape, strict=True))
    batch = "".join(n for n in left if n in right and n in needed)
    inner = "".join(n for n in left if n in right and n not in needed)
    rows = "".join(n for n in left if n not in right)
    columns = "".join(n for n in right if n not in left)

    def as_matrices(z: Array, names: str, down: str, across: str) -> Array:
        z = z.transpose([names.index(n) for n in batch + down + across])
        extents = (math.prod(sizes[n] for n in group) for group in (down, across))
        return z.reshape([*(sizes[n] for n in batch), *extents])

    x, y = as_matrices(x, left, rows, inner), as_matrices(y, right, inner, columns)
    names = batch + rows + columns
    if not names:  # A dot product has no weight.
        x, y = x[None], y[None]
    return (matmul(x, y) if inner else x * y).reshape([sizes[n] for n in names]), names


def _from_sublists(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert the arguments of `einsum(a, [0, 1], b, [1, 2], [0, 2])` to the string form."""

    def spelt(sublist: Any) -> str:
        letters = string.ascii_uppercase + string.ascii_lowercase
        return "".join("..." if n is Ellipsis else letters[n] for n in sublist)

    arrays = operands[: len(operands) // 2 * 2 : 2]
    output = "->" + spelt(operands[-1]) if len(operands) % 2 else ""
    return (",".join(map(spelt, operands[1::2])) + output, *arrays)
