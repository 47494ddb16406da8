"""The CPU backend runs compiled C++ kernels. Ops that have none go to the reference backend."""

from amp.backends.cpu import multi_tensor, runtime
from amp.backends.cpu.dispatch import restart, run
from amp.backends.cpu.program import CpuProgram as Program
from amp.backends.cpu.runtime import empty
from amp.backends.reference import add_at, run_fused, write
from amp.backends.updates import MultiTensor

__all__ = [
    "Program",
    "add_at",
    "empty",
    "multi_tensor",
    "restart",
    "run",
    "run_fused",
    "runtime",
    "write",
]

_checked: MultiTensor = multi_tensor  # mypy does not look inside a submodule for `Backend`
