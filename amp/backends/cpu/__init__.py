"""The compiled CPU backend. What it has no kernel for, it hands to the reference."""

from amp.backends.cpu import runtime
from amp.backends.cpu.dispatch import restart, run
from amp.backends.cpu.multi_tensor import squared_norms, update
from amp.backends.cpu.program import Program
from amp.backends.cpu.runtime import empty

__all__ = ["Program", "empty", "restart", "run", "runtime", "squared_norms", "update"]
