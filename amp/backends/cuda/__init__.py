"""The CUDA backend, for CuPy arrays. What it has no kernel for, it hands to CuPy."""

from amp.backends.cuda.dispatch import fused, run, write

__all__ = ["fused", "run", "write"]
