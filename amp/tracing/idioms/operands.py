"""Look into the lists and tuples among a NumPy function's arguments."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from amp.base.containers import rebuilt
from amp.tracing.tracer import Tracer

SEQUENCES = frozenset({list, tuple, deque})


def arrays_in(items: Iterable[Any]) -> list[Any]:
    """Return the arrays and tracers among `items`, and in the sequences among them."""
    found: list[Any] = []
    for x in items:
        if type(x) in SEQUENCES:
            found += () if {int, float}.issuperset(map(type, x)) else arrays_in(x)
        elif type(x) is Tracer or isinstance(x, np.ndarray):
            found.append(x)
    return found


def mapped(visit: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (list, deque):
        return [mapped(visit, item) for item in x]
    return rebuilt(x, lambda item: mapped(visit, item)) if isinstance(x, tuple) else visit(x)
