"""The CUDA backend runs kernels on CuPy arrays. Ops that have none go to CuPy itself."""

from amp.backends.cuda import multi_tensor
from amp.backends.cuda.dispatch import add_at, run, run_fused, write
from amp.backends.cuda.program import CudaProgram as Program
from amp.backends.updates import MultiTensor

__all__ = ["Program", "add_at", "multi_tensor", "run", "run_fused", "write"]

_checked: MultiTensor = multi_tensor  # mypy does not look inside a submodule for `Backend`
