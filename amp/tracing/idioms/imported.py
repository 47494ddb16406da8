"""Find the names that the user's code has bound to NumPy's and SciPy's functions.

After `from numpy import zeros`, a call of `zeros` does not pass through NumPy's module. So the name
itself is bound to the substitute for the length of the traced call.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from amp.base.containers import cell_contents
from amp.base.sites import is_installed, is_library, is_standard_library
from amp.tracing.idioms.bytecode import is_only_called

Namespace = dict[str, Any]

_MOST_REMEMBERED, _MOST_WRAPPERS = 256, 32
_HEAP_TYPE = 1 << 9
"""The flag of a class that may have been written in Python."""


class Binding(NamedTuple):
    """A binding is a global name or a variable of a closure."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


class _Found(NamedTuple):
    namespace: Namespace
    state: tuple[Any, ...]
    """The search is made again when this changes, as after an import."""
    bindings: list[Binding]


_found: dict[int, _Found] = {}


def bindings(function: Any, packages: set[str], wanted: Collection[int]) -> list[Binding]:
    """Return the names that `function` may reach and that hold an object whose id is `wanted`.

    If it belongs to an installed package, that is added to `packages`, which count as the user's.
    """
    if (function := _behind(function)) is None or not _may_be_users(function.__code__.co_filename):
        return []
    if is_installed(function.__code__.co_filename):
        packages.add(package_of(function.__globals__))
    found = list(_in_globals(function.__globals__, packages, wanted))
    for owner, name, cell in _cells(function, set()):
        if id(x := cell_contents(cell)) in wanted:
            found += [_of_cell(cell)] if is_only_called(owner.__code__, name) else ()
        elif (scope := _namespace_of(x)) and scope is not function.__globals__:
            found += _in_globals(scope, packages, wanted) if _is_users(scope, packages) else ()
    return found


def package_of(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _behind(x: Any) -> FunctionType | None:
    """Return the Python function that a method, a partial, a decorator or an object calls."""
    for _ in range(_MOST_WRAPPERS):
        if type(x) is MethodType:
            x = x.__func__
        elif type(x) is functools.partial:
            x = x.func
        elif (inner := getattr(x, "__dict__", {}).get("__wrapped__")) is not None:
            x = inner
        elif type(x) is not FunctionType and type(type(x).__call__) is FunctionType:
            x = type(x).__call__
        else:
            break
    return x if type(x) is FunctionType else None


def _cells(function: FunctionType, seen: set[int]) -> Iterator[tuple[FunctionType, str, CellType]]:
    """Yield the variables of a closure, and those of the user's closures in it."""
    seen.add(id(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield function, name, cell
        if type(x := cell_contents(cell)) is FunctionType and id(x) not in seen:
            yield from () if is_installed(x.__code__.co_filename) else _cells(x, seen)


def _namespace_of(x: Any) -> Namespace | None:
    """Return the globals of a module, a function, or the methods of a class or an object."""
    if type(x) is FunctionType:
        return x.__globals__
    if issubclass(type(x), ModuleType):
        return object.__getattribute__(x, "__dict__")  # a lazy module must stay so
    kind = x if issubclass(type(x), type) else type(x)
    members = vars(kind).values() if kind.__flags__ & _HEAP_TYPE else ()
    return next((f.__globals__ for f in members if type(f) is FunctionType), None)


def _in_globals(namespace: Namespace, packages: set[str], wanted: Collection[int]) -> list[Binding]:
    state = len(namespace), len(sys.modules), len(packages), len(wanted)
    found = _found.get(id(namespace))
    if found is None or found.state != state:
        if len(_found) > _MOST_REMEMBERED:
            _found.clear()
        names = [
            Binding(functools.partial(scope.get, name), functools.partial(scope.__setitem__, name))
            for scope in _users_namespaces(namespace, packages)
            for name in _only_called(scope, [k for k, x in list(scope.items()) if id(x) in wanted])
        ]
        found = _found[id(namespace)] = _Found(namespace, state, names)
    return found.bindings


def _only_called(namespace: Namespace, names: list[str]) -> list[str]:
    """Leave out the names that the module's functions store or compare, which must stay NumPy's."""
    members = list(namespace.values()) if names else []
    members += [x for kind in members if issubclass(type(kind), type) for x in vars(kind).values()]
    functions = (f for x in members if callable(x) and (f := _behind(x)))
    codes = [f.__code__ for f in functions if f.__globals__ is namespace]
    return [name for name in names if all(is_only_called(code, name) for code in codes)]


def _users_namespaces(start: Namespace, packages: set[str]) -> list[Namespace]:
    """Return the globals of the user's modules, even of those that `sys.modules` does not list."""
    found = {id(start): start}
    pending = [sys.modules, start]
    while pending:
        for x in list(pending.pop().values()):
            scope = _namespace_of(x)
            if scope and id(scope) not in found and _is_users(scope, packages):
                pending.append(found.setdefault(id(scope), scope))
    return list(found.values())


def _is_users(namespace: Namespace, packages: set[str]) -> bool:
    """Return whether these are the globals of the user's Python, and not of an extension."""
    file = namespace.get("__file__")
    if not isinstance(file, str):
        return namespace.get("__name__") == "__main__"
    return file.endswith(".py") and (not is_installed(file) or package_of(namespace) in packages)


@functools.lru_cache(maxsize=1024)
def _may_be_users(file: str) -> bool:
    return not (is_library(file) or is_standard_library(file))


def _of_cell(cell: CellType) -> Binding:
    return Binding(
        functools.partial(cell_contents, cell), functools.partial(setattr, cell, "cell_contents")
    )
