"""`make_graph`: see what a call did."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from amp.base import trees
from amp.base.containers import reachable
from amp.ir.graph import Graph, Node, Value
from amp.primitives.movement import identity
from amp.tracing.boundary import Boundary, check_traceable
from amp.tracing.context import OBSERVERS, setting
from amp.tracing.term import Scalar, Term, is_plain_array
from amp.tracing.tracer import Tracer, term_of


def make_graph(fn: Callable[..., Any]) -> Callable[..., Graph]:
    """A function that runs `fn` and returns its graph: each op, cast, dtype and source line.

    >>> import amp, numpy as np
    >>> layer = amp.autocast("float16")(lambda x, w: np.exp(x @ w))
    >>> x = np.ones((2, 2), np.float32)
    >>> print(make_graph(layer)(x, x.copy()))  # doctest: +ELLIPSIS
    %x: float32[2,2]
    %w: float32[2,2]
    %0: float16[2,2] = cast(%x)        # for matmul  ...
    %1: float16[2,2] = cast(%w)        # for matmul  ...
    %2: float16[2,2] = matmul(%0, %1)  # allow       ...
    %3: float32[2,2] = exp(%2)         # deny        ...
    return %3
    """
    check_traceable(fn, "make_graph")

    @functools.wraps(fn)
    def record(*args: Any, **kwargs: Any) -> Graph:
        with Boundary() as boundary:
            function, args, kwargs = boundary.enter((fn, args, kwargs))
            recorder = _Recorder(_inputs(function, args, kwargs))
            with setting(OBSERVERS, (*OBSERVERS.get(), recorder)):
                leaves = trees.flatten(function(*args, **kwargs))[0]
                terms = [term_of(x) for x in leaves if type(x) is Tracer or is_plain_array(x)]
            recorder.graph.outputs += map(recorder.value, terms)
            return recorder.graph

    return record


class _Recorder:
    def __init__(self, inputs: dict[str, Value]) -> None:
        self.graph = Graph(inputs, [], [])
        self._known = {value: value for value in inputs.values()}

    def __call__(self, node: Node, operands: Sequence[Term], out: Term) -> None:
        inputs = tuple(map(self.value, operands))
        if node.op is identity:
            self._known[node.output] = inputs[0]
        else:
            self._known[node.output] = node.output
            self.graph.nodes.append(dataclasses.replace(node, inputs=inputs))

    def value(self, term: Term) -> Value:
        """The graph's value for `term`. One that no node made is a constant."""
        value = term.identity()
        if value not in self._known:
            data = term.data.copy() if term.borrowed else term.data
            self._known[value] = Value(value.shape, value.dtype, data, type(term) is Scalar)
        return self._known[value]


def _inputs(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Value]:
    """The traced arguments, named by their parameter and their path in it."""
    try:
        named = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        named = {"args": args, **kwargs}
    names: dict[Value, str] = {}
    for name, argument in {"self": getattr(function, "__self__", function), **named}.items():
        for path, x in reachable(argument):
            if type(x) is Tracer:
                names.setdefault(x.term.identity(), ".".join(map(str, (name, *path))))
    return {path: value for value, path in names.items()}
