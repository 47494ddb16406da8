"""The search for the least that must stay in float32."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from amp.auditor import suspects
from amp.auditor.trials import Bench, Trial
from amp.policy.site_entry import SiteEntry


@dataclass
class Search:
    entries: list[SiteEntry] | None
    """Passes, and fails without any one of them. None if no set passes."""
    verified: Trial
    """The run of those entries, or else of all of them."""
    evidence: Trial
    """A measured run in which no overflow hides the other errors."""


def search(bench: Bench, given: Trial) -> Search:
    """Add entries, likeliest and cheapest first, until the model passes; then drop the needless."""
    trials = {frozenset[SiteEntry](): given}

    def trial(entries: Sequence[SiteEntry], measured: bool = False) -> Trial:
        if (key := frozenset(entries)) not in trials:
            policy = dataclasses.replace(given.policy, sites=(*given.policy.sites, *entries))
            trials[key] = bench.trial(policy, given.rtol, measured=measured)
        return trials[key]

    chosen = _out_of_range(given, bench.headroom)
    evidence = trial(chosen, measured=True)
    queue = [entry for entry in _ranked(evidence) if entry not in chosen]
    count = 1
    while queue and not trial(chosen).passed:
        chosen, queue, count = [*chosen, *queue[:count]], queue[count:], 2 * count
    if not trial(chosen).passed:
        return Search(None, trial(chosen), evidence)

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
    return Search(chosen, trial(chosen), evidence)


def _out_of_range(trial: Trial, headroom: float) -> list[SiteEntry]:
    """In the order of the forward pass, since an early entry widens the ops that follow it."""
    readings, kinds = list(suspects.all_readings(trial)), ("overflow", "headroom")
    flagged = {
        e for r in readings if suspects.hazard(r, headroom) in kinds for e in r.event.entries
    }
    in_order = dict.fromkeys(entry for reading in readings for entry in reading.event.entries)
    return [entry for entry in in_order if entry in flagged]


def _ranked(trial: Trial) -> list[SiteEntry]:
    blame, cost = suspects.blame_by_entry(trial), suspects.costs(trial)
    largest = max(blame.values(), default=0)

    def priority(entry: SiteEntry) -> tuple[bool, float, float]:
        # Cost decides only among those that could matter, or a swarm of cheap ops would lead.
        return blame[entry] < largest / 20, -blame[entry] / cost[entry] ** 0.5, cost[entry]

    return sorted(blame, key=priority)
