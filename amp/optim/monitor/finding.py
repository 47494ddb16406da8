"""Define what a diagnosis consists of."""

from typing import NamedTuple


class Finding(NamedTuple):
    cause: str
    step: int
    """Where it first shows."""
    evidence: str
    remedy: str
    detail: str = ""
    """Text from the log whose lines must be kept as they are, such as the op with its source."""
