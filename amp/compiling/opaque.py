"""Tell the objects whose state a guard can compare from those whose state it cannot see."""

import array
import io
import mmap
import sys
from collections import deque
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

from amp.base.devices import is_array
from amp.base.sites import is_library, is_standard_library

_LIBRARIES = (
    *("amp", "cupy", "jax", "loguru", "matplotlib", "numpy", "pandas", "rich", "sklearn"),
    *("torch", "tqdm", "wandb"),
)
"""Their code is not searched, and neither are their objects."""
_HARMLESS = (
    *("_abc", "_contextvars", "_thread", "abc", "amp", "argparse", "builtins", "collections"),
    *("concurrent", "contextlib", "dataclasses", "functools", "logging", "loguru", "matplotlib"),
    *("ml_dtypes", "numpy", "random", "rich", "scipy", "threading", "tqdm", "types", "wandb"),
    *("_collections", "operator", "typing", "weakref"),
)
"""Their objects are constants, take output, order threads, or are watched in another way."""


def is_users(x: ModuleType | type) -> bool:
    """Return whether a module or a class is Python code that may belong to the user's model."""
    if isinstance(x, type) and x.__flags__ & 1 << 8:  # an immutable type, so written in C
        return False
    module = x if isinstance(x, ModuleType) else sys.modules.get(x.__module__)
    if module is None:
        return True
    name = module.__name__.partition(".")[0]
    if name in (*sys.builtin_module_names, *_LIBRARIES):
        return isinstance(x, type) and name == "builtins"  # made by `exec`, with no module
    file = getattr(module, "__file__", None) or ""
    is_made = isinstance(x, type) and name == "types"  # by `make_dataclass`
    return is_made or not (is_library(file) or is_standard_library(file))


def is_users_code(code: CodeType) -> bool:
    file = code.co_filename
    is_generated = code.co_qualname.startswith("__create_fn__")  # a dataclass's methods
    return not (is_library(file) or is_generated or is_standard_library(file) or "<frozen" in file)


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
    # By convention, an object that is hashed by its value never changes.
    is_constant = cls.__hash__ not in (None, object.__hash__) and not hasattr(cls, "__array__")
    return not is_constant and str(cls.__module__).partition(".")[0] not in _HARMLESS
