"""A tape holds the ops that one gradient flows through. `steps.py` puts them on it."""

import itertools

from amp.passes.autodiff import CustomStep, Step

_serial = itertools.count()


class Tape:
    """Terms carry their tapes, so a gradient follows the data into any thread or closure."""

    __slots__ = ("open", "serial", "steps")

    def __init__(self) -> None:
        self.open = True
        self.serial = next(_serial)
        """Of two open tapes, the later one is nested in the earlier."""
        self.steps: list[Step | CustomStep] = []
