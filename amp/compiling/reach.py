"""Find the state that code reads by itself: closures, globals, defaults, classes and modules.

The walk follows what the bytecode names, whether or not that line will run. An object that is used
whole, as by calling its method, is searched for the attributes that any of the code names.
"""

import builtins
import contextlib
import contextvars
import functools
import importlib.util
import inspect
import operator
import os
import reprlib
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MappingView
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from amp.base.containers import ATOMS, IMMUTABLE, Attribute, attributes, cell_contents, parts
from amp.base.devices import is_array, on_device
from amp.compiling import links
from amp.compiling.caches import Cache, is_cache, is_table
from amp.compiling.links import MISSING, Link
from amp.compiling.opaque import (
    holds_bytes,
    inherits_code,
    installed_package,
    is_compared_whole,
    is_opaque,
    is_plain_mapping,
    is_users,
    is_users_code,
)
from amp.compiling.reads import Access, End, Item, reads_of
from amp.compiling.signature import Path, dotted

_WRITES = (End.SET_ITEM, "add", "append", "appendleft", "clear", "extend", "insert", "update")
_NOT_IMPLICIT = ("__del__", "__init_subclass__", "__repr__", "__str__")
"""Python calls the other special methods without naming them, in ways that may affect a result."""
_MANY = 64
"""A longer container of plain values is compared with `==`, so there 1 does not differ from 1.0."""


