"""What a function can reach without being given it: closures, globals, defaults and classes.

Its arrays become constants of the graph, perhaps after NumPy has computed with them unseen. So
they are found by following the code's names, and compared before each replay.
"""

import contextlib
import functools
import inspect
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from amp.ir.containers import ATOMS, IMMUTABLE, Attribute, children_of, parts
from amp.ir.devices import is_array, to_host
from amp.ir.sites import is_library, is_standard_library
from amp.ir.trees import flatten
from amp.tracing.tracer import Tracer

Link = tuple[str, Callable[[], Any]]
"""A name, and a function that looks up what it stands for now."""

_GLOBAL_GENERATORS = (("np.random", "numpy.random.mtrand", "_rand"), ("random", "random", "_inst"))
_PACKAGES = ("jax", "torch", "cupy", "sklearn", "pandas", "matplotlib")


class Captures:
    def __init__(self, roots: list[Any]) -> None:
        self.arrays: dict[int, Any] = {}
        self._generators: list[tuple[str, Any, Any]] = []
        self._contents: list[tuple[str, Callable[[], Any], Any]] = []
        self._links: list[tuple[str, Callable[[], Any], Any]] = []
        """Those on the way to an array, with what they led to."""

        self._generators += [(type(x).__name__, x, s) for x in roots if (s := _random_state(x))]
        referrers: defaultdict[int, list[tuple[int, Link, Any]]] = defaultdict(list)
        for holder, link, x in _Search(roots).links():
            referrers[id(x)].append((id(holder), link, x))
            if is_array(x) and id(x) not in self.arrays:
                self.arrays[id(x)] = x
                self._contents.append((link[0], lambda x=x: x, _snapshot(x)))  # type: ignore[misc]
            elif (state := _random_state(x)) is not None:
                self._generators.append((link[0], x, state))
        pending = list(self.arrays)
        while pending:
            for holder_id, (name, look_up), x in referrers.pop(pending.pop(), ()):
                self._links.append((name, look_up, x))
                pending.append(holder_id)
        for name, module, attribute in _GLOBAL_GENERATORS:
            if (x := getattr(sys.modules.get(module), attribute, None)) is not None:
                self._generators.append((name, x, _random_state(x)))

    def watch(self, borrowed: Iterable[weakref.ref[np.ndarray]]) -> None:
        """Constants that something still holds, such as a cache, can change too."""
        for key, ref in {id(ref()): ref for ref in borrowed}.items():
            if (x := ref()) is not None and key not in self.arrays:
                self._contents.append(("an array that it uses", ref, _snapshot(x)))

    def changed(self) -> str | None:
        """The name of an array that is no longer what it was."""
        for name, look_up, x in self._links:
            try:
                if look_up() is not x:
                    return name
            except (LookupError, AttributeError, ValueError):
                return name
        for name, ref, snapshot in self._contents:
            if (x := ref()) is not None and _snapshot(x) != snapshot:
                return name
        return None

    def drawn_from(self) -> str | None:
        """The name of a source of random numbers that has moved on."""
        moved = (name for name, x, state in self._generators if _random_state(x) != state)
        return next(moved, None)


def _snapshot(x: Any) -> Any:
    return x._term if type(x) is Tracer else (x.shape, x.dtype, to_host(x).tobytes())


def _random_state(x: Any) -> object:
    package = type(x).__module__
    if str(package).startswith("cupy.random"):
        return object()  # it cannot be read, so it is taken to have changed
    if package == "random":
        with contextlib.suppress(AttributeError, NotImplementedError):
            return repr(x.getstate())
    if str(package).startswith("numpy.random") and hasattr(x, "standard_normal"):
        state = x.bit_generator.state if hasattr(x, "bit_generator") else x.get_state(legacy=False)
        return repr([np.asarray(leaf).tolist() for leaf in flatten(state)[0]])
    return None


class _Search:
    """Modules and classes are searched only for the names that the code found so far uses."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._pending = list(roots)
        self._seen = {id(x): x for x in self._pending}
        self._names: set[str] = {"__call__"}
        self._namespaces: dict[Any, set[str]] = {}

    def links(self) -> Iterator[tuple[Any, Link, Any]]:
        while self._pending:
            while self._pending:
                holder = self._pending.pop()
                yield from self._follow(holder, self._links_of(holder))
            for holder, done in self._namespaces.items():
                names = [n for n in vars(holder) if n not in done and _is_used(n, self._names)]
                done.update(names)
                yield from self._follow(holder, [_item(vars(holder), name) for name in names])

    def _follow(self, holder: Any, links: Iterable[Link]) -> Iterator[tuple[Any, Link, Any]]:
        for link in links:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                if type(x := link[1]()) not in ATOMS:
                    yield holder, link, x
                    if id(x) not in self._seen:
                        self._seen[id(x)] = x
                        self._pending.append(x)

    def _links_of(self, x: Any) -> list[Link]:
        if isinstance(x, FunctionType):
            return self._links_of_function(x)
        if isinstance(x, ModuleType | type):
            module = x if isinstance(x, ModuleType) else sys.modules.get(x.__module__)
            if module is not None and not _is_users(module):
                return []
            self._namespaces[x] = set()
            return [_fixed(base.__name__, base) for base in getattr(x, "__bases__", ())]
        if isinstance(x, IMMUTABLE):
            links = [_fixed(str(key), part) for key, part in parts(x)]
            return [*links, _fixed("method", x.__func__)] if inspect.ismethod(x) else links
        if type(x) is Tracer or is_array(x):
            return []
        links = [_fixed(type(x).__name__, type(x))]
        for key in children_of(x) or ():
            is_attribute = type(key) is Attribute
            links.append(_attribute(x, key.name) if is_attribute else _item(x, key))
        return links + _wrapped_by(x)

    def _links_of_function(self, function: FunctionType) -> list[Link]:
        code = function.__code__
        links: list[Link] = [
            (name, functools.partial(getattr, cell, "cell_contents"))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        if not is_library(code.co_filename) and not is_standard_library(code.co_filename):
            names = set(_names_in(code))
            self._names |= names
            scope = function.__globals__
            links += [_item(scope, name) for name in sorted(names) if name in scope]
            links += [_attribute(function, "__defaults__"), _attribute(function, "__kwdefaults__")]
            links += [_attribute(function, name) for name in vars(function) if name in names]
        return links + _wrapped_by(function)


def _wrapped_by(x: Any) -> list[Link]:
    """The functions inside a decorator, a property or a `custom_vjp`."""
    names = ("__wrapped__", "fget", "func", "_rules")
    return [_attribute(x, name) for name in names if inspect.getattr_static(x, name, x) is not x]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_used(name: str, names: set[str]) -> bool:
    return name in names or name in ("__getitem__", "__getattr__", "__init__", "__post_init__")


def _is_users(module: ModuleType) -> bool:
    if module.__name__.partition(".")[0] in (*sys.builtin_module_names, *_PACKAGES):
        return False
    file = getattr(module, "__file__", None) or ""
    return not (is_library(file) or is_standard_library(file))


def _item(container: Any, key: Any) -> Link:
    return str(key), functools.partial(operator.getitem, container, key)


def _attribute(x: Any, name: str) -> Link:
    return name, functools.partial(getattr, x, name)


def _fixed(name: str, x: Any) -> Link:
    return name, lambda: x
