"""The CUDA backend, for CuPy arrays. What it has no kernel for, it hands to CuPy."""