class Reach:
    """This holds all that `roots` read. Each root comes with its path among the arguments."""

    def __init__(self, roots: Iterable[tuple[Path, Any]], taken: Iterable[str] = ()) -> None:
        """`taken` names further attributes that are read, of any object that is used whole."""
        self.links: list[Link] = []
        self.summaries: list[Link] = []
        """These look up a new object each time, such as a length or the keys, to compare by ==."""
        self.found: dict[int, tuple[str, Any]] = {}
        """This maps the id of each object that is used whole to a name for it, and the object."""
        self.names: set[str] = set()
        """These are the names of all the globals and attributes in the code."""
        self._uses: defaultdict[str, dict[Access, None]] = defaultdict(dict)
        self._uses.update({attribute: {(): None} for attribute in taken})
        self.caches: list[Cache] = []
        self._reflecting: set[str] = set()
        """These are the installed packages, or "" for other code, that read attributes unnamed."""
        self._opened: list[tuple[str, Any, dict[str, Any], set[tuple[str, Access]]]] = []
        self._seen: set[Any] = set()
        roots = list(roots)
        self._pending: list[tuple[str, Any, Access]] = [(dotted(path), x, ()) for path, x in roots]
        while self._pending:
            while self._pending:
                self._read(*self._pending.pop())
            for opened in self._opened:
                self._search(*opened)
        for name, x, *_ in self._opened:
            self._watch_names(name, x)
        for name, x in self.found.values():
            if type(x) is threading.Event and "is_set" in self._uses:
                self._summarise(name, x.is_set)
        unnamed = {id(x) for path, x in roots if not self._may_take(path)}
        unnamed -= {id(link.value) for link in self.links}
        self.opaque = [
            (name, x)
            for key, (name, x) in self.found.items()
            if key not in unnamed and is_opaque(x)
        ]
        """These are the objects that it uses and whose state cannot be compared."""

    def filled(self) -> str | None:
        """Return the name of a cache that has gained an entry since, or else None."""
        return next((cache.name for cache in self.caches if cache.has_grown()), None)

    def unfill(self) -> None:
        for cache in self.caches:
            cache.undo()

    def of_result(self, name: str, x: Any) -> "Reach":
        """Return what the same code may read of an object that it has just made."""
        return Reach([((name,), x)], self._uses)

    def _may_take(self, path: Path) -> bool:
        """Return whether the code names the last attribute on a path, if there is one."""
        last = next((key.name for key in reversed(path) if type(key) is Attribute), None)
        return last is None or last in self._uses or bool(self._reflecting)

    def _read(self, name: str, x: Any, access: Access) -> None:
        """Note all that the result of taking `access` from `x` depends on."""
        if type(x) in ATOMS or x is MISSING or not self._is_new(id(x), access):
            return
        step, rest = (access[0], access[1:]) if access and not is_array(x) else (None, ())
        if isinstance(x, ModuleType) and not is_users(x):
            if x is os and step in ("environ", "getenv"):
                self._pending.append(("os.environ", os.environ, rest))
        elif step is End.LENGTH and type(x) in (deque, dict, list, set):
            self._summarise(f"len({name})", functools.partial(len, x))
        elif step == "get" and is_plain_mapping(x) and rest and type(rest[0]) is Item:
            self._item(name, x, rest[0].key, ())
        elif type(step) is Item and (is_plain_mapping(x) or _is_index(x, step.key)):
            self._item(name, x, step.key, rest)
        elif type(step) is str and links.is_stored(x, step):
            self._attribute(name, x, step, rest)
        elif access:
            for i, attribute in enumerate(access):  # what follows a property is not known either
                if type(attribute) is str:
                    self._uses[attribute][access[i + 1 :]] = None
            self._pending.append((name, x, ()))
        else:
            self.found[id(x)] = (name, x)
            self._whole(name, x)

    def _whole(self, name: str, x: Any) -> None:
        if on_device(x) or (is_array(x) and not is_users(type(x))):
            if type(x) is np.ndarray and x.dtype == object:
                self._pending += [(f"an item of {name}", item, ()) for item in x.flat]
            return
        if x is os.getenv:
            self._pending.append(("os.environ", os.environ, ()))
        elif isinstance(x, FunctionType):
            self._function(x)
        elif isinstance(x, type):
            self._pending += [(base.__name__, base, ()) for base in x.__bases__]
        elif isinstance(x, functools.partial):
            self._pending += [(name, x.func, ()), (name, x.args, ()), (name, x.keywords, ())]
        elif isinstance(x, IMMUTABLE):
            self._pending += [(name, part, ()) for _, part in parts(x)]
        elif isinstance(x, Mapping | deque | list):
            self._items(name, x)
        elif isinstance(x, set | frozenset):
            self._pending += [(f"an item of {name}", item, ()) for item in x]
            if isinstance(x, set):
                self._summarise(name, x.copy)
        elif isinstance(x, MappingView) and hasattr(x, "mapping"):
            self._pending.append((name, x.mapping, ()))
        elif is_cache(x):
            self._cache(name, x)
        elif type(x) in (operator.attrgetter, operator.methodcaller):
            self._getter(name, x)
        elif isinstance(x, np.random.SeedSequence):
            self._summarise(name, functools.partial(getattr, x, "n_children_spawned"))
        elif isinstance(x, BuiltinMethodType | MethodWrapperType):
            if not _only_writes(x.__self__, (x.__name__,)):
                self._pending.append((name, x.__self__, ()))
        elif type(x) is weakref.ref:
            self._follow(links.to_result(name, x), (), id(x))
        elif type(x) is contextvars.ContextVar:
            self._follow(links.to_result(name, functools.partial(x.get, MISSING)), (), id(x))
        elif holds_bytes(x):
            self._summarise(name, lambda: memoryview(x).tobytes())
        if isinstance(x, ModuleType):
            self._opened.append((x.__name__, x, dict(vars(x)), set()))
            return
        self._pending.append((type(x).__name__, type(x), ()))
        self._pending += [(name, inner, ()) for inner in _wrapped_by(x)]
        if is_compared_whole(x):
            self._library_state(name, x)
        elif _shows_attributes(x):
            self._opened.append((name, x, _attributes(x), set()))

    def _cache(self, name: str, x: Any) -> None:
        if not str(x.__module__).startswith("amp."):
            self.caches.append(cache := Cache(name, x))
            self.links += cache.watched()
            self._pending += [(f"{name}()", y, ()) for y in cache.results if not is_table(y)]

    def _getter(self, name: str, x: Any) -> None:
        maker, arguments = x.__reduce__()
        self._pending.append((name, (maker, arguments), ()))
        for path in (y for y in (*getattr(maker, "args", ()), *arguments) if type(y) is str):
            for attribute in path.split("."):
                self._uses[attribute][()] = None

    def _library_state(self, name: str, x: Any) -> None:
        """Watch all that `x` holds, since the code that reads it is not searched."""
        for attribute, value in attributes(x).items():
            # Every distribution holds the global generator, which is watched where code may draw.
            is_shared = value is np.random.mtrand._rand or isinstance(value, ModuleType)
            if not is_shared and not attribute.startswith("__"):
                # With no `put`, the library is not given a stand-in for a generator.
                link = links.to_attribute(f"{name}.{attribute}", x, attribute)._replace(put=None)
                self._follow(link, (), id(x), attribute)

    def _function(self, function: FunctionType) -> None:
        code, name = function.__code__, function.__name__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_users_code(function):  # a library's wrapper leads on to the user's function
            held = map(cell_contents, cells.values())
            self._pending += [(name, x, ()) for x in held if callable(x)]
            if "dispatch" in vars(function):  # it comes from `functools.singledispatch`
                self._pending.append((name, vars(function).get("registry"), ()))
            return
        reads, scope = reads_of(code), function.__globals__
        self.names |= reads.names
        if reads.reflects:
            self._reflecting.add(installed_package(scope))
        for attribute, access in reads.attributes:
            self._uses[attribute][access] = None
        for variable, access in reads.cells:
            if (cell := cells.get(variable)) is not None:
                self._follow(links.to_cell(variable, cell), access, id(cell))
        for variable, access in reads.globals:
            if variable in scope or not hasattr(builtins, variable):
                self._item("", scope, variable, access)
        for module in reads.imports:
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(module, scope.get("__package__"))
                self._item("", sys.modules, module, ())
                self._item("", sys.modules, module.partition(".")[0], ())
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                self._attribute(name, function, attribute, ())

    def _items(self, name: str, x: Any) -> None:
        is_mapping = isinstance(x, Mapping)
        if is_mapping and not is_plain_mapping(x) and not isinstance(x, dict):
            return  # it computes its items, from its attributes or from a file
        values = dict.values(x) if isinstance(x, dict) else x.values() if is_mapping else x
        if is_mapping:
            self._summarise(f"the keys of {name}", functools.partial(list, x))
        if len(x) > _MANY and all(map(_is_plain_value, values)):
            self._summarise(name, functools.partial(list, values))
            return
        if not is_mapping:
            self._summarise(f"len({name})", functools.partial(len, x))
        for key in list(x) if is_mapping else range(len(x)):
            self._item(name, x, key, ())
            self._pending.append((name, key, ()))

    def _search(
        self, name: str, x: Any, held: dict[str, Any], done: set[tuple[str, Access]]
    ) -> None:
        """Read the attributes of `x` that the code found so far may take."""
        everything = self._reads_all_of(x)
        for attribute, value in held.items():
            if attribute.startswith("__") and attribute.endswith("__"):
                is_whole = callable(value) and attribute not in _NOT_IMPLICIT
            else:
                is_whole = everything and not isinstance(value, ModuleType)
            for access in [()] if is_whole else self._uses.get(attribute, ()):
                if (attribute, access) not in done:
                    done.add((attribute, access))
                    self._attribute(name, x, attribute, access)

    def _reads_all_of(self, x: Any) -> bool:
        """Reflection is taken to stay within one package, or else a search would have no end."""
        cls = x if isinstance(x, type) else type(x)
        module = x if isinstance(x, ModuleType) else sys.modules.get(cls.__module__)
        if not isinstance(x, ModuleType | type) and ("" in self._reflecting or inherits_code(cls)):
            return True
        return installed_package(getattr(module, "__dict__", {})) in self._reflecting

    def _watch_names(self, name: str, x: Any) -> None:
        """Watch for an attribute that the code names, and that `x` does not have yet."""
        names: Any = list if self._reads_all_of(x) else frozenset(self._uses).intersection
        has_slots = any(vars(base).get("__slots__") for base in type(x).__mro__)
        name = f"the attributes of {name}"
        if has_slots or isinstance(x, threading.local) or not hasattr(x, "__dict__"):
            self._summarise(name, lambda: names(_attributes(x)))
        else:
            self._summarise(name, functools.partial(names, vars(x)))

    def _item(self, name: str, x: Any, key: Any, access: Access) -> None:
        name = f"{name}[{reprlib.repr(key)}]" if name else key
        self._follow(links.to_item(name, x, key), access, id(x), Item(key))

    def _attribute(self, name: str, x: Any, attribute: str, access: Access) -> None:
        link = links.to_attribute(f"{name}.{attribute}", x, attribute)
        self._follow(link, access, id(x), attribute)

    def _follow(self, link: Link, access: Access, *place: Any) -> None:
        if not _only_writes(link.value, access):
            if self._is_new(place):
                self.links.append(link)
            self._pending.append((link.name, link.value, access))

    def _summarise(self, name: str, look_up: Callable[[], Any]) -> None:
        self.summaries.append(links.to_result(name, look_up))

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _only_writes(x: Any, access: Access) -> bool:
    if type(x) in (deque, dict, list, set) and len(access) == 1 and access[0] in _WRITES:
        return True
    return access == (End.SET_ATTRIBUTE,) and not is_array(x)


def _is_plain_value(x: Any) -> bool:
    return type(x) in ATOMS or (type(x) is tuple and all(map(_is_plain_value, x)))


def _is_index(x: Any, key: Any) -> bool:
    return type(x) in (deque, list, tuple) and type(key) is int and -len(x) <= key < len(x)


def _shows_attributes(x: Any) -> bool:
    if isinstance(x, FunctionType):
        return is_users_code(x)
    if isinstance(x, type):
        return is_users(x)
    module = str(type(x).__module__)
    holders = ("argparse", "collections", "types")
    return is_users(type(x)) or isinstance(x, threading.local) or module.startswith(holders)


def _attributes(x: Any) -> dict[str, Any]:
    return dict(vars(x)) if isinstance(x, type | threading.local) else attributes(x)


def _wrapped_by(x: Any) -> list[Any]:
    """Return the functions inside a method, a decorator, a property or a `custom_vjp`."""
    names = ("__func__", "__wrapped__", "_rules", "fget", "func", "pyfunc")
    if isinstance(x, type) or is_users(type(x)):
        return []
    return [getattr(x, name) for name in names if inspect.getattr_static(x, name, x) is not x]
