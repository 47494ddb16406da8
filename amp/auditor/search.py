"""Search some of the batches for the smallest set of ops that must stay in float32."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from amp.auditor import suspects
from amp.auditor.survey import survey
from amp.auditor.trials import Bench, Trial
from amp.policy.site_entry import SiteEntry

_FEW = 16
"""If the cause is not among this many of the most blamed entries, the search runs a survey."""
_MANY = 64
"""It takes too long to add and drop more entries than this one by one."""
_MARGINAL = 0.75
"""A fix whose error is above this share of the tolerance may well fail on the next input."""
_PROBES = 4
"""How many runs measure the rounding noise."""

Entries = Sequence[SiteEntry]


@dataclass
class Search:
    entries: list[SiteEntry] | None
    """The entries of the fix, or None if no set passes. Unless `spread`, each one is needed."""
    verified: Trial
    """The trial of those entries, or of all candidates if no set passes."""
    measured: list[Trial]
    """The measured runs, from the given one to one in which no overflow hides the other errors."""
    spread: bool = False
    """Whether the error comes from many ops, so that whole stretches are kept in float32."""
    held_out: list[int] = field(default_factory=list)
    """The batches that the search did not see, and on which its result passes too."""


class _Trials:
    """Runs each set of entries once, on the batches that the search may see."""

    def __init__(self, bench: Bench, given: Trial, batches: Sequence[int]) -> None:
        self._bench, self._given, self._batches = bench, given, batches
        self._made = {frozenset[SiteEntry](): given.only(batches)}

    def __call__(self, entries: Entries, measured: bool = False) -> Trial:
        known, given = self._made.get(key := frozenset(entries)), self._given
        if known is None or (measured and not any(known.readings)):
            policy = dataclasses.replace(given.policy, sites=(*given.policy.sites, *entries))
            self._made[key] = self._bench.trial(
                policy, given.criterion, self._batches, measured=measured
            )
        return self._made[key]


def search(bench: Bench, given: Trial) -> Search:
    """Search the worse half of the batches, and verify the result on the rest.

    If it fails on one of those, that batch joins the search, which starts again.
    """
    held_out = worst_first(given, [b for b in range(len(given.readings)) if b not in bench.repeats])
    seen = [held_out.pop(0) for _ in range(math.ceil(len(held_out) / 2))]
    held_out += bench.repeats
    while True:
        found = _search(_Trials(bench, given, sorted(seen)), bench.headroom)
        if found.entries is None or not held_out:
            return found
        whole = bench.trial(found.verified.policy, given.criterion)
        if whole.passed:
            unseen = sorted(set(held_out).difference(bench.repeats))
            return dataclasses.replace(found, verified=whole, held_out=unseen)
        seen.append(worst := worst_first(whole, held_out)[0])
        held_out.remove(worst)


def worst_first(trial: Trial, batches: Sequence[int]) -> list[int]:
    return sorted(batches, key=lambda b: (b not in trial.failing, -trial.only([b]).excess))


def _search(trial: _Trials, headroom: float) -> Search:
    """Add entries, likeliest and cheapest first, until the model passes; then drop the needless.

    If what is left only just passes, or passes by the luck of its roundings, a survey replaces it.
    """
    certain: list[SiteEntry] = []
    measured = [trial([])]
    while more := [e for e in _out_of_range(measured[-1], headroom) if e not in certain]:
        certain += more
        measured.append(trial(certain, measured=True))
    evidence = measured[-1]

    def pinpointed(entries: list[SiteEntry]) -> Search | None:
        fewest = _without_the_needless(entries, lambda rest: trial(rest).passed)
        is_clear = _stands_clear(trial, fewest, evidence)
        return Search(fewest, trial(fewest), measured) if is_clear else None

    chosen, count = certain, 1
    queue = [entry for entry in _ranked(evidence) if entry not in chosen]
    while queue and not trial(chosen).passed and (count < _FEW or len(queue) <= _MANY):
        chosen, queue, count = [*chosen, *queue[:count]], queue[count:], 2 * count
    if trial(chosen).passed:
        if found := pinpointed(chosen):
            return found
    elif not trial([*chosen, *queue]).passed:
        return Search(None, trial([*chosen, *queue]), measured)

    chosen = _surveyed(trial, certain, evidence)
    if len(chosen) <= len(certain) + _FEW and (found := pinpointed(chosen)):
        return found
    return Search(chosen, trial(chosen), measured, spread=True)


def _without_the_needless(
    chosen: list[SiteEntry], suffices: Callable[[Entries], bool]
) -> list[SiteEntry]:
    # From the least likely end, in runs that grow while dropping succeeds. Rounding errors can
    # cancel, so an entry that was needed may cease to be: repeat until nothing can go.
    before = None
    while before != chosen:
        before, end, count = chosen, len(chosen), 1
        while end:
            start = max(end - count, 0)
            if suffices(without := chosen[:start] + chosen[end:]):
                chosen, end, count = without, start, 2 * count
            elif count > 1:
                count = 1
            else:
                end -= 1
    return chosen


def _stands_clear(trial: _Trials, chosen: list[SiteEntry], evidence: Trial) -> bool:
    """Return whether a fix passes with room to spare, and each entry gains more than noise.

    Keeping any op in float32 changes all the roundings after it, and so moves the error up or down
    by chance. That noise is measured by adding entries that have next to no blame.
    """
    blame = suspects.blame_by_entry(evidence)
    others = [entry for entry in blame if entry not in chosen]
    without = [trial([e for e in chosen if e != entry]) for entry in chosen]
    excess = trial(chosen).excess
    if excess > _MARGINAL and others and trial([*chosen, *others]).excess < _MARGINAL:
        return False
    # An overflow, or an error of ten times the tolerance, is no noise.
    doubtful = [x.excess for x in without if not x.crowded and x.excess < 10]
    if not doubtful or len(others) < 2 * _PROBES:
        return True
    median = statistics.median(map(blame.__getitem__, others))
    probes = [entry for entry in others if blame[entry] <= median][:_PROBES]
    samples = [excess, *(trial([*chosen, probe]).excess for probe in probes)]
    if max(samples) > 1:
        return False
    return min(doubtful) - statistics.mean(samples) > 3 * statistics.stdev(samples)


def _surveyed(trial: _Trials, certain: list[SiteEntry], evidence: Trial) -> list[SiteEntry]:
    """Choose entries that pass by a survey. The caller has checked that all of them together do.

    Many small errors add up differently on each input, so a set that only just passes would fail
    on the next one. This aims at half the tolerance, or halfway from the least error to it.
    """
    rest = [entry for entry in suspects.blame_by_entry(evidence) if entry not in certain]
    aim = (1 + trial([*certain, *rest]).excess) / 2

    def suffices(entries: Entries) -> bool:
        return trial(entries).passed and trial(entries).excess <= aim

    stretches = survey(rest, suspects.costs(evidence), lambda kept: trial([*certain, *kept]).excess)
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
