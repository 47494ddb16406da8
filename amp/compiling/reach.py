"""Find what code reaches by itself: closures, globals, defaults, classes and modules."""

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from amp.base.containers import ATOMS, IMMUTABLE, Attribute, attributes, children_of, parts
from amp.base.devices import is_array
from amp.base.sites import is_library, is_standard_library

_PACKAGES = ("amp", "cupy", "jax", "matplotlib", "numpy", "sklearn", "torch")
"""Their objects hold no array that a traced function could use as it is."""
_IMPLICIT = ("__call__", "__getattr__", "__getitem__", "__init__", "__post_init__")
_MOST_ATOMS = 256


class Link(NamedTuple):
    name: str
    look_up: Callable[[], Any]
    """This returns what the name stands for now."""


class Reach:
    """This holds all that `roots` reach. Modules and classes are searched only for names in use."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.names: set[str] = set(_IMPLICIT)
        self.found = {id(x): x for x in roots}
        self.links: list[tuple[Any, Link, Any]] = []
        """Each item is a holder, one of its links, and what the link leads to."""
        self._pending = list(self.found.values())
        self._namespaces: dict[Any, set[str]] = {}
        while self._pending:
            while self._pending:
                holder = self._pending.pop()
                self._follow(holder, self._links_of(holder))
            for holder, done in self._namespaces.items():
                names = [name for name in vars(holder) if name in self.names and name not in done]
                done.update(names)
                self._follow(holder, [_item(vars(holder), name) for name in names])

    def _follow(self, holder: Any, links: Iterable[Link]) -> None:
        for link in links:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                self.links.append((holder, link, x := link.look_up()))
                if type(x) not in ATOMS and id(x) not in self.found:
                    self.found[id(x)] = x
                    self._pending.append(x)

    def _links_of(self, x: Any) -> list[Link]:
        if is_array(x):
            return []
        if isinstance(x, FunctionType):
            return self._links_of_function(x) + _wrapped_by(x)
        if isinstance(x, ModuleType | type):
            if _is_users(x):
                self._namespaces[x] = set()
            return [_fixed(base.__name__, base) for base in getattr(x, "__bases__", ())]
        if isinstance(x, IMMUTABLE):
            links = [_fixed(str(key), part) for key, part in parts(x) if type(part) not in ATOMS]
            return [*links, _fixed("method", x.__func__)] if inspect.ismethod(x) else links
        held = held_by(x)
        links = [
            _attribute(x, key.name) if type(key) is Attribute else _item(x, key)
            for key, child in held.items()
            if type(child) not in ATOMS or len(held) <= _MOST_ATOMS
        ]
        return [_fixed(type(x).__name__, type(x)), *links, *_wrapped_by(x)]

    def _links_of_function(self, function: FunctionType) -> list[Link]:
        code = function.__code__
        links = [
            Link(name, functools.partial(getattr, cell, "cell_contents"))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        if is_library(code.co_filename) or is_standard_library(code.co_filename):
            return links
        self.names.update(names := sorted(set(_names_in(code))))
        scopes = (function.__globals__, vars(function), sys.modules)  # the last for `import`
        links += [_item(scope, name) for scope in scopes for name in names if name in scope]
        return [
            *links,
            _attribute(function, "__defaults__"),
            _attribute(function, "__kwdefaults__"),
        ]


def held_by(x: Any) -> dict[Any, Any]:
    """Return the items and attributes of `x`, even if amp could not rebuild such an object."""
    if (children := children_of(x)) is not None:
        return children
    if isinstance(x, Mapping):
        return dict(x) if type(x).__module__ in ("builtins", "collections") else {}
    if isinstance(x, threading.local):
        return {Attribute(name): child for name, child in vars(x).items()}
    if _is_users(type(x)) or type(x).__module__.startswith("scipy.sparse"):
        return {Attribute(name): child for name, child in attributes(x).items()}
    return {}


def _is_users(x: ModuleType | type) -> bool:
    module = x if isinstance(x, ModuleType) else sys.modules.get(x.__module__)
    if module is None:
        return True
    if module.__name__.partition(".")[0] in (*sys.builtin_module_names, *_PACKAGES):
        return False
    file = getattr(module, "__file__", None) or ""
    return not (is_library(file) or is_standard_library(file))


def _wrapped_by(x: Any) -> list[Link]:
    """Return links to the functions inside a decorator, a property or a `custom_vjp`."""
    names = ("__wrapped__", "fget", "func", "_rules")
    return [_attribute(x, name) for name in names if inspect.getattr_static(x, name, x) is not x]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _item(container: Any, key: Any) -> Link:
    return Link(str(key), functools.partial(operator.getitem, container, key))


def _attribute(x: Any, name: str) -> Link:
    return Link(name, functools.partial(getattr, x, name))


def _fixed(name: str, x: Any) -> Link:
    return Link(name, lambda: x)
