"""Say in words what went wrong in a logged run, and what to change.

Each check names one cause. A symptom that another cause explains is left to that one: a forward
overflow takes the loss scale down too, but the scale is not what needs mending.
"""

import numpy as np

from amp.optim.monitor import incidents, rounding
from amp.optim.monitor.finding import Finding
from amp.optim.monitor.incidents import STREAK, WINDOW
from amp.optim.monitor.log import Run

_DIVERGED = 5
"""A run has diverged if it ends at this many times the highest loss of some earlier steps."""
_JUMP = 100
"""A single step's loss is noisy, so only this factor over it counts."""


def diagnose(run: Run) -> list[Finding]:
    """Return the findings, in the order in which they began."""
    checks = incidents.forward_overflow, incidents.bad_batches, incidents.backward_fault
    found = [x for check in (*checks, rounding.underflow, rounding.stall) for x in check(run)]
    if divergence := _divergence(run):
        later = (x for x in found if x.step >= divergence.step or x.cause == "a collapsed scale")
        results = [x for x in later if x.cause != "forward overflow"]
        if causes := ", and ".join(x.cause for x in results):
            evidence = f"{divergence.evidence} What then looks like {causes} is its result."
            divergence = divergence._replace(evidence=evidence)
        found = [divergence, *(x for x in found if x not in results)]
    return sorted(found, key=lambda x: x.step)


def _divergence(run: Run) -> Finding | None:
    """Find a loss that steps have driven above its start, and that has not come back."""
    steps, losses = run.with_finite_loss(), np.array(run.finite_losses())
    if len(losses) < STREAK:
        return None
    blew_up = steps[-1] is not run.steps[-1]
    end = np.median(losses[-(STREAK if blew_up else min(WINDOW, len(losses) // 2 | 1)) :])
    # For each step, the highest loss in the window that ends there.
    padded = np.concatenate([np.zeros(WINDOW - 1), np.abs(losses)])
    highest = np.lib.stride_tricks.sliding_window_view(padded, WINDOW).max(-1)
    factors = np.where(np.arange(len(losses)) < WINDOW // 2, _JUMP, _DIVERGED)
    if not (calm := np.flatnonzero(highest < end / factors)).size:
        return None
    last = calm[-1]
    if end <= np.abs(losses[: min(last + 1, STREAK)]).max() or all(x.skipped for x in steps[last:]):
        return None
    level = np.median(losses[max(last - WINDOW, 0) : last + 1])
    onset = np.flatnonzero(losses[: last + 1] <= level + abs(level))[-1]
    evidence = f"The loss rose from {level:.3g} to {end:.3g}, and did not come back."
    remedy = (
        "Lower the learning rate, warm it up, or set clip_norm. If the same run holds in float32, "
        "amp.audit(..., grad=True) finds the op that needs more precision."
    )
    if onset >= STREAK and losses[onset + 1] > _JUMP / 2 * highest[onset]:
        evidence += (
            f" It began with one jump, at step {steps[onset + 1].step}, as a bad batch does."
        )
        remedy = f"Look at that batch. {remedy}"
    return Finding("divergence", steps[onset].step, evidence, remedy)
