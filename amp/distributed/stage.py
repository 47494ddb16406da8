"""Run one micro-batch forward through one stage, and backward some time later."""

from collections.abc import Callable, Sequence
from typing import Any

from amp.base import trees
from amp.base.formats import Array, is_inexact
from amp.base.trees import Tree
from amp.ir.graph import Value
from amp.tracing.boundary import Boundary
from amp.tracing.tape import Tape
from amp.tracing.term import is_plain_array
from amp.tracing.ties import Transpose, trace_transposes
from amp.tracing.tracer import Tracer
from amp.tracing.variables import Variables, as_cotangent


class StagePass:
    """Works like `vjp`, but copies no weight, and frees each activation once it has been used."""

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: tuple[Any, ...],
        weights: Sequence[Array],
        transposes: Sequence[Transpose],
        received: Tree,
        others: Sequence["StagePass"],
    ) -> None:
        """Run `model(received, *arguments)`, which returns `(result to differentiate, extra)`.

        `others` are the earlier passes that have not gone backward yet.
        """
        leaves, structure = trees.flatten(received)
        self._floats = [
            i for i, x in enumerate(leaves) if is_plain_array(x) and is_inexact(x.dtype)
        ]
        self._leaf_count = len(leaves)
        with Boundary() as boundary:
            # Before the model writes to its state, the earlier passes must save the old value.
            boundary.region.call.tapes += [other._tape for other in others]
            watched = boundary.enter([*weights, *(leaves[i] for i in self._floats)])
            with Variables(watched, in_place=True) as self._variables:
                self._tape: Tape = self._variables.tape
                trace_transposes(watched, transposes)
                inner, arguments = boundary.enter((leaves, arguments))
                for i in self._floats:
                    inner[i] = inner[i].copy()  # a variable cannot be written to, but this can
                result, extra = model(structure.unflatten(inner), *arguments)
                self._outputs = list(map(self._value_of, trees.flatten(result)[0]))
            self.result, self.extra = boundary.release((result, extra))

    def backward(self, cotangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Take a cotangent for each result leaf, and return those of the weights and the inputs."""
        with Boundary() as boundary:
            seeds = [
                (output, as_cotangent(g, output, "the cotangent"))
                for output, g in zip(self._outputs, cotangents, strict=True)
                if output is not None
            ]
            steps = self._tape.steps
            last_first = (steps.pop() for _ in range(len(steps)))
            grads = boundary.release(self._variables.pull_back(last_first, seeds))
        count = len(grads) - len(self._floats)
        upstream = dict(zip(self._floats, grads[count:], strict=True))
        return grads[:count], [upstream.get(i) for i in range(self._leaf_count)]

    def _value_of(self, x: Any) -> Value | None:
        return x.term.identity() if type(x) is Tracer and self._tape in x.term.tapes else None
