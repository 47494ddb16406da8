"""Say in words what went wrong in a logged run, and what to change.

Each check names one cause. A symptom that another cause explains is left to that one: a forward
overflow takes the loss scale down too, but the scale is not what needs mending.
"""

import statistics

from amp.optim.monitor import incidents, rounding
from amp.optim.monitor.finding import Finding
from amp.optim.monitor.incidents import STREAK, WINDOW
from amp.optim.monitor.log import Run

_DIVERGED = 5
"""A run has diverged if it ends at this many times its first loss."""


def diagnose(run: Run) -> list[Finding]:
    """Return the findings, in the order in which they began."""
    found = [*incidents.bad_batches(run), *incidents.backward_fault(run)]
    found += [*rounding.underflow(run), *rounding.stall(run)]
    if divergence := _divergence(run):
        results = [x for x in found if x.step >= divergence.step]
        if causes := ", and ".join(x.cause for x in results):
            evidence = f"{divergence.evidence} What then looks like {causes} is its result."
            divergence = divergence._replace(evidence=evidence)
        found = [divergence, *(x for x in found if x not in results)]
    return sorted([*found, *incidents.forward_overflow(run)], key=lambda x: x.step)


def _divergence(run: Run) -> Finding | None:
    """Find a loss that steps have driven up, and that has stayed there."""
    steps, losses = run.with_finite_loss(), run.finite_losses()
    if len(losses) < STREAK:
        return None
    level, end = abs(losses[0]), statistics.median(losses[-min(WINDOW, len(losses) // 2 | 1) :])
    if not end > _DIVERGED * level > 0:
        return None
    last_good = max(i for i, loss in enumerate(losses) if loss <= 2 * level)
    if all(x.skipped for x in steps[last_good:]):
        return None
    evidence = f"The loss rose from {losses[last_good]:.3g} to {end:.3g}, and did not come back."
    remedy = (
        "Lower the learning rate, warm it up, or set clip_norm. If the same run holds in float32, "
        "amp.audit(..., grad=True) finds the op that needs more precision."
    )
    return Finding("divergence", steps[last_good].step, evidence, remedy)
