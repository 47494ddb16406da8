"""Search for the smallest set of ops that must stay in float32."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from amp.auditor import suspects
from amp.auditor.survey import survey
from amp.auditor.trials import Bench, Trial
from amp.policy.site_entry import SiteEntry

_FEW = 16
"""If the cause is not among this many of the most blamed entries, the search runs a survey."""
_MANY = 64
"""It takes too long to add and drop more entries than this one by one."""


@dataclass
class Search:
    entries: list[SiteEntry] | None
    """The entries of the fix, or None if no set passes. Unless `spread`, each one is needed."""
    verified: Trial
    """The trial of those entries, or of all candidates if no set passes."""
    evidence: Trial
    """A measured run in which no overflow hides the other errors."""
    spread: bool = False
    """Whether the error comes from many ops, so that whole stretches are kept in float32."""


class _Trials:
    """Runs each set of entries once."""

    def __init__(self, bench: Bench, given: Trial) -> None:
        self._bench, self._given = bench, given
        self._made = {frozenset[SiteEntry](): given}

    def __call__(self, entries: Sequence[SiteEntry], measured: bool = False) -> Trial:
        known, given = self._made.get(key := frozenset(entries)), self._given
        if known is None or (measured and not any(known.readings)):
            policy = dataclasses.replace(given.policy, sites=(*given.policy.sites, *entries))
            self._made[key] = self._bench.trial(policy, given.rtol, measured=measured)
        return self._made[key]


def search(bench: Bench, given: Trial) -> Search:
    """Add entries, likeliest and cheapest first, until the model passes; then drop the needless."""
    trial = _Trials(bench, given)
    chosen = certain = _out_of_range(given, bench.headroom)
    evidence = trial(chosen, measured=True)
    queue = [entry for entry in _ranked(evidence) if entry not in chosen]
    count = 1
    while queue and not trial(chosen).passed:
        if count >= _FEW and len(queue) > _MANY and trial([*chosen, *queue]).passed:
            chosen = _surveyed(trial, certain, evidence)
            if len(chosen) > len(certain) + _FEW:
                return Search(chosen, trial(chosen), evidence, spread=True)
            break
        chosen, queue, count = [*chosen, *queue[:count]], queue[count:], 2 * count
    if not trial(chosen).passed:
        return Search(None, trial(chosen), evidence)
    chosen = _without_the_needless(trial, chosen)
    return Search(chosen, trial(chosen), evidence)


def _without_the_needless(trial: _Trials, chosen: list[SiteEntry]) -> list[SiteEntry]:
    # From the least likely end, in runs that grow while dropping succeeds. Rounding errors can
    # cancel, so an entry that was needed may cease to be: repeat until nothing can go.
    before = None
    while before != chosen:
        before, end, count = chosen, len(chosen), 1
        while end:
            start = max(end - count, 0)
            if trial(without := chosen[:start] + chosen[end:]).passed:
                chosen, end, count = without, start, 2 * count
            elif count > 1:
                count = 1
            else:
                end -= 1
    return chosen


def _surveyed(trial: _Trials, certain: list[SiteEntry], evidence: Trial) -> list[SiteEntry]:
    """Choose entries that pass by a survey. The caller has checked that all of them together do.

    Many small errors add up differently on each input, so a set that only just passes would fail
    on the next one. This aims at half the tolerance.
    """
    aim = evidence.rtol / 2

    def suffices(entries: Sequence[SiteEntry]) -> bool:
        return trial(entries).passed and trial(entries).error <= aim

    rest = [entry for entry in suspects.blame_by_entry(evidence) if entry not in certain]
    stretches = survey(rest, suspects.costs(evidence), lambda kept: trial([*certain, *kept]).error)
    chosen = list(certain)
    while stretches and (sum(x.harm for x in stretches) > aim**2 or not suffices(chosen)):
        chosen += stretches.pop(0).entries

    # An op that follows its operands needs no entry, once the op that narrowed them has one.
    events = (reading.event for reading in evidence.all_readings())
    narrowing = {entry for e in events if e.role == "operand" for entry in e.entries}
    leading = [entry for entry in chosen if entry in narrowing]
    rounding = suspects.blame_by_entry(trial(leading, measured=True))
    shorter = [entry for entry in chosen if entry in narrowing or entry in rounding]
    return shorter if suffices(shorter) else chosen


def _out_of_range(trial: Trial, headroom: float) -> list[SiteEntry]:
    """Return the entries of the values that overflow or come close, in forward order.

    The order matters because an early entry widens the ops that follow it.
    """
    readings, kinds = list(trial.all_readings()), ("overflow", "headroom")
    too_large = (reading for reading in readings if suspects.hazard(reading, headroom) in kinds)
    flagged = {entry for reading in too_large for entry in reading.event.entries}
    in_order = dict.fromkeys(entry for reading in readings for entry in reading.event.entries)
    return [entry for entry in in_order if entry in flagged]


def _ranked(trial: Trial) -> list[SiteEntry]:
    blame, cost = suspects.blame_by_entry(trial), suspects.costs(trial)
    largest = max(blame.values(), default=0)

    def priority(entry: SiteEntry) -> tuple[bool, float, float]:
        # Cost decides only among those that could matter, or a swarm of cheap ops would lead.
        return blame[entry] < largest / 20, -blame[entry] / cost[entry] ** 0.5, cost[entry]

    return sorted(blame, key=priority)
