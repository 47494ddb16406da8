"""The code that computes ops. A backend is a module with the functions of `reference`."""

from types import ModuleType

from amp.backends import reference


def current() -> ModuleType:
    """The backend for NumPy arrays."""
    return reference
