"""A graph is a recorded computation: values, and the nodes that compute them in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from amp.base.formats import Array, is_inexact
from amp.base.sites import Site
from amp.policy.rule import Reason
from amp.policy.scope import PLAIN, Scope
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import cast


@dataclass(slots=True, eq=False)
class Value:
    """A value is one array in a graph. Values are compared by identity."""

    shape: tuple[int, ...]
    dtype: np.dtype
    constant: Array = None
    """The contents of a constant, and None for any other value."""
    literal: bool = False
    """It is a constant scalar or vector on the host, so the precision rule may read it."""

    @property
    def type(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


def literal(number: Array) -> Value:
    """Return a Python number or a NumPy scalar as an operand."""
    return Value((), np.dtype(type(number)), number, literal=True)


def asked_dtype(op: Primitive, result: Value) -> np.dtype | None:
    """Return the dtype to pass to a backend so that `op` gives the dtype of `result` again."""
    return result.dtype if is_inexact(result.dtype) or op is cast else None


@dataclass(slots=True, eq=False)
class Node:
    """A node is one application of a primitive. Passes replace nodes, and never change them."""

    op: Primitive
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[Value, ...]
    site: Site
    scope: Scope = PLAIN
    """The autocasts and `keep_fp32` blocks that were open when the op was called."""
    reason: Reason = Reason.NONE
    """Why the result has its dtype."""
    consumer: Primitive | None = None
    """For a cast that the precision rule inserted, this is the op that first needed it."""
    backward_of: Primitive | str | None = None
    """The op or `custom_vjp` function whose gradient the node is part of. `site` is that op's."""
    body: "Graph | None" = None
    """The subgraph that the node runs. Its inputs and outputs are the node's own values."""
    like: Value | None = None
    """For a cast to the dtype of another value, as in `zeros_like`, this is that value."""

    @property
    def output(self) -> Value:
        """The result of a node that has exactly one."""
        (output,) = self.outputs
        return output

    def enclosing(self, nodes: "list[Node]") -> "Node":
        """Return this node with `nodes` as its subgraph, and that graph's inputs and outputs."""
        body = Graph.around(nodes)
        return replace(self, inputs=(*body.inputs.values(),), outputs=(*body.outputs,), body=body)

    @property
    def explicit(self) -> bool:
        """Whether the dtype is the program's choice, as in `astype`, and not a policy's."""
        is_unmanaged = self.scope.policy is None and self.op.kind is not Kind.MOVEMENT
        return is_unmanaged or self.reason in (Reason.EXPLICIT, Reason.WRITE)

    @property
    def explanation(self) -> str:
        """The reason as a reader is shown it, such as "allow" or "for matmul"."""
        if self.backward_of is not None:
            return f"gradient of {self.backward_of}"
        return self.reason if self.consumer is None else f"{self.reason} {self.consumer}"


class Assumption(NamedTuple):
    """An assumption says that the program relied on a value's dtype, which no pass may change."""

    value: Value
    dtypes: tuple[np.dtype, ...]
    """The dtypes for which the program would have done the same."""
    scope: Scope | None
    """Where the program read `.dtype`, or None if it was the real dtype that mattered."""
    site: Site


@dataclass(eq=False)
class Graph:
    """A graph holds the ops of one call, in the order in which they ran."""

    inputs: dict[str, Value]
    nodes: list[Node]
    outputs: list[Value]
    assumptions: Sequence[Assumption] = field(default=(), kw_only=True)

    @staticmethod
    def of(inputs: Iterable[Value], nodes: list[Node], outputs: list[Value]) -> "Graph":
        """Return a graph whose inputs are named by their positions."""
        return Graph({str(i): value for i, value in enumerate(inputs)}, nodes, outputs)

    @staticmethod
    def around(nodes: list[Node]) -> "Graph":
        """Return `nodes` as a subgraph. All that it makes is an output, since code may keep it."""
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        free = [value for value in read if value not in made and value.constant is None]
        return Graph.of(free, nodes, list(made))

    def leaves(self) -> Iterator[Node]:
        """Yield the nodes in order, with the nodes of each subgraph in its place."""
        for node in self.nodes:
            yield from (node,) if node.body is None else node.body.leaves()

    def evaluate(
        self, inputs: Sequence[Array], run: Callable[[Node, Sequence[Array]], Array]
    ) -> list[Array]:
        """Return the outputs. `run(node, operands)` computes a node, and no dead array is kept."""
        held = dict(zip(self.inputs.values(), inputs, strict=True))
        last_reader = {x: node for node in self.leaves() for x in node.inputs}
        outputs = set(self.outputs)
        for node in self.leaves():
            held[node.output] = run(node, [held.get(x, x.constant) for x in node.inputs])
            for x in node.inputs:
                if last_reader[x] is node and x not in outputs:
                    held.pop(x, None)
        return [held.get(x, x.constant) for x in self.outputs]

    def __str__(self) -> str:
        names = {value: f"%{name}" for name, value in self.inputs.items()}
        made = (value for node in self.leaves() for value in node.outputs)
        names.update({value: f"%{i}" for i, value in enumerate(made)})

        def name(value: Value) -> str:
            if value in names:
                return names[value]
            return f"constant {value.type}" if value.shape else str(value.constant)

        def statements(graph: Graph, indent: str) -> Iterator[tuple[str, Node]]:
            for node in graph.nodes:
                attrs = [f"{key}={_show(attr)}" for key, attr in node.attrs.items()]
                arguments = ", ".join([*map(name, node.inputs), *attrs])
                results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
                yield f"{indent}{results} = {node.op.name}({arguments})", node
                yield from statements(node.body, indent + "  ") if node.body else ()

        rows = list(statements(self, ""))
        width = min(max((len(text) for text, _ in rows), default=0), 72)
        reason_width = max((len(node.explanation) for _, node in rows), default=0)
        lines = [f"{names[value]}: {value.type}" for value in self.inputs.values()]
        for text, node in rows:
            origin = f"{node.site}: {node.site.expression}".rstrip(": ")
            lines.append(f"{text:{width}}  # {node.explanation:{reason_width}}  {origin}")
        return "\n".join([*lines, f"return {', '.join(map(name, self.outputs))}"])

    __repr__ = __str__


def _show(attr: object) -> str:
    if isinstance(attr, tuple):
        return f"[{', '.join(map(_show, attr))}]"
    if isinstance(attr, slice):
        parts = (attr.start, attr.stop, attr.step)[: 2 if attr.step is None else 3]
        return ":".join("" if part is None else str(part) for part in parts)
    return "..." if attr is Ellipsis else str(attr)
