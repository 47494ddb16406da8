"""Runs the CUDA backend without a GPU: its own Python, and its own kernels under ASan and UBSan.

Only CuPy, NVRTC and cuBLAS are replaced. It says nothing about speed, or about what only real
hardware does: the PTX conversions, the device's math library, and true concurrency.
"""

import contextlib
import os
import sys

import numpy as np
import pytest

from amp.backends.cuda import compiler, cublas, driver
from tests.cuda.emulator import blas
from tests.cuda.emulator.arrays import cupy, special
from tests.cuda.emulator.machine import KernelFault, compile_kernel
from tests.cuda.emulator.streams import STATE, CaptureError

__all__ = ["CaptureError", "KernelFault", "emulated", "in_both_orders"]


@contextlib.contextmanager
def emulated():
    """While this is open, `import cupy` gives the stand-in, which it yields."""

    def cubin(name, source, architecture):
        return os.fsencode(compile_kernel(name, source)) + b"\0" + source.encode()

    compiler.version()  # loading NVRTC takes the real CuPy
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "cupyx.scipy.special", special)
        patch.setattr(driver, "cupy", cupy)
        patch.setattr(compiler, "cubin", cubin)
        patch.setattr(cublas, "function", blas.function)
        STATE.reset()
        yield cupy


def in_both_orders(compute):
    """The array that `compute()` gives, which must not depend on the order in which threads run."""
    forwards = compute().get()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(STATE, "backwards", not STATE.backwards)
        backwards = compute().get()
    bits = f"u{forwards.itemsize}"
    np.testing.assert_array_equal(forwards.view(bits), backwards.view(bits), "a data race")
    return forwards
