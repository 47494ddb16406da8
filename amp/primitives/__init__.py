"""One declaration for each op, by family. Importing this package fills `PRIMITIVES`."""

from amp.primitives import elementwise, linalg, movement, reductions
from amp.primitives.declaration import PRIMITIVES, Gradient, Kind, Primitive

__all__ = [
    "PRIMITIVES",
    "Gradient",
    "Kind",
    "Primitive",
    "elementwise",
    "linalg",
    "movement",
    "reductions",
]
