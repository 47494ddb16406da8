"""Read the user's bytecode for what tracing cannot see: memos, and uses of captured objects."""

import dis
import functools
import gc
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from amp.base.containers import ATOMS, is_mutable_container, parts
from amp.base.sites import is_library

_METADATA = ("dtype", "ndim", "shape", "size")


def is_cached_property(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), functools.cached_property)


@functools.lru_cache(maxsize=1024)
def memos_of(cls: Any) -> dict[str, set[str]]:
    """Map each memoised attribute to the names that are read to compute it.

    A memo is a `cached_property`, or is assigned after `if self.name is None` or `hasattr`.
    """
    methods = _methods(cls)
    memos = {name: reads for code in methods.values() for name, reads in _assigned_lazily(code)}
    memos |= {
        name: _names_in(code) for name, code in methods.items() if is_cached_property(cls, name)
    }
    for reads in memos.values():
        called: set[str] = set()
        while pending := (reads & methods.keys()) - called:
            called |= pending
            reads.update(*(_names_in(methods[name]) for name in pending))
    return memos


def captured(roots: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each key and object that `roots` reach, through closures, globals and containers."""
    pending: list[tuple[Any, Any]] = [(None, x) for x in roots]
    seen = {}
    while pending:
        key, x = pending.pop()
        yield key, x
        if id(x) not in seen:
            seen[id(x)] = x
            pending += (item for item in _referents(x) if type(item[1]) not in ATOMS)


def only_reads(name: str, objects: Sequence[Any]) -> bool:
    """Return whether the functions among `objects` take an attribute's value, and never set it.

    The methods that they name count too. Code that mentions `stop_gradient` or `setattr` is given
    the benefit of the doubt.
    """
    codes = {x.__code__ for x in objects if type(x) is FunctionType}
    codes = {code for code in codes if not is_library(code.co_filename)}
    classes = set(filter(is_mutable_container, map(type, objects)))
    methods = [item for cls in classes for item in _methods(cls).items()]
    while True:
        names = {"__call__"}.union(*map(_names_in, codes))
        if not (called := {code for method, code in methods if method in names} - codes):
            break
        codes |= called
    uses = {
        step.opname
        for code in itertools.chain.from_iterable(map(_nested, codes))
        for step, following in itertools.pairwise(dis.get_instructions(code))
        if step.argval == name and following.argval not in _METADATA
    }
    excused = "STORE_ATTR" in uses or not names.isdisjoint(("setattr", "stop_gradient"))
    return "LOAD_ATTR" in uses and not excused


def _referents(x: Any) -> Iterable[tuple[Any, Any]]:
    if type(x) is np.ndarray:
        return enumerate(x.flat if x.dtype == object else ())
    if type(x) is MappingProxyType:
        return x.items()
    if type(x) is MethodType:
        return enumerate((x.__self__, x.__func__))
    if type(x) is not FunctionType:
        return parts(x)
    found = [*(x.__defaults__ or ()), *vars(x).values(), *gc.get_referents(*x.__closure__ or ())]
    names = () if is_library(x.__code__.co_filename) else _names_in(x.__code__)
    return enumerate([*found, *(x.__globals__[name] for name in names if name in x.__globals__)])


def _methods(cls: Any) -> dict[str, CodeType]:
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    return {name: code for name, x in members.items() if (code := _code_of(x))}


def _code_of(member: Any) -> CodeType | None:
    if isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, property):
        member = member.fget
    return getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None


def _assigned_lazily(code: CodeType) -> Iterator[tuple[str, set[str]]]:
    """Yield each attribute that is tested and then assigned, with the names read in between."""
    steps = list(dis.get_instructions(code))
    tested: dict[str, int] = {}
    for i, step in enumerate(steps[:-1]):
        is_compared = step.opname == "LOAD_ATTR" and steps[i + 1].opname.endswith("_NONE")
        is_named = step.opname == "LOAD_CONST" and not {"getattr", "hasattr"}.isdisjoint(
            code.co_names
        )
        if is_compared or (is_named and isinstance(step.argval, str)):
            tested[step.argval] = i
        elif step.opname == "STORE_ATTR" and step.argval in tested:
            between = steps[tested.pop(step.argval) + 1 : i]
            yield (
                step.argval,
                {x.argval for x in between if x.opname in ("LOAD_ATTR", "LOAD_METHOD")},
            )


def _names_in(code: CodeType) -> set[str]:
    return {name for part in _nested(code) for name in part.co_names}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
