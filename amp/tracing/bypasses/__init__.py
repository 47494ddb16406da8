"""Warn when a loss reads its weights by a route that the gradient does not take.

There are two such routes. An *alias* is a differentiated array under another name, as when a list
of weights is differentiated and the model that holds them is another argument. A *memo* is
something that was computed from the weights before this call, and kept.

Neither is wrong in itself: a target network is an alias, and a recurrent state is kept. So each
rule asks for more evidence, and none changes a result.
"""

from collections.abc import Collection, Mapping
from typing import Any

from amp.base.sites import caller
from amp.ir.graph import Value
from amp.tracing.bypasses.aliases import Aliases
from amp.tracing.bypasses.memos import Memos
from amp.tracing.bypasses.survey import Survey
from amp.tracing.tape import Tape
from amp.tracing.tracer import Tracer


class Bypasses:
    """Watches one call: it is made before the function runs, then closed, and then checked."""

    def __init__(self, tape: Tape, sources: Mapping[Value, Any], arguments: dict[Any, Any]) -> None:
        """`sources` maps each variable to what it was made from."""
        self._survey = survey = Survey(tape, sources, arguments)
        self._rules = (Aliases(survey), Memos(survey))

    def close(self) -> None:
        """Look at what the function left behind, and let go of its arguments."""
        for rule in self._rules:
            rule.close()
        self._survey.close()

    def check(self, gradients: Mapping[Value, Tracer | None], met: Collection[Tape]) -> None:
        """Warn, given each variable's gradient and the closed tapes whose terms were read."""
        by_path = {path: gradients[value] for path, value in self._survey.variables.items()}
        problems = [rule.problem(by_path, met) for rule in self._rules]
        if problem := next(filter(None, problems), None):
            caller().warn(problem, RuntimeWarning)
