"""Tell the objects whose state a guard can compare from those whose state it cannot see."""

import array
import functools
import inspect
import io
import mmap
import sys
from collections import deque
from collections.abc import Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from amp.base.devices import is_array
from amp.base.sites import is_installed, is_library

_IMMUTABLE_TYPE = 1 << 8
"""The flag of a class that is written in C."""
_MANY_MODULES = 30
_LIBRARIES = (
    *("_pytest", "h5py", "jax", "loguru", "matplotlib", "networkx", "numba", "pandas", "pytest"),
    *("skimage", "sklearn", "tensorflow", "torch", "tqdm", "transformers", "wandb", "xarray"),
)
"""Their code is not searched, and neither are their objects."""
_COMPARED = ("numpy", "scipy")
"""All the attributes of their objects are compared. Those written in C count as constants."""
_FOLLOWED = (
    *("_abc", "_collections", "_contextvars", "abc", "amp", "argparse", "builtins", "collections"),
    *("dataclasses", "functools", "ml_dtypes", "numba", "operator", "random", "types", "typing"),
    "weakref",
)
"""Their objects are constants, or `Reach` knows where each keeps its state."""
_NOT_INPUTS = (
    *("_thread", "concurrent", "contextlib", "logging", "loguru", "matplotlib", "rich"),
    *("threading", "tqdm", "unittest", "wandb"),
)
"""Their objects take output or order threads, so their state is not expected to affect a result."""


def is_users(x: ModuleType | type) -> bool:
    """Return whether a module or a class is Python code that may belong to the user's model."""
    if isinstance(x, type) and x.__flags__ & _IMMUTABLE_TYPE:
        return False
    module = x if isinstance(x, ModuleType) else sys.modules.get(x.__module__)
    # `exec` and `make_dataclass` leave their classes in these two modules.
    if module is None or (isinstance(x, type) and x.__module__ in ("builtins", "types")):
        return True
    is_builtin = module.__name__ in sys.builtin_module_names
    return not is_builtin and _is_users_file(vars(module).get("__file__") or "", vars(module))


def is_users_code(x: FrameType | FunctionType) -> bool:
    code, scope = (
        (x.f_code, x.f_globals) if isinstance(x, FrameType) else (x.__code__, x.__globals__)
    )
    if code.co_qualname.startswith("__create_fn__") or "_tuple_new" in scope:
        return False  # Python generated it, for a dataclass or a named tuple
    return _is_users_file(code.co_filename, scope)


def _is_users_file(file: str, scope: dict[str, Any]) -> bool:
    """This is wider than `not is_installed`: a small installed package may hold the model."""
    if not is_installed(file):
        return True
    package = "" if is_library(file) else installed_package(scope)
    return bool(package) and not _is_library(package, len(sys.modules))


def installed_package(scope: dict[str, Any]) -> str:
    """Return the name of the package that has these globals, or "" if it was not installed."""
    is_packaged = any(x in str(scope.get("__file__")) for x in ("site-packages", "dist-packages"))
    return str(scope.get("__name__")).partition(".")[0] if is_packaged else ""


@functools.lru_cache(maxsize=256)
def _is_library(package: str, imported: int) -> bool:
    """Return whether an installed package is too large to search, and unlikely to hold a model.

    `imported`, the number of modules, serves only to renew the answer.
    """
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == package]
    uses_numpy = any(getattr(x, "__dict__", {}).get("np") is np for x in modules)
    return package in _LIBRARIES or (len(modules) > _MANY_MODULES and not uses_numpy)


def inherits_code(cls: type) -> bool:
    """Return whether a class has methods that are not searched, and may read any attribute."""
    stateless = ("abc", "builtins", "collections.abc", "enum", "typing")
    bases = (base for base in cls.__mro__ if base.__module__ not in stateless)
    return is_users(cls) and not all(map(is_users, bases))


def is_compared_whole(x: Any) -> bool:
    """Return whether `x` is a library's object, such as a polynomial, whose state is attributes."""
    is_exempt = isinstance(x, Mapping | np.vectorize | type)  # their state is a file or a cache
    return _package_of(x) in _COMPARED and not is_exempt and not inspect.isroutine(x)


def is_iterator(x: Any) -> bool:
    """Return whether reading `x` consumes it. A file that is open only to write does not count."""
    if isinstance(x, io.IOBase):
        return not x.closed and x.readable() and x not in (sys.stdout, sys.stderr)
    return hasattr(type(x), "__next__")


def is_plain_mapping(x: Any) -> bool:
    """Return whether `x[key]` only looks up what was stored, and runs none of the user's code."""
    is_standard = type(x).__module__ in ("builtins", "collections", "os", "weakref")
    return isinstance(x, Mapping) and is_standard and not is_users(type(x))


def holds_bytes(x: Any) -> bool:
    return isinstance(x, array.array | bytearray | memoryview | mmap.mmap)


def is_opaque(x: Any) -> bool:
    """Return whether `x` may give other values later, with no change that a guard could see."""
    if isinstance(x, io.IOBase) or is_iterator(x):
        return is_iterator(x)
    cls = type(x)
    is_compared = isinstance(x, deque | dict | list | set) or is_plain_mapping(x) or holds_bytes(x)
    if is_compared or is_array(x) or isinstance(x, type | ModuleType) or is_users(cls):
        return False
    if inspect.isroutine(x):
        return False
    # By convention, an object that is hashed by its value never changes.
    is_constant = cls.__hash__ not in (None, object.__hash__) and not hasattr(cls, "__array__")
    return not is_constant and _package_of(x) not in (*_COMPARED, *_FOLLOWED, *_NOT_INPUTS)


def _package_of(x: Any) -> str:
    return str(type(x).__module__).partition(".")[0]
