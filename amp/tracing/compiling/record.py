"""The record of one call: its graph, and how to turn the graph's outputs into what the call did."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from amp.ir.containers import children_of, reachable, store
from amp.ir.devices import device_of, on_device, to_host, zeros
from amp.ir.formats import Array
from amp.ir.graph import Graph, Node, Value
from amp.tracing.boundary import Boundary
from amp.tracing.compiling.captures import Captures
from amp.tracing.compiling.draws import Draw, RecordedGenerator, refuse_frozen, refusing_cupys_draws
from amp.tracing.compiling.recording import Recording
from amp.tracing.compiling.signature import Path, Signature, is_read_only
from amp.tracing.context import REGION, Call, Region, setting
from amp.tracing.cupy_calls import wrap_functions
from amp.tracing.mirror import copy_with
from amp.tracing.term import Term, is_host_float, is_plain_array
from amp.tracing.tracer import Tracer, term_of
from amp.tracing.variables import Variables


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


@dataclass
class Record:
    graph: Graph
    """Its inputs are the arrays, the draws and the seeds; its outputs the results and gradients."""
    effects: Effects
    stored: set[Path]
    """Where among its arguments it stores arrays."""
    draws: list[Draw]
    forms: list[Callable[[Array], Array]]
    """Each makes of an output what its result was: a scalar, a NumPy array or a CuPy one."""
    variables: list[int]
    """The arrays that are differentiated."""
    seeds: dict[int, Value]
    """The cotangent of each result that depends on them."""
    captures: Captures
    aliases: list[tuple[int, Any]]
    """The arrays that were both given and captured, and so could not be told apart."""
    call: Call

    def outdated_by(self, signature: Signature) -> str | None:
        if any(signature.arrays[i] is not array for i, array in self.aliases):
            return "an argument is no longer the array that the function also closes over"
        name = self.captures.changed()
        return name and f"{name}, which is not an argument, changed"


def record(
    function: Callable[..., Any], args: Any, kwargs: Any, signature: Signature, outer: Region | None
) -> Record:
    """Run `function` on unknown values. Its arguments are left as they were."""
    classes = {type(x) for x, _ in signature.containers}
    captures = Captures([*signature.others, *classes])
    recording = Recording()
    call = Call(recording=recording)
    region = dataclasses.replace(outer or Region(call), call=call, backward_of=None)
    tracers = [_stand_in(x, recording, region) for x in signature.arrays]
    terms = [tracer.term for tracer in tracers]
    draws: list[Draw] = []
    generators = [
        RecordedGenerator(x, i, draws, region) for i, x in enumerate(signature.generators)
    ]
    recording.stand_ins |= zip(
        map(id, (*signature.arrays, *signature.generators)), (*tracers, *generators), strict=True
    )
    varied = [
        i for i, x in enumerate(signature.arrays) if type(x) is Tracer and x.term.open_tapes()
    ]
    if any(on_device(term.data) for term in terms):
        wrap_functions(sys.modules["cupy"])
        given = [x for x in signature.arrays if type(x) is not Tracer]
        call.mixes_devices = outer.call.mixes_devices if outer else any(map(is_host_float, given))
    results = _Results(signature, tracers, generators)
    try:
        with setting(REGION, region), refusing_cupys_draws(), Boundary() as boundary:
            with Variables([tracers[i] for i in varied], in_place=True) as variables:
                if not varied:
                    call.tapes.clear()
                inner, inner_args, inner_kwargs = boundary.enter((function, args, kwargs))
                result = boundary.release(inner(*inner_args, **inner_kwargs))
                boundary.release((inner, inner_args, inner_kwargs))
                effects = results.effects(result, terms)
            outputs = list(map(recording.value, results.terms))
            seeds, gradients = _record_backward(recording, variables, results.terms, region)
    finally:
        for container, children in signature.containers:
            changed, added = _changes(children_of(container) or {}, children)
            store(container, changed, added)
        call.expired, call.recording, call.innermost = True, None, None
    if (name := captures.drawn_from()) is not None:
        refuse_frozen(name)

    inputs = [*(term.identity() for term in terms), *(d.value for d in draws), *seeds.values()]
    graph = Graph({str(i): x for i, x in enumerate(inputs)}, recording.nodes, outputs + gradients)
    forms = [_form_of(term.data) for term in results.terms]
    aliases = [(i, x) for i, x in enumerate(signature.arrays) if id(x) in captures.arrays]
    stored = results.stored
    del result, results, inner, inner_args, inner_kwargs, boundary, variables, tracers, terms
    captures.watch(recording.borrowed)
    return Record(graph, effects, stored, draws, forms, varied, seeds, captures, aliases, call)


def _form_of(x: Array) -> Callable[[Array], Array]:
    if isinstance(x, np.generic):
        return lambda output: to_host(output)[()]
    return (lambda output: output) if on_device(x) else to_host


def _stand_in(x: Any, recording: Recording, region: Region) -> Tracer:
    tracer = Tracer(recording.unknown(x.term.data if type(x) is Tracer else x), region)
    tracer.lock = x.root.lock if type(x) is Tracer else "it is read-only" * is_read_only(x)
    return tracer


def _record_backward(
    recording: Recording, variables: Variables, results: Sequence[Term], region: Region
) -> tuple[dict[int, Value], list[Value]]:
    flowing = {i: term for i, term in enumerate(results) if variables.tape in term.tapes}
    if not flowing:
        return {}, []
    forward: list[Node] = recording.nodes
    for node in forward:  # also those of a gradient that the function itself takes
        node.backward_of = None
    count = len(forward)
    seeds = {
        i: recording.unknown(zeros(t.data.shape, t.dtype, device_of(t.data)))
        for i, t in flowing.items()
    }
    given = [(flowing[i].identity(), Tracer(seed, region)) for i, seed in seeds.items()]
    gradients = variables.pull_back(reversed(variables.tape.steps), given)
    variables.tape.steps.clear()
    for node in recording.nodes[count:]:
        node.backward_of = node.backward_of or node.op
    return {i: seed.identity() for i, seed in seeds.items()}, [
        recording.value(g.term) for g in gradients
    ]


class _Results:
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
            for container, changed, _ in stores
            for key, child in changed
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


def _changes(old: dict[Any, Any], new: dict[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
    changed = {key: child for key, child in new.items() if key not in old or old[key] is not child}
    return changed, [key for key in old if key not in new]
