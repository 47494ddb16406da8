"""Import CuPy, through which the backend allocates, finds the current stream and launches.

The backend's other modules reach it as `driver.cupy`, at the time of each call.
"""

from amp.base.errors import DeviceError

INSTALL = 'In a clone of amp, run `pip install ".[cuda13]"`, or ".[cuda12]" for CUDA 12.'

try:
    import cupy
except ImportError as error:
    raise DeviceError(f"the CUDA backend needs CuPy, which does not import. {INSTALL}") from error
if int(cupy.__version__.partition(".")[0]) < 14:  # it has no bfloat16, and garbles null pointers
    raise DeviceError(f"the CUDA backend needs CuPy 14 or later, not {cupy.__version__}. {INSTALL}")


def architecture() -> int:
    """Return the current GPU's compute capability, such as 90."""
    try:
        return int(cupy.cuda.Device().compute_capability)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"no GPU can be used ({error}). Check that `nvidia-smi` lists one, and that its "
            "driver is new enough for the CUDA version that CuPy was installed for."
        ) from None
