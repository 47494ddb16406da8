"""Give a product the recipe below 16 bits that the policy has for it.

    y: bf16 = matmul(x: bf16, w: bf16)    ->    y: bf16 = scaled_matmul(x, w, rounded=float8)

Eager execution asks here as each product runs, and `insert_casts` asks for each node of a graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from amp.base.formats import FORMATS
from amp.base.recipes import Rounded, Rounding, Scaling, rounded_by
from amp.base.sites import Site
from amp.ir.graph import Value
from amp.policy.policy import Policy, listing, recipes_at
from amp.policy.rule import Reason
from amp.policy.site_entry import SiteEntry
from amp.primitives import Primitive, movement
from amp.primitives.elementwise import cast
from amp.primitives.scaled import SCALED
from amp.primitives.shapes import Shape

_KEEP_EVERY_ELEMENT = (cast, movement.copy, movement.identity, movement.stop_gradient)


class Grid(NamedTuple):
    """Says that a value came from `fake_quantize`, and so is whole multiples of a scale."""

    maxima: Any
    """The term or the graph's value that has the largest magnitude of each channel."""
    levels: int
    axis: int | None
    """The axis of the channels, counted from the end. With None there is one scale for all."""


class Scaled(NamedTuple):
    """Describes the op that takes a product's place."""

    op: Primitive
    rounded: Rounded
    maxima: list[Any]
    """The operands that it takes after the product's own."""


def scaled(
    policy: Policy,
    op: Primitive,
    reason: Reason,
    site: Site,
    shapes: Sequence[Shape],
    grids: Sequence[Grid | None],
    matched: set[SiteEntry],
) -> Scaled | None:
    """Return the scaled variant of a plain op, or None if the policy gives it no recipe.

    `reason` is why it has its dtype. The site entries that name it are added to `matched`.
    """
    if op not in SCALED or (op.variadic and len(shapes) > 2):
        return None
    weight = weight_position(op, shapes)
    shape = None if weight is None else shapes[weight]
    recipes = recipes_at(policy, op.listed_name, site, "", shape, matched)
    is_allowed = listing(policy, op.listed_name).list == "allow"
    if not is_allowed or reason not in (Reason.ALLOW, Reason.FLOAT32_POLICY):
        return None
    if (rounded := rounded_by(recipes, weight)) is None:
        return None
    if rounded.operands is None or rounded.operands[0].scaling is not Scaling.INTEGER:
        return Scaled(SCALED[op], rounded, [])
    left, left_maxima = on_grid(rounded.operands[0], grids[0], -2)
    right, right_maxima = on_grid(rounded.operands[1], grids[1], -1)
    return Scaled(SCALED[op], replace(rounded, operands=(left, right)), left_maxima + right_maxima)


def weight_position(op: Primitive, shapes: Sequence[Shape]) -> int | None:
    """Return which operand of a product is its weight: the right one if both have rank 2."""
    if op.listed_name == "attention":
        return None
    return next((position for position in (1, 0) if len(shapes[position]) == 2), None)


def on_grid(int8: Rounding, grid: Grid | None, kept_axis: int) -> tuple[Rounding, list[Any]]:
    """Return the rounding that keeps an operand's own grid, if integer sums can, and its maxima."""
    if grid is None or grid.axis not in (None, kept_axis):
        return int8, []
    return int8.with_given_maxima(grid.levels), [grid.maxima]


def grid_of_quantised(maxima: Any, shape: Shape, levels: Any) -> Grid | None:
    """Return the grid of `fake_quantize`, whose channels are last. `shape` is the scale's."""
    fits_int8 = isinstance(levels, int) and levels < 128
    return Grid(maxima, levels, None if shape in ((), (1,)) else -1) if fits_int8 else None


def grid_after(
    op: Primitive, attrs: Mapping[str, Any], grid: Grid, shape: Shape, out: Value
) -> Grid | None:
    """Return the grid of an op's result, given the grid and the shape of its first operand.

    A cast to 16 bits moves a value by less than half a step, so rounding finds its code again.
    """
    if out.dtype not in FORMATS and out.dtype != np.float64:
        return None
    if op is movement.transpose and grid.axis is not None:
        axes = list(attrs["axes"])
        return grid._replace(axis=axes.index(grid.axis % len(axes)) - len(axes))
    if op is movement.reshape and grid.axis is not None:
        return grid if out.shape[grid.axis :] == shape[grid.axis :] else None
    is_moved = op in (movement.reshape, movement.transpose, movement.getitem)
    return grid if op in _KEEP_EVERY_ELEMENT or (is_moved and grid.axis is None) else None
