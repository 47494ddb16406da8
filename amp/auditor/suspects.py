"""Derive from one measured trial each op's range hazards and its share of the error."""

import math
from collections import defaultdict

from amp.auditor.measure import Reading
from amp.auditor.subject import Key
from amp.auditor.trials import Trial
from amp.policy.site_entry import SiteEntry

_UNDERFLOWING_SHARE = 0.1


def hazard(reading: Reading, headroom: float) -> str | None:
    """Return how a value fails to fit its format, if it does. That need not harm any output."""
    if reading.event.rounded_to is None or reading.is_absorbed:
        return None
    if reading.largest > reading.event.limit:
        return "overflow"
    if reading.event.phase == "forward" and reading.largest * headroom > reading.event.limit:
        return "headroom"
    return "underflow" if reading.underflow > _UNDERFLOWING_SHARE else None


def shares(trial: Trial) -> list[dict[Key, float]]:
    """Return, for each batch, how much of the failing outputs' error flows through each value.

    Blame starts at those outputs and goes back through the graph. Each op keeps the part that its
    own rounding explains, and hands the rest to its sources by the squares of their errors.
    """
    flows = []
    for batch, readings in enumerate(trial.readings):
        flow: defaultdict[Key, float] = defaultdict(float)
        for output in trial.errors:
            if output.batch == batch and not output.passed:
                _hand_on(
                    min(output.excess * trial.criterion.l2_rtol, 1), output.sources, readings, flow
                )
        for key, reading in reversed(readings.items()):
            inherited = flow[key] * (1 - own_part(reading, readings))
            _hand_on(inherited, reading.event.sources, readings, flow)
        flows.append(dict(flow))
    return flows


def own_part(reading: Reading, readings: dict[Key, Reading]) -> float:
    """Return the part of a value's squared error that its own rounding explains.

    Independent rounding errors add in quadrature. In a running total they are biased, and add
    linearly.
    """
    if math.isinf(reading.own_error):
        return 1.0
    if not (error := min(reading.error, 1)):
        return 0.0
    own = min(reading.own_error / error, 1)
    before = incoming_error(reading, readings)
    return max(own**2, min(1 - (1 - own) ** 2, 1 - min(before / error, 1) ** 2))


def incoming_error(reading: Reading, readings: dict[Key, Reading]) -> float:
    """Return the largest error among the values that this one was computed from."""
    return max((readings[key].error for key in reading.event.sources if key in readings), default=0)


def blame_by_entry(trial: Trial) -> dict[SiteEntry, float]:
    """Return each entry that would prevent a rounding, with the share of the error it removes."""
    blame: dict[SiteEntry, float] = {}
    for readings, flow in zip(trial.readings, shares(trial), strict=True):
        for key, reading in readings.items():
            for entry in reading.event.entries if reading.event.rounded_to else ():
                blame[entry] = blame.get(entry, 0) + flow.get(key, 0) * own_part(reading, readings)
    return blame


def costs(trial: Trial) -> dict[SiteEntry, float]:
    """Estimate the time of each entry's ops, taking 50 FLOPs to cost as much as moving a value."""
    cost: defaultdict[SiteEntry, float] = defaultdict(lambda: 1.0)
    for reading in trial.all_readings():
        for entry in reading.event.entries if reading.event.phase == "forward" else ():
            cost[entry] += reading.size + reading.event.flops / 50
    return cost


def _hand_on(
    amount: float, sources: tuple[Key, ...], readings: dict[Key, Reading], flow: dict[Key, float]
) -> None:
    weights = {key: min(readings[key].error, 1) ** 2 for key in sources if key in readings}
    if amount and (total := sum(weights.values())):
        for key, weight in weights.items():
            flow[key] += amount * weight / total
