"""Find the ops that cause a failure, as opposed to those that only pass its error on."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from amp.auditor import suspects
from amp.auditor.measure import Reading
from amp.auditor.search import Search
from amp.auditor.subject import Event, Key, Phase, Place
from amp.auditor.trials import Trial
from amp.base.formats import FLOAT32, normal_range
from amp.policy.site_entry import SiteEntry

_LONG_CHAIN = 16


@dataclass(frozen=True)
class Finding:
    """Describes one line or node that is at fault, however many times it ran."""

    kind: str
    phase: Phase
    op: str
    place: Place
    message: str
    entries: tuple[SiteEntry, ...] = ()
    """The site entries of the fix that this finding explains."""
    severity: tuple[int, float] = (0, 0.0)
    count: int = 1

    @property
    def site(self) -> str:
        return self.place.site

    @property
    def name(self) -> str:
        """The ONNX node's name or the PyTorch module's path. It is empty for a NumPy function."""
        return self.place.name

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


def findings(given: Trial, search: Search, headroom: float) -> list[Finding]:
    """Return the findings, worst first.

    A forward overflow is always reported, and anything else only if the fix needs an entry for it.
    """
    needed = search.entries
    found = list(_range_findings(given, headroom, needed, ("overflow", "headroom")))
    for later in search.measured[1:]:  # A mask is a suspect only once the other overflows are gone.
        exposed = _range_findings(later, headroom, _unexplained(needed or [], found), ("overflow",))
        found += (finding for finding in exposed if finding.entries)
    evidence = search.measured[-1]
    rest = None if needed is None else _unexplained(needed, found)
    if search.spread:
        found += (_spread_finding(evidence, given, entry, needed or []) for entry in rest or ())
    elif rest or (rest is None and not evidence.passed):
        found += _range_findings(evidence, headroom, rest, ("underflow",))
        blame = suspects.blame_by_entry(evidence)
        for entry in _unexplained(needed or [], found):
            found.append(_precision_finding(evidence, given, entry, blame.get(entry, 0)))
    return _grouped(found)


def broken_in_float32(event: Event) -> Finding:
    if event.rounded_to is not None:
        message = f"an explicit cast overflows {event.rounded_to}, and no policy overrides one"
        return Finding("overflow", event.phase, event.op, event.place, message)
    message = f"{_subject(event)} gives an inf or a NaN in float32 too"
    return Finding("nonfinite", event.phase, event.op, event.place, message)


def beyond_float32(trial: Trial) -> list[Finding]:
    """Name the op at which a float32 run first departs from a float64 reference."""
    batch = trial.worst.batch
    readings, flow = trial.readings[batch], suspects.shares(trial)[batch]
    harmful = [reading for key, reading in readings.items() if flow.get(key)]
    limit = min(trial.criterion.l2_rtol, max((r.error for r in harmful), default=0))
    if (reading := next((r for r in harmful if r.error >= limit), None)) is None:
        return []
    event = reading.event
    if reading.largest > event.limit:
        kind, cause = "overflow", f"its largest value, {reading.largest:.3g}, overflows float32"
    else:
        kind = "choice" if reading.changed else "cancellation" if event.adds else "precision"
        cause = f"in float32 it has error {reading.error:.2g}"
    message = f"{_subject(event)} needs float64: {cause}"
    return [Finding(kind, event.phase, event.op, event.place, message)]


def _unexplained(entries: list[SiteEntry], found: list[Finding]) -> list[SiteEntry]:
    return [entry for entry in entries if not any(entry in f.entries for f in found)]


def _range_findings(
    trial: Trial, headroom: float, needed: list[SiteEntry] | None, kinds: tuple[str, ...]
) -> Iterator[Finding]:
    for readings, flow in zip(trial.readings, suspects.shares(trial), strict=True):
        for root, members in _clusters(readings, headroom, kinds).items():
            reading, first = readings[root], readings[root].event
            # Where a chain comes close and then overflows, name the op that crosses the limit.
            worst = max(members, key=lambda member: member.largest)
            kind = suspects.hazard(worst, headroom) or ""
            if kind == "overflow" and reading.largest <= first.limit:
                reading = next(x for x in members if x.largest > x.event.limit)
            event = reading.event
            touched = {entry for member in members for entry in member.event.entries}
            entries = tuple(entry for entry in needed or () if entry in touched)
            weight = max(flow.get(member.event.key, 0) for member in members)
            certain = kind != "underflow" and event.phase == "forward" and not reading.mask
            if certain or entries or (needed is None and (kind == "overflow" or weight > 0.01)):
                severity = _range_severity(kind, reading, weight)
                message = _range_message(kind, reading, trial, headroom)
                if set(entries) & set(first.entries) - set(event.entries):
                    message += f", after {_subject(first)} at {first.place} comes close"
                yield Finding(kind, event.phase, event.op, event.place, message, entries, severity)


def _clusters(
    readings: dict[Key, Reading], headroom: float, kinds: tuple[str, ...]
) -> dict[Key, list[Reading]]:
    """Group the values that have these hazards by the first such value upstream of them."""
    roots: dict[Key, Key] = {}
    clusters: dict[Key, list[Reading]] = {}
    for key, reading in readings.items():
        event = reading.event
        upstream = [
            roots[source]
            for source in event.sources
            if source in roots and readings[source].event.phase == event.phase
        ]
        if suspects.hazard(reading, headroom) in kinds:
            roots[key] = upstream[0] if upstream else key
            clusters.setdefault(roots[key], []).append(reading)
        elif upstream and event.rounded_to is None:  # A float32 op passes the value on.
            first = readings[upstream[0]]
            as_small = reading.largest <= first.largest
            as_large = reading.largest >= min(first.largest, first.event.limit)
            if as_small if "underflow" in kinds else as_large:
                roots[key] = upstream[0]
    return clusters


def _range_severity(kind: str, reading: Reading, weight: float) -> tuple[int, float]:
    if kind == "underflow":
        return 1, weight
    rank = 0 if kind == "headroom" else 3 if reading.event.phase == "forward" else 2
    return rank, reading.largest / reading.event.limit


def _range_message(kind: str, reading: Reading, trial: Trial, headroom: float) -> str:
    event = reading.event
    subject, dtype = _subject(event), event.rounded_to or FLOAT32
    at = f" at a loss scale of {trial.scale:g}" if event.phase == "backward" else ""
    figures = f"(largest value {reading.largest:.3g}, limit {reading.event.limit:g})"
    if kind == "overflow":
        return f"{subject} overflows {dtype}{at} {figures}"
    if kind == "headroom":
        return f"{subject} is within a factor {headroom:g} of overflowing {dtype} {figures}"
    return (
        f"{subject} underflows {dtype}{at} ({reading.underflow:.0%} of its values are far below "
        f"{normal_range(dtype)[0]:.2g})"
    )


def _precision_finding(evidence: Trial, given: Trial, entry: SiteEntry, blame: float) -> Finding:
    """Explain an entry whose values are all in range, by finding where their rounding matters."""
    trial = evidence if _rounded_by(entry, evidence) else given
    own = _rounded_by(entry, trial)
    forward = [(batch, r) for batch, r in own if r.event.phase == "forward"] or own
    batch, reading = max(forward, key=lambda pair: pair[1].own_error)
    readings, event = trial.readings[batch], reading.event
    mine = {r.event.key for i, r in forward if i == batch}
    links = sum(not mine.isdisjoint(readings[key].event.sources) for key in mine)
    crowding = [r for _, r in own if r.event.phase == "backward" and r.largest * 4 > r.event.limit]
    rounds = _rounds(event)

    if links >= _LONG_CHAIN and event.adds == "two":
        drift = max(readings[key].error for key in mine)
        kind, message = "accumulation", f"{rounds} at each step, so the total drifts by {drift:.2g}"
    elif shows := _amplifier(readings, mine, suspects.shares(trial)[batch]):
        where = f"{_subject(shows.event)} at {shows.event.place}"
        if shows.changed:
            changed = f"{shows.changed} of the {shows.size} results"
            kind, message = "choice", f"{rounds}, which changes {changed} of {where}"
        else:
            kind = "cancellation" if shows.event.adds else "precision"
            growth = f"an error of {reading.own_error:.1g} that grows to {shows.error:.2g}"
            message = f"{rounds}, with {growth} in {where}"
    elif crowding:
        kind, event = "overflow", crowding[0].event
        message = f"{_subject(event)} holds the loss scale at {trial.scale:g}, so others underflow"
    else:
        kind, message = "precision", f"{rounds}, which is enough to miss the tolerance"
    count = sum(r.event.role == "result" for _, r in forward) or 1
    return Finding(kind, event.phase, event.op, event.place, message, (entry,), (1, blame), count)


def _spread_finding(
    evidence: Trial, given: Trial, entry: SiteEntry, needed: list[SiteEntry]
) -> Finding:
    """Explain an entry as one of many small errors, ranked by the search and not by blame."""
    event = (_rounded_by(entry, evidence) or _rounded_by(entry, given))[-1][1].event
    message = f"{_rounds(event)}, as one of many whose errors add up"
    severity = (1, -needed.index(entry))
    return Finding("precision", event.phase, event.op, event.place, message, (entry,), severity)


def _rounded_by(entry: SiteEntry, trial: Trial) -> list[tuple[int, Reading]]:
    pairs = ((i, reading) for i, batch in enumerate(trial.readings) for reading in batch.values())
    return [(i, r) for i, r in pairs if entry in r.event.entries and r.event.rounded_to]


def _amplifier(
    readings: dict[Key, Reading], start: set[Key], flow: dict[Key, float]
) -> Reading | None:
    """Return the op between `start` and a failing output that magnifies the error most."""
    reached, best, largest_gain = set(start), None, 4.0
    for key, reading in readings.items():
        if reached.isdisjoint(reading.event.sources):
            continue
        reached.add(key)
        if reading.changed and (flow.get(key) or not any(flow.values())):
            return reading
        incoming = suspects.incoming_error(reading, readings)
        if flow.get(key) and 0 < incoming < math.inf and reading.error / incoming > largest_gain:
            best, largest_gain = reading, reading.error / incoming
    return best


def _rounds(event: Event) -> str:
    is_tf32 = event.rounded_to == FLOAT32
    return f"{event.op} rounds " + ("its factors to TF32" if is_tf32 else f"to {event.rounded_to}")


def _subject(event: Event) -> str:
    prefixes = {"result": "", "operand": "an operand of ", "gradient": "the gradient of "}
    return prefixes[event.role] + event.op


def _grouped(found: Iterable[Finding]) -> list[Finding]:
    merged: dict[tuple[str, str, tuple[str, ...]], Finding] = {}
    for f in sorted(found, key=lambda finding: finding.severity, reverse=True):
        key = (f.site, f.name, f.place.path)
        worst = merged.get(key) or dataclasses.replace(f, count=0)
        is_repeat = (f.kind, f.phase, f.op) == (worst.kind, worst.phase, worst.op)
        entries = tuple(dict.fromkeys(worst.entries + f.entries))
        count = worst.count + f.count if is_repeat else worst.count
        merged[key] = dataclasses.replace(worst, entries=entries, count=count)
    return list(merged.values())
