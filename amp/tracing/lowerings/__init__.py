"""A lowering writes a NumPy function in terms of primitives. Importing this registers them all.

A lowering has the same parameter names as its function. A call with an argument that the lowering
does not take goes to `fallback`, which runs NumPy itself on plain arrays.
"""

from amp.tracing.lowerings import (  # noqa: F401
    calculus,
    creation,
    einsum,
    factorisations,
    indexing,
    joining,
    numeric,
    products,
    reductions,
    scipy_linalg,
    scipy_stats,
    shapes,
    signals,
    sorting,
    spectral,
    statistics,
    strided,
    ufuncs,
)
