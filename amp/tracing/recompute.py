"""`recompute` frees what a function's gradient needs, and computes it again when it is read.

The function's steps stay on the tape, so its gradients are summed just as they would be without.
Only the arrays that the steps saved are dropped. The first one that is read brings them all back.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from amp.base.arguments import flag
from amp.base.devices import on_device
from amp.base.formats import Array
from amp.base.sites import Site, caller
from amp.ir.graph import Graph, Node, Value, asked_dtype
from amp.passes.autodiff import CustomStep, Step
from amp.passes.dead_code import remove_dead_code
from amp.passes.fusible import barrier
from amp.primitives import Kind, subgraphs
from amp.primitives.accumulation import UPDATES
from amp.tracing.bind import bind_as, run_node
from amp.tracing.boundary import check_traceable
from amp.tracing.context import (
    OBSERVERS,
    OUTSIDE,
    REGION,
    Region,
    TracedCall,
    current_region,
    setting,
)
from amp.tracing.saved import owner, saved_by
from amp.tracing.steps import keep
from amp.tracing.tape import Tape
from amp.tracing.term import Dropped, Term
from amp.tracing.tracer import Tracer
from amp.tracing.updates import update_as
from amp.tracing.working_copies import in_working_copy

P = ParamSpec("P")
R = TypeVar("R")

_serials = itertools.count()


def recompute(fn: Callable[P, R], *, offload: bool = False) -> Callable[P, R]:
    """Under a gradient, keep only what enters `fn`, and run its ops again in the backward pass.

    The gradients are the same to the bit. `fn` itself is called once, so its random draws, choices
    and side effects are not repeated. With `offload`, CuPy activations wait in pinned host memory.

    >>> import amp, numpy as np
    >>> block = recompute(lambda x: np.tanh(np.tanh(x)))
    >>> amp.grad(lambda x: block(x).sum())(np.zeros(2))
    array([1., 1.])
    """
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(recompute(fn.__func__, offload=offload))
    check_traceable(fn, "recompute")
    flag("offload", offload)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        call = current_region().call
        tapes = [tape for tape in call.tapes if tape.open]
        if not tapes:
            return fn(*args, **kwargs)
        if recording := call.recording:
            start = len(recording.nodes)
            result = fn(*args, **kwargs)
            recording.enclose(start, subgraphs.recompute, {})
            return result
        segment = Segment(tapes, caller())
        with setting(OBSERVERS, (*OBSERVERS.get(), segment)):
            result = fn(*args, **kwargs)
        steps = segment.drop()
        if offload:
            _offload([segment.holder, *steps], call)
        return result

    return wrapper


class _Awaited(Dropped):
    __slots__ = ("__weakref__",)


class Segment:
    """A segment holds the ops of one call of a recomputed function, which it is shown in turn."""

    allows_donation = True
    """It reads no operand of an update, so that update may be done in place."""

    def __init__(self, tapes: Sequence[Tape], site: Site) -> None:
        self._nodes: list[Node] = []
        self._strides: dict[Value, tuple[int, ...]] = {}
        """The strides of each value that can be made again."""
        self._held: dict[Any, Any] = {}
        self.holder = CustomStep("recompute", (), (), lambda _: (), self._held, site)
        """This step has the held operands, where a write or an outer `recompute` finds them."""
        self._awaited: weakref.WeakValueDictionary[Value, Term] = weakref.WeakValueDictionary()
        for tape in tapes:
            tape.steps.append(self.holder)
        self._starts = {tape: len(tape.steps) for tape in tapes}

    def __call__(self, node: Node, operands: Sequence[Term], out: Term) -> None:
        is_access = node.op.kind is Kind.MOVEMENT or node.op in UPDATES
        if is_access and in_working_copy(operands[0]) and not self._can_make(operands[0]):
            return  # what reads the result holds that, and not the whole array
        for term in operands:
            if not self._can_make(term) and term.value not in self._held:
                self._held[term.value] = _held(term)
        if _is_choice(node):
            self._held[node.output] = _held(out)
        else:
            self._nodes.append(node)
            self._strides[node.output] = out.data.strides

    def drop(self) -> list[Step | CustomStep]:
        """Let go of what the segment's steps saved and it can make again, and return the steps."""
        steps = [step for tape, start in self._starts.items() for step in tape.steps[start:]]
        self._starts.clear()
        for tracer in saved_by(steps):
            term = tracer.term
            if not isinstance(term, Dropped) and self._can_make(term):
                awaited = self._awaited.get(term.identity()) or _Awaited(term, self._restore)
                tracer._term = self._awaited[term.identity()] = awaited
        for value in self._held.keys() - self._graph().inputs.values():
            del self._held[value]
        return steps

    def _can_make(self, term: Term) -> bool:
        """Return whether the segment makes `term`, in the layout on which a sum's order depends."""
        value = term.identity()
        return value not in self._held and self._strides.get(value, 0) == getattr(
            term.data, "strides", 1
        )

    def _graph(self) -> Graph:
        """Return the graph that computes the dropped values from the held ones."""
        nodes = [node for node in self._nodes if node.output not in self._held]
        nodes = remove_dead_code(Graph({}, nodes, list(self._awaited))).nodes
        held = dict.fromkeys(x for node in nodes for x in node.inputs if x in self._held)
        return Graph.of(held, nodes, list(self._awaited))

    def _restore(self) -> None:
        awaited, graph = dict(self._awaited), self._graph()
        region = Region(current_region().call, backward_of=self.holder)
        with setting(REGION, region), setting(OBSERVERS, ()):
            held = [_off_tape(self._held[x], region) for x in graph.inputs.values()]
            for value, made in zip(graph.outputs, graph.evaluate(held, _rerun(graph)), strict=True):
                awaited[value].data = made.term.data
                if region.call.recording is not None:
                    region.call.recording.redefine(value, made.term)
        self._held.clear()


