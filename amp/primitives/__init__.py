"""Each op has one declaration here, by family. Importing this package fills `PRIMITIVES`."""

from amp.primitives import (  # noqa: F401
    accumulation,
    checks,
    complex_numbers,
    convolution,
    determinants,
    elementwise,
    factorisations,
    layers,
    linalg,
    movement,
    normalisation,
    ordering,
    random,
    reductions,
    scaled,
    scans,
    sparse,
    special,
    spectra,
    windows,
)
from amp.primitives.declaration import PRIMITIVES, Gradient, Kind, Primitive

__all__ = ["PRIMITIVES", "Gradient", "Kind", "Primitive"]
