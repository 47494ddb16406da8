"""Check the reference of a NumPy function against what the function gives without amp.

The reference is a traced run in float32. It is wrong if the function needs float64 values that
autocast narrows, or if the function notices its tracers and does something else.
"""

from collections.abc import Sequence

import numpy as np

from amp.auditor.measure import relative_error
from amp.auditor.report import Report
from amp.auditor.subject import Key, Output
from amp.auditor.traced import TracedSubject
from amp.auditor.trials import REPEATABLE, Bench, Reference, Trial, is_repeatable
from amp.auditor.verdict import Criterion, OutputError, compare
from amp.base.formats import FLOAT32

_DIFFERS = (
    "The function gives another answer under tracing than without amp, whatever the precision. "
    "Look for code that tells a tracer from an array, such as `type(x) is np.ndarray`, and use "
    "`isinstance` there."
)


def vet(subject: TracedSubject, bench: Bench, blank: Trial) -> Report | None:
    """Take the reference in float64 if it needs that, or return a report if tracing changes it."""
    bench.count()
    criterion = blank.criterion.by_l2()
    for batch in range(subject.batches):
        traced = bench.references[batch]
        # After the function's own 16-bit cast, plain NumPy stays in 16 bits, and is no reference.
        if any(event.rounded_to for event in traced.events.values()):
            continue
        plain = subject.run_untraced(batch, FLOAT32)
        gaps = compare(traced.outputs, plain, batch, REPEATABLE)
        if len(gaps) == len(traced.outputs) and is_repeatable(gaps, criterion):
            bench.reproduced.add(batch)  # never with gradients, which a plain run lacks
        if not (apart := {x.name for x in gaps if not x.passed}):
            continue
        plain = _determined(subject, bench, batch, [x for x in plain if x.name in apart])
        if plain and not subject.in_float64:
            promoted = _promoted(subject, bench, batch)
            if not _failing(promoted.outputs, plain, batch, REPEATABLE):
                if not _only_masks_differ(traced, promoted):
                    subject.in_float64 = True
                    bench.record()
                continue
        if errors := _failing(traced.outputs, plain, batch, criterion):
            given = Trial(blank.policy, criterion, list(errors.values()))
            report = Report(subject.name, "unfixable", given, bench.headroom, None, runs=bench.runs)
            report.notes = [_DIFFERS, *subject.notes]
            return report
    return None


def _failing(
    actual: Sequence[Output], expected: Sequence[Output], batch: int, criterion: Criterion
) -> dict[str, OutputError]:
    return {x.name: x for x in compare(actual, expected, batch, criterion) if not x.passed}


def _determined(
    subject: TracedSubject, bench: Bench, batch: int, plain: list[Output]
) -> list[Output]:
    """Return the outputs that come out the same in a second run, and from float64 arguments.

    The rest are random or turn on float32's roundings, so any two sound runs may differ in them.
    """
    for least in (FLOAT32, np.dtype(float)):
        bench.count()
        unsteady = _failing(subject.run_untraced(batch, least), plain, batch, REPEATABLE)
        plain = [output for output in plain if output.name not in unsteady]
    return plain


def _promoted(subject: TracedSubject, bench: Bench, batch: int) -> Reference:
    """Record a traced run in which NumPy's promotion holds."""
    promoted, subject.in_float64 = Reference(), True
    promoted.outputs = bench.run_float32(batch, promoted)
    subject.in_float64 = False
    return promoted


def _only_masks_differ(narrow: Reference, wide: Reference) -> bool:
    """Return whether two runs agree in every value that no mask comes before.

    In a row that is masked whole, as padding is, float64 keeps the scores beside a -1e9 and float32
    does not. Neither result means anything.
    """
    masked: set[Key] = set()
    for key, value in wide.values.items():
        if value.mask or not masked.isdisjoint(wide.events[key].sources):
            masked.add(key)
        elif (other := narrow.values.get(key)) and other.shape == value.shape:
            finite = np.isfinite(value.sample)
            actual, expected = (x.sample[finite].astype(complex) for x in (other, value))
            if relative_error(actual, expected) > REPEATABLE.rtol:
                return False
    return bool(masked)
