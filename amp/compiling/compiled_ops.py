"""Compile one of amp's own ops, in a way that eager code cannot tell from the op itself."""

from collections.abc import Callable
from typing import Any

from amp.base import trees
from amp.base.formats import Array
from amp.base.sites import caller
from amp.compiling.compile import Recordings, is_watched
from amp.tracing.context import current_region
from amp.tracing.custom_vjp import custom_vjp
from amp.tracing.grad import vjp
from amp.tracing.tracer import Tracer

Leaves = dict[int, Any]
"""These are some leaves of a call's arguments, by position."""


def compile_op(op: Callable[..., Array]) -> Callable[..., Array]:
    """Compile a pure function that returns one array.

    Unlike `compile`, this never warns of many recordings, and its pullback can itself be traced.
    """
    # A policy may name the line that calls the op, so each line has recordings of its own.
    recordings = Recordings(lambda site, *args: op(*args), limited=False)

    def call(*args: Any) -> Array:
        (leaves, structure), site = trees.flatten(args), caller()

        def compiled(*args: Any) -> Array:
            return recordings.call((site, *args), {})

        def apply(function: Callable[..., Array], leaves: Leaves) -> Array:
            return function(*structure.unflatten([leaves[i] for i in sorted(leaves)]))

        def forward(varied: Leaves, fixed: Leaves) -> tuple[Array, Any]:
            out, pullback = vjp(lambda x: apply(compiled, x | fixed), varied)
            return out, (pullback, varied, fixed)

        def backward(saved: Any, g: Array) -> tuple[Leaves, None]:
            pullback, varied, fixed = saved
            if is_watched(current_region()) or _is_varied(g):
                _, pullback = vjp(lambda x: apply(op, x | fixed), varied)
            return pullback(g)[0], None

        function = custom_vjp(lambda varied, fixed: apply(compiled, varied | fixed))
        function.defvjp(forward, backward)
        varied = {i: x for i, x in enumerate(leaves) if _is_varied(x)}
        return function(varied, {i: x for i, x in enumerate(leaves) if i not in varied})

    return call


def _is_varied(x: Any) -> bool:
    return type(x) is Tracer and bool(x.term.open_tapes())
