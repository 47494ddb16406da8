"""Running NumPy code on tracers. Start at `bind.py`: every op goes through it."""

from amp.tracing import lowerings  # noqa: F401  (teaches tracers NumPy's functions)
