"""A feed is an input that is no argument. Each replay fetches the feeds in recorded order."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.base import trees
from amp.base.formats import Array
from amp.tracing.context import Feed, Region, current_region
from amp.tracing.escapes import refuse_compiling
from amp.tracing.mirror import copy_with
from amp.tracing.term import is_plain_array
from amp.tracing.tracer import Tracer


class Live:
    """Compiled code reads the state of such an object afresh, through `at_each_call`."""


def feed(
    fetch: Callable[..., Sequence[Array]], examples: Sequence[Array], region: Region
) -> list[Tracer]:
    """Return tracers for the arrays that `fetch` will give, which are like `examples`."""
    recording = region.call.recording
    assert recording is not None
    terms = list(map(recording.unknown, examples))
    recording.feeds.append(Feed(fetch, [term.identity() for term in terms]))
    return [Tracer(term, region) for term in terms]


def at_each_call(read: Callable[[], Any]) -> Any:
    """Return `read()`, a number or a tree of arrays, which compiled code reads at each call."""
    value, region = read(), current_region()
    if region.call.recording is None:
        return value
    if isinstance(value, int | float):
        kind = np.float32 if isinstance(value, float) else np.int64
        return feed(lambda _: [kind(read())], [kind(value)], region)[0]

    def arrays(tree: Any) -> list[Array]:
        return list(filter(is_plain_array, trees.flatten(tree)[0]))

    tracers = feed(lambda _: arrays(read()), arrays(value), region)
    for tracer in tracers:
        tracer.lock = "it is not an argument of the function that amp.compile is recording"
    by_id = dict(zip(map(id, arrays(value)), tracers, strict=True))
    return copy_with(value, lambda x: id(x) in by_id, lambda x: by_id[id(x)])


def refuse_recording(method: str) -> None:
    """Raise if `compile` is recording, since a replay would not have the effect of `method`."""
    if current_region().call.recording is not None:
        remedy = "Compile the loss alone, as in `opt.minimize(amp.compile(loss), ...)`."
        refuse_compiling(f"{method} is called here", remedy)
