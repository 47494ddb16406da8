"""Excuse the overflows that a saturating op absorbs, as `tanh` absorbs the cube inside a GELU."""

import numpy as np

from amp.auditor.subject import Event, Key
from amp.auditor.trials import Bench, Reference
from amp.auditor.verdict import Criterion, compare
from amp.base.formats import normal_range, parse_format

_STEPS = 5
"""How many ops before a saturating one are looked at."""
_HARMLESS = 0.1
"""The share of the tolerance that forcing the overflows may cost."""


class _Overflowing(Reference):
    """Observes a float32 run, and turns the large elements of some values into infinities."""

    def __init__(self, keys: set[Key], ceiling: float) -> None:
        super().__init__(recording=False)
        self._keys, self._ceiling = keys, ceiling

    def see(self, event: Event, values: np.ndarray) -> None:
        if event.key in self._keys:
            values[np.abs(values) > self._ceiling] *= np.inf


def excuse(bench: Bench, dtype: str, criterion: Criterion) -> list[str]:
    """Mark the large values before saturating ops as absorbed, if an experiment confirms it.

    Every element that is within the headroom is made to overflow, and no output or gradient may
    change. It returns the notes for the report.
    """
    ceiling = normal_range(parse_format(dtype))[1] / bench.headroom
    suspects = [_large_before_saturation(reference, ceiling) for reference in bench.references]
    for batch, keys in enumerate(suspects):
        if keys:
            outputs = bench.run_float32(batch, _Overflowing(keys, ceiling))
            errors = compare(outputs, bench.references[batch].outputs, batch, criterion)
            if any(error.excess > _HARMLESS for error in errors):
                return []
    events = []
    for reference, keys in zip(bench.references, suspects, strict=True):
        for key in (key for key in reference.events if key in keys):
            reference.values[key].is_absorbed = True
            events.append(reference.events[key])
    return [
        f"In {dtype}, {event.op} at {event.place} may overflow, but a saturating op absorbs that: "
        "forcing it to overflow changed no result."
        for event in events[:1]
    ]


def _large_before_saturation(reference: Reference, ceiling: float) -> set[Key]:
    """Return the results above `ceiling` that lie a few ops before a saturating one."""
    events, found = reference.events, set[Key]()
    front = [event for event in events.values() if event.saturates]
    for _ in range(_STEPS):
        keys = {key for event in front if not event.flops for key in event.sources}
        front = [events[key] for key in keys if key in events and events[key].role == "result"]
        found |= {event.key for event in front if reference.values[event.key].largest > ceiling}
    return found
