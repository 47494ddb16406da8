"""Give values to the arrays that a recording leaves in captured state, as eager code would."""

from typing import Any

from amp.base.containers import reachable
from amp.compiling.reach import Reach
from amp.compiling.recording import Recording
from amp.tracing.context import OUTSIDE, TracedCall
from amp.tracing.idioms import Buffer
from amp.tracing.term import Term
from amp.tracing.tracer import Tracer


def keep_leftovers(reach: Reach, recording: Recording, call: TracedCall, draws: bool) -> str | None:
    """Let the arrays in `reach` outlive the call, if no argument affects them.

    Those that come from random draws are kept only with `draws`. Return the name of one that was,
    since the graph would draw it again and so cannot stand for a later call.
    """
    found = [*reach.found.values()]
    found += [(c.name, x) for c in reach.caches for _, x in reachable(tuple(c.results))]
    drawn: dict[int, tuple[str, Any]] = {}

    def value_of(name: str, tracer: Tracer) -> Any:
        if not recording.is_unknown(term := tracer.term):
            return term.data
        if not draws or (value := recording.drawn_value(term)) is None:
            return None
        drawn[id(tracer)] = name, value
        return value

    ours = [(name, x) for name, x in found if type(x) is Tracer and x.region.call is call]
    values = [(x, value_of(name, x)) for name, x in ours]
    for name, x in found:
        if type(x) is Buffer and x.memory and x.is_cut_off and x.memory in call.cut_off:
            root = x.tracer().root
            if (value := value_of(name, root)) is not None:
                root._term = Term(value) if id(root) in drawn else root._term
                x.memory.restore()
    for tracer, value in values:
        if value is not None:
            tracer._term, tracer.origin, tracer.region = Term(value), None, OUTSIDE
    for link in [*reach.links, *(link for cache in reach.caches for link in cache.links)]:
        if link.put and id(link.value) in drawn:
            link.put(drawn[id(link.value)][1])
    return next((name for name, _ in drawn.values()), None)
