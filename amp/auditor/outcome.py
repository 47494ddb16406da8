"""Hold what an audit found, for the text, the JSON and the page to present."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amp.auditor.blame import Finding
from amp.auditor.matmul_plan import MatmulPlan
from amp.auditor.trials import Trial
from amp.policy.policy import Policy


class PlainFix(NamedTuple):
    """Gives the fix as code that needs only the model's own framework."""

    heading: str
    code: str
    is_verified: bool = True


@dataclass(repr=False)
class Outcome:
    """Records the trials of one audit, and the findings and notes that were drawn from them."""

    name: str
    status: str
    """One of "passed", "failed", "unfixable", "float32_nonfinite" and "not_repeatable"."""
    given: Trial
    headroom: float
    fixed: Trial | None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: int = 0
    reference: str = "float32"
    """The precision of the run that the others are compared with."""
    held_out: list[int] = field(default_factory=list)
    """The batches on which the fix passes, though the search did not see them."""
    condition: str = ""
    """What the fix needs besides its policy, as a sentence."""
    damage: str = ""
    """What is wrong with the stored model, if that fails it without a run."""
    plain_fix: PlainFix | None = None
    plan: MatmulPlan | None = None
    """The recipes below 16 bits, if the audit tried any."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further keys of the JSON, which a front end may add."""

    @property
    def passed(self) -> bool:
        """Whether the model is safe as it was given, without the fix."""
        return self.status == "passed"

    @property
    def error(self) -> float:
        """The largest error by the audit's metric. By default that is the relative L2 error."""
        return self.given.error if self.given.errors else math.nan

    @property
    def policy(self) -> Policy | None:
        """A policy that was run and passed, or None if there is none."""
        return self.fixed.policy if self.fixed else None

    @property
    def loss_scale(self) -> float | None:
        """Where a dynamic scaler settles, under the fix if there is one. None without `grad`."""
        scale = (self.fixed or self.given).scale
        return scale if scale < math.inf else None

    @property
    def low_precision_share(self) -> float:
        """The share of the matmul and convolution FLOPs that run in 16 bits."""
        return self.given.low_share
