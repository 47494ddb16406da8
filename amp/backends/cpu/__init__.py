"""The compiled CPU backend. What it has no kernel for, it hands to the reference."""

from amp.backends.cpu.runtime import empty
from amp.backends.reference import run

__all__ = ["empty", "run"]
