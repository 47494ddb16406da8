"""NumPy's functions, written in terms of primitives. Importing a module registers its own.

A lowering has its function's parameter names. An argument that it lacks sends the call to
`fallback`, which runs NumPy itself.
"""

from amp.tracing.lowerings import (  # noqa: F401
    creation,
    einsum,
    indexing,
    joining,
    numeric,
    products,
    reductions,
    shapes,
    sorting,
    spectral,
    ufuncs,
)
