"""The CUDA backend, for CuPy arrays. What it has no kernel for, it hands to CuPy."""

from amp.backends.cuda import multi_tensor
from amp.backends.cuda.dispatch import fused, run, write
from amp.backends.cuda.program import Program

__all__ = ["Program", "fused", "multi_tensor", "run", "write"]
