"""A recorded computation: values, the nodes that make them, and how they print."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.base.sites import Site


@dataclass(slots=True, eq=False)
class Value:
    """An array in a graph, known by its identity. A constant also holds its contents."""

    shape: tuple[int, ...]
    dtype: np.dtype
    constant: Array = None

    @property
    def type(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


@dataclass(slots=True, eq=False)
class Node:
    """One op that ran."""

    op: Any
    """A `Primitive`, which lives in a layer above this one."""
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    output: Value
    site: Site
    explicit: bool = False
    """Its dtype was given, as by `astype` or a gradient rule, and is not the policy's to choose."""
    backward_of: Any = None
    """The op whose gradient rule it belongs to, if any. `site` is then that op's."""
    reason: str = ""
    """Why it has its dtype."""


@dataclass(eq=False)
class Graph:
    """The ops of one call, in the order in which they ran."""

    inputs: dict[str, Value]
    nodes: list[Node]
    outputs: list[Value]

    def __str__(self) -> str:
        names = {value: f"%{name}" for name, value in self.inputs.items()}
        names.update({node.output: f"%{i}" for i, node in enumerate(self.nodes)})

        def name(value: Value) -> str:
            if value in names:
                return names[value]
            return f"constant {value.type}" if value.shape else str(value.constant)

        def statement(node: Node) -> str:
            attrs = [f"{key}={_show(attr)}" for key, attr in node.attrs.items()]
            arguments = ", ".join([*map(name, node.inputs), *attrs])
            return f"{names[node.output]}: {node.output.type} = {node.op.name}({arguments})"

        statements = [statement(node) for node in self.nodes]
        width = min(max(map(len, statements), default=0), 72)
        reason_width = max((len(node.reason) for node in self.nodes), default=0)
        lines = [f"{names[value]}: {value.type}" for value in self.inputs.values()]
        for text, node in zip(statements, self.nodes, strict=True):
            origin = f"{node.site}: {node.site.expression}".rstrip(": ")
            lines.append(f"{text:{width}}  # {node.reason:{reason_width}}  {origin}")
        return "\n".join([*lines, f"return {', '.join(map(name, self.outputs))}"])

    __repr__ = __str__


def _show(attr: object) -> str:
    if isinstance(attr, tuple):
        return f"[{', '.join(map(_show, attr))}]"
    if isinstance(attr, slice):
        parts = (attr.start, attr.stop, attr.step)[: 2 if attr.step is None else 3]
        return ":".join("" if part is None else str(part) for part in parts)
    return "..." if attr is Ellipsis else str(attr)
