"""What a call returned, stored and wrote, with slots where a replay puts its own arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from amp.base.containers import changed, children_of, reachable, removed, store
from amp.compiling.signature import Path, Signature
from amp.tracing.mirror import copy_with
from amp.tracing.term import Term, is_plain_array
from amp.tracing.tracer import Tracer, term_of


class Slot:
    """Stands, in what a call returned or stored, for one of a replay's arrays or containers."""

    __slots__ = ("index", "kind")

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index


class Effects(NamedTuple):
    result: Any
    stores: list[tuple[Slot, list[tuple[Any, Any]], list[Any]]]
    """A container, what was put in it, and the keys that were taken out."""
    writes: list[tuple[Slot, Slot]]
    """An argument, and its new value."""


class Results:
    """Finds the arrays in what a call returned and stored, and leaves slots in their places."""

    def __init__(self, signature: Signature, tracers: list[Tracer], generators: list[Any]) -> None:
        self.terms: list[Term] = []
        self.stored: set[Path] = set()
        self._signature, self._tracers = signature, tracers
        groups = {
            "arrays": (signature.arrays, tracers),
            "generators": (signature.generators, generators),
            "containers": ([container for container, _ in signature.containers],),
        }
        self._slots = {
            id(x): Slot(kind, i)
            for kind, lists in groups.items()
            for items in lists
            for i, x in enumerate(items)
        }

    def effects(self, result: Any, before: Sequence[Term]) -> Effects:
        stores = [
            (container, list(changes[0].items()), changes[1])
            for container, children in self._signature.containers
            if any(changes := _changes(children, children_of(container) or {}))
        ]
        writes = [
            (Slot("arrays", i), self._output(tracer.term))
            for i, tracer in enumerate(self._tracers)
            if tracer.term is not before[i]
        ]
        self.stored = {
            (*self._signature.path_of(container), key)
            for container, items, _ in stores
            for key, child in items
            if any(type(x) is Tracer for _, x in reachable(child))
        }
        result, stores = copy_with((result, stores), self._is_data, self._slot)
        return Effects(result, stores, writes)

    def _is_data(self, x: Any) -> bool:
        return id(x) in self._slots or type(x) is Tracer or is_plain_array(x)

    def _slot(self, x: Any) -> Slot:
        if id(x) not in self._slots:
            self._slots[id(x)] = self._output(term_of(x) if type(x) is Tracer else Term(x))
        return self._slots[id(x)]

    def _output(self, term: Term) -> Slot:
        self.terms.append(term)
        return Slot("results", len(self.terms) - 1)


def undo_stores(signature: Signature) -> None:
    """Give each of the call's containers what it held before."""
    for container, children in signature.containers:
        store(container, *_changes(children_of(container) or {}, children))


def _changes(old: dict[Any, Any], new: dict[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
    return changed(old, new), removed(old, new)
