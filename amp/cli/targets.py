"""Finding the function that `FILE.py:NAME` or `package.module:NAME` names."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from amp.ir.errors import unknown_name


def load_function(target: str) -> Callable[..., Any]:
    source, colon, name = target.rpartition(":")
    if not (colon and source and name):
        raise ValueError(f"expected FILE.py:FUNCTION or package.module:FUNCTION, not {target!r}")
    found: Any = _from_file(Path(source).resolve()) if source.endswith(".py") else _imported(source)
    for part in name.split("."):
        if not hasattr(found, part):
            names = [n for n in dir(found) if not n.startswith("_") and callable(getattr(found, n))]
            raise ValueError(f"{source}: {unknown_name('function', part, names)}")
        found = getattr(found, part)
    if not callable(found) or isinstance(found, type):
        raise ValueError(f"{target} is not a function, a bound method or a callable object")
    return found


@functools.cache
def _from_file(path: Path) -> ModuleType:
    """As `python FILE` would run it, beside its neighbours, but not as `__main__`."""
    path.read_bytes()  # for the error, if it cannot be read
    known = sys.modules.get(path.stem)
    if known is not None and getattr(known, "__file__", None) == str(path):
        return known
    name = path.stem if known is None else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module


def _imported(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.insert(0, "")
    return importlib.import_module(name)
