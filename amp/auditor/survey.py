"""Find by experiment which stretches of a model an error comes from.

Blame follows the size of each value's error, and cannot see its direction. In a vocoder, a small
error in the pitch becomes a drift of phase that dwarfs all the larger errors after it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from amp.policy.site_entry import SiteEntry

_FIRST_STRETCHES = 8
_RUNS = 48
_RUINED = 100
"""An error counts as at most this many times its tolerance, which keeps the sums finite."""


class SurveyedStretch(NamedTuple):
    entries: Sequence[SiteEntry]
    harm: float
    """The squared error that it adds, when it alone is in 16 bits."""
    cost: float


def survey(
    entries: Sequence[SiteEntry],
    costs: Mapping[SiteEntry, float],
    error_with: Callable[[Sequence[SiteEntry]], float],
) -> list[SurveyedStretch]:
    """Divide `entries` into stretches, and return first those most worth keeping in float32.

    `entries` are in order of execution.

    `error_with` runs the model with the given entries in float32, and returns its error as a
    multiple of the tolerance. A stretch is measured with all the others in float32, since any
    change reshuffles the later roundings and drowns its effect.
    """
    floor = error_with(entries) ** 2

    def divided(whole: Sequence[SiteEntry], parts: int) -> list[SurveyedStretch]:
        stretches = []
        cuts = sorted({len(whole) * i // parts for i in range(parts + 1)})
        for start, end in itertools.pairwise(cuts):
            inside = set(part := whole[start:end])
            error = min(error_with([entry for entry in entries if entry not in inside]), _RUINED)
            harm = max(error**2 - floor, 0)
            stretches.append(SurveyedStretch(part, harm, sum(costs[x] for x in part)))
        return stretches

    stretches = divided(entries, _FIRST_STRETCHES)
    for _ in range((_RUNS - _FIRST_STRETCHES) // 2):
        # What is harmless can stay as it is, and what is cheap can be kept whole.
        divisible = [x for x in stretches if len(x.entries) > 1 and x.harm]
        if divisible:
            worst = max(divisible, key=lambda stretch: stretch.harm * stretch.cost)
            stretches.remove(worst)
            stretches += divided(worst.entries, 2)
    return sorted(stretches, key=lambda stretch: -stretch.harm / stretch.cost)
