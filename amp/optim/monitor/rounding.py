"""Diagnose what rounding takes from the steps that were applied: gradients, and updates."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import ml_dtypes

from amp.base.formats import format_named
from amp.base.trees import summary
from amp.optim.monitor.finding import Finding
from amp.optim.monitor.log import Health, Run

UNDERFLOW, LOST = 0.2, 0.5
"""A parameter suffers if these shares of its gradient and of its update are usually gone."""
_NOTABLE = 0.02
"""The parameters that suffer must hold this share of the elements. A key's bias, say, has no true
gradient, so its noise underflows in a healthy run."""
_RECENT = 3
"""Underflow that starts late is judged by this many of the last samples."""
_FEWEST_STEPS = 20


def underflow(run: Run) -> Iterator[Finding]:
    for last in (0, _RECENT):
        shares = typical(run, lambda health: health.underflow, last)
        if names := _suffering(run, shares, UNDERFLOW):
            break
    else:
        return
    if _has_converged(run, 1e-3):
        return
    start, scale = run.start, run.steps[-1].scale
    evidence = (
        f"About {shares[names[0]]:.0%} of the gradient of {names[0]!r} is rounded to zero in "
        f"{start.dtype}, at a loss scale of {scale:g}.{_likewise(names)}"
    )
    room = min(typical(run, lambda health: health.headroom, _RECENT).values())
    higher = f"{scale * 2.0 ** min(math.floor(room) - 2, 24):g}" if 3 <= room < math.inf else ""
    if start.scaler == "none":
        remedy = "Scale the loss: pass scaler='auto' or a LossScaler."
    elif room < 3:
        remedy = "The scale cannot rise, as other gradients would overflow. Rescale the layers."
    elif start.scaler == "static":
        remedy = f"Raise the scale{f' to {higher}' * bool(higher)}, or use a dynamic one."
    else:
        remedy = (
            f"The scale grows too slowly: start at LossScaler({higher or 2**24}), or lower its "
            "incr_every_n_steps."
        )
    remedy += " Or train in bfloat16, which needs no scale." * (start.dtype == "float16")
    step = _first_step(run, names[0], lambda health: health.underflow >= UNDERFLOW)
    yield Finding("gradient underflow", step, evidence, remedy)


def stall(run: Run) -> Iterator[Finding]:
    if _has_converged(run, 0.1):
        return
    shares, is_random = typical(run, lambda health: health.lost), run.start.weights == "stochastic"
    limit = (
        0.99 if is_random else LOST
    )  # Stochastic rounding makes up on average for what it drops.
    remedy = "Raise the learning rate, or rescale weights that are far larger than their updates."
    if names := _suffering(run, shares, limit):
        stored = run.start.dtype if is_random else "float32"
        evidence = (
            f"{shares[names[0]]:.0%} of the update of {names[0]!r} is too small to change its "
            f"weights in {stored}, and is lost to rounding.{_likewise(names)}"
        )
        remedy += " Or use weights='kahan', which keeps small updates." * is_random
        step = _first_step(run, names[0], lambda health: (health.lost or 0) >= limit)
        yield Finding("stalled updates", step, evidence, remedy)
        return
    # The masters may follow updates that never add up to a step of the 16-bit weights.
    moves = typical(run, lambda health: health.update if health.lost is not None else None)
    applied = sum(not step.skipped for step in run.steps)
    spacing = float(ml_dtypes.finfo(format_named(run.start.dtype).dtype).eps) / 2
    still = {name: float(move * applied < spacing / 4) for name, move in moves.items()}
    sizes = typical(run, lambda health: health.size)
    is_most = sum(sizes[name] * x for name, x in still.items()) > sum(sizes.values()) / 2
    if (
        is_most
        and applied >= _FEWEST_STEPS
        and len(run.samples) > 1
        and not _has_converged(run, 0.98)
    ):
        name = max(still, key=lambda name: still[name] * sizes[name])
        evidence = (
            f"A step moves {name!r} by {moves[name]:.1g} of its size, and {run.start.dtype} has a "
            f"spacing of {spacing:.1g}. So in {applied} steps the weights that the model reads "
            "have hardly changed, and nor has the loss."
        )
        yield Finding("stalled updates", run.samples[0].step, evidence, remedy)


def typical(run: Run, read: Callable[[Health], float | None], last: int = 0) -> dict[str, float]:
    """Return each parameter's median of a measurement, over all the samples or the `last` few.

    The first sample is left out if there are others: weights may start at zero, and so may a rate.
    """
    series: dict[str, list[float]] = {}
    for sample in (run.samples[1:] or run.samples)[-last:]:
        for name, health in sample.parameters.items():
            if (value := read(health)) is not None:
                series.setdefault(name, []).append(value)
    return {name: statistics.median(values) for name, values in series.items()}


def _suffering(run: Run, shares: dict[str, float], limit: float) -> list[str]:
    """Return the parameters whose share is over the limit, worst first, if they are notable."""
    sizes = typical(run, lambda health: health.size)
    names = sorted((x for x in shares if shares[x] >= limit), key=lambda x: (-shares[x], -sizes[x]))
    return names if sum(sizes[x] for x in names) >= _NOTABLE * sum(sizes.values()) else []


def _first_step(run: Run, name: str, holds: Callable[[Health], bool]) -> int:
    return next(x.step for x in run.samples if name in x.parameters and holds(x.parameters[name]))


def _has_converged(run: Run, share: float) -> bool:
    """Whether the loss has fallen to this share of its start, where small gradients are natural."""
    losses = run.finite_losses()
    width = max(1, min(_FEWEST_STEPS, len(losses) // 10))
    if not losses:
        return False
    first, last = statistics.median(losses[:width]), statistics.median(losses[-width:])
    return last < first - (1 - share) * abs(first)


def _likewise(names: Sequence[str]) -> str:
    return f" It is much the same for {summary(names[1:], 3)}." if len(names) > 1 else ""
