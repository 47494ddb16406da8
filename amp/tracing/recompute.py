"""`recompute`: let go of what a function's gradient needs, and make it again from the record.

The function's steps stay on the tape, so its gradients are summed just as they would be without.
Only the arrays that the steps saved are dropped. The first one that is read brings them all back.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from amp.base.arguments import flag
from amp.base.devices import on_device
from amp.base.formats import Array
from amp.base.sites import caller
from amp.ir.graph import Graph, Node, Value, asked_dtype
from amp.passes.autodiff import CustomStep, Step
from amp.passes.dead_code import remove_dead_code
from amp.passes.fusible import barrier
from amp.primitives import Kind
from amp.tracing.bind import bind_as
from amp.tracing.boundary import check_traceable
from amp.tracing.context import OBSERVERS, OUTSIDE, REGION, Call, Region, current_region, setting
from amp.tracing.tape import keep, owner
from amp.tracing.term import Dropped, Term
from amp.tracing.tracer import Tracer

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
        segment = _Segment()
        for tape in tapes:
            tape.steps.append(segment.holder)
        starts = [len(tape.steps) for tape in tapes]
        with setting(OBSERVERS, (*OBSERVERS.get(), segment.see)):
            result = fn(*args, **kwargs)
        steps = [step for tape, at in zip(tapes, starts, strict=True) for step in tape.steps[at:]]
        segment.drop(steps)
        if offload and call.recording is None:
            _offload([segment.holder, *steps], call)
        return result

    return wrapper


class _Awaited(Dropped):
    __slots__ = ("__weakref__",)


class _Segment:
    """The ops of one call."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._strides: dict[Value, tuple[int, ...]] = {}
        """Of the values that can be made again."""
        self._held: dict[Any, Any] = {}
        self.holder = CustomStep("recompute", (), (), lambda _: (), self._held, caller())
        """Has the held operands on the tape, where a write or an outer `recompute` finds them."""
        self._awaited: weakref.WeakValueDictionary[Value, Term] = weakref.WeakValueDictionary()

    def see(self, node: Node, operands: Sequence[Term], out: Term) -> None:
        for term in operands:
            if not self._can_make(term) and term.value not in self._held:
                self._held[term.value] = _held(term)
        if _is_choice(node):
            self._held[node.output] = _held(out)
        else:
            self._nodes.append(node)
            self._strides[node.output] = out.data.strides

    def drop(self, steps: Sequence[Step | CustomStep]) -> None:
        for tracer in (tracer for step in steps for tracer in _saved_by(step)):
            term = tracer.term
            if not isinstance(term, Dropped) and self._can_make(term):
                awaited = self._awaited.get(term.identity()) or _Awaited(term, self._restore)
                tracer._term = self._awaited[term.identity()] = awaited
        needed = {x for node in self._needed() for x in node.inputs}
        for value in self._held.keys() - needed:
            del self._held[value]

    def _can_make(self, term: Term) -> bool:
        """A write may have laid a value out anew, and the order of a sum follows the layout."""
        value = term.identity()
        return value not in self._held and self._strides.get(value, 0) == getattr(
            term.data, "strides", 1
        )

    def _needed(self) -> list[Node]:
        nodes = [node for node in self._nodes if node.output not in self._held]
        return remove_dead_code(Graph({}, nodes, list(self._awaited))).nodes

    def _restore(self) -> None:
        awaited, nodes = dict(self._awaited), self._needed()
        last_reader = {x: node for node in nodes for x in node.inputs}
        region = Region(current_region().call, backward_of=self.holder)
        recording = region.call.recording
        with setting(REGION, region), setting(OBSERVERS, ()):
            made = {x: _off_tape(self._held[x], region) for x in last_reader if x in self._held}
            for node in nodes:
                operands = [made[x] for x in node.inputs]
                result = bind_as(
                    asked_dtype(node.op, node.output), node.op, *operands, **node.attrs
                )
                made[node.output] = result
                if (term := awaited.get(node.output)) is not None:
                    term.data = result.term.data
                    if recording is not None:
                        recording.redefine(node.output, result.term)
                for x in node.inputs:
                    if last_reader[x] is node:
                        made.pop(x, None)
        self._held.clear()


def _held(term: Term) -> Any:
    """Without the casts that `term` has cached."""
    kept = keep(term)
    return Tracer(kept.term.holding(kept.term.data), OUTSIDE) if type(kept) is Tracer else kept


def _offload(steps: Sequence[Step | CustomStep], call: Call) -> None:
    """The caller's own arrays, the weights among them, would stay on the GPU anyway."""
    callers = {id(owner(array)) for array in call.arguments}
    moved: dict[Value, Term] = {}
    for tracer in (tracer for step in steps for tracer in _saved_by(step)):
        term = tracer.term
        if isinstance(term, Dropped) or not on_device(term.data) or id(owner(term.data)) in callers:
            continue
        if term.data.flags.c_contiguous:
            tracer._term = moved[term.identity()] = moved.get(term.identity()) or _on_host(term)


def _on_host(term: Term) -> Term:
    """Both copies are queued on the current stream, and nothing waits for them."""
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
    """Such as an argmax. It is small, and kept, since a GPU need not repeat a sum to the bit."""
    return node.op.discrete and node.op.kind is Kind.OTHER


def _saved_by(step: Step | CustomStep) -> Iterator[Tracer]:
    for item in step.saved.values():
        yield from (x for x in (item if type(item) is tuple else (item,)) if type(x) is Tracer)
