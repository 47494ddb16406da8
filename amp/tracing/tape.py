"""A tape holds the ops that one gradient flows through. `steps.py` puts them on it."""

import itertools
from typing import Any

from amp.passes.autodiff import CustomStep, Step

_serial = itertools.count()


class Tape:
    """Terms carry their tapes, so a gradient follows the data into any thread or closure."""

    __slots__ = ("met", "open", "reached", "serial", "steps")

    def __init__(self) -> None:
        self.open = True
        self.serial = next(_serial)
        """Of two open tapes, the later one is nested in the earlier."""
        self.steps: list[Step | CustomStep] = []
        self.met: set[Tape] = set()
        """The closed tapes whose terms an op read while this one was open."""
        self.reached: frozenset[Any] = frozenset()
        """Names the variables that got a gradient, for a later tape that meets this one."""