def _rerun(graph: Graph) -> Callable[[Node, Sequence[Array]], Array]:
    """Return a function that runs the graph's nodes, and updates an array in place if it can."""
    last_readers: dict[Value, Node | None] = {x: node for node in graph.nodes for x in node.inputs}
    last_readers |= dict.fromkeys(graph.outputs)

    def run(node: Node, operands: Sequence[Array]) -> Array:
        if node.op in UPDATES:
            donate = last_readers[node.inputs[0]] is node
            dtype = asked_dtype(node.op, node.output)
            return update_as(dtype, node.op, *operands, index=node.attrs["index"], donate=donate)
        made = run_node(node, operands)
        return Tracer(keep(made.term).term, made.region) if in_working_copy(made.term) else made

    return run


def _held(term: Term) -> Any:
    """Return what is kept of an operand, without the casts that its term has cached."""
    kept = keep(term)
    if type(kept) is not Tracer or term.borrowed:
        return kept
    return Tracer(term.holding(term.data), OUTSIDE)


def _offload(steps: Sequence[Step | CustomStep], call: TracedCall) -> None:
    """Move saved arrays to the host, but not the caller's own, which stay on the GPU anyway."""
    callers = {id(owner(array)) for array in call.arguments}
    moved: dict[Value, Term] = {}
    for tracer in saved_by(steps):
        term = tracer.term
        if isinstance(term, Dropped) or not on_device(term.data) or id(owner(term.data)) in callers:
            continue
        if term.data.flags.c_contiguous:
            tracer._term = moved[term.identity()] = moved.get(term.identity()) or _on_host(term)


def _on_host(term: Term) -> Term:
    """Return `term` offloaded. Both copies are queued on the stream, and nothing waits for them."""
    from amp.backends.cuda.download import Download

    download = Download(term.data)

    def upload() -> None:
        reference().data = download.upload()  # type: ignore[union-attr]

    reference = weakref.ref(dropped := _Awaited(term, upload))
    return dropped


def _off_tape(x: Any, region: Region) -> Array:
    if type(x) is not Tracer:
        return x
    term = x.term.holding(x.term.data)
    term.tapes = ()
    bare = Tracer(term, region)
    if region.call.recording is None:
        return bare
    return bind_as(None, barrier, bare, serial=("recompute", next(_serials)))


def _is_choice(node: Node) -> bool:
    """Return whether the node picks indices, as `argmax` does.

    Its result is small, and is kept, because a GPU need not repeat a sum to the last bit.
    """
    return node.op.discrete and node.op.kind is Kind.OTHER
