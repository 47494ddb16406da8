"""This package runs NumPy code on tracers. Start at `bind.py`, which every op goes through."""

from amp.tracing import lowerings  # noqa: F401  (teaches tracers NumPy's functions)
