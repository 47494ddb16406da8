"""Nested parameters: dicts, lists, tuples, namedtuples, dataclasses and plain objects."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeAlias

import optree

from amp.ir.errors import unknown_name

Tree: TypeAlias = Any
Structure: TypeAlias = Any
"""An `optree.PyTreeSpec`."""

_NAMESPACE = "amp"
_OPAQUE_PACKAGES = (sys.stdlib_module_names - {"__main__"}) | {"amp", "numpy", "scipy", "torch"}
_ARRAY_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_priority__", "__dlpack__")


def is_record(x: Any) -> bool:
    """Whether `x` is no more than its attributes, and so can be rebuilt from them."""
    return _is_record_class(x.__class__)


@functools.lru_cache(maxsize=1024)
def _is_record_class(cls: Any) -> bool:
    return cls is SimpleNamespace or (
        cls.__new__ is object.__new__
        and str(cls.__module__).partition(".")[0] not in _OPAQUE_PACKAGES
        and not any(hasattr(cls, name) for name in (*_ARRAY_PROTOCOLS, "__del__"))
    )


def attributes(record: object) -> dict[str, Any]:
    """A record's attributes, whether they live in `__dict__` or in slots."""
    found = dict(getattr(record, "__dict__", ()))
    for cls in type(record).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(record, name):
                    found[name] = getattr(record, name)
    return found


def build_record(cls: Any, fields: Iterable[tuple[str, Any]]) -> Any:
    """An instance with these attributes. `__init__` does not run, and frozen classes work."""
    record = cls.__new__(cls)
    for name, value in fields:
        object.__setattr__(record, name, value)
    return record


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves, and a structure whose `unflatten` puts them back. `None` is a leaf."""
    while True:
        try:
            leaves, structure = optree.tree_flatten(tree, none_is_leaf=True, namespace=_NAMESPACE)
        except RecursionError:
            raise ValueError("the parameters contain themselves, so they are not a tree") from None
        records = [cls for cls in set(map(type, leaves)) if _is_record_class(cls)]
        if not records:
            return leaves, structure
        for cls in records:
            _register(cls)


def flatten_like(tree: Tree, structure: Structure, name: str, model: str) -> list[Any]:
    """The leaves of `tree`, which must have `structure`. The error calls the two by these names."""
    leaves, found = flatten(tree)
    if found == structure:
        return leaves
    given, expected = paths(found), paths(structure)
    if sorted(given) == sorted(expected):  # a list for a tuple, say
        by_path = dict(zip(given, leaves, strict=True))
        if len(by_path) == len(leaves):
            return [by_path[path] for path in expected]
    missing = [path or "(root)" for path in expected if path not in given]
    extra = [path or "(root)" for path in given if path not in expected]
    problems = [f"missing {summary(missing)}"] if missing else []
    if extra:
        problems.append(str(unknown_name("entry", extra[0], missing[:1000])).partition(" Valid")[0])
    raise ValueError(
        f"the tree of the {name} differs from that of the {model}: {'; '.join(problems)}"
    )


def summary(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(function, leaves))


def paths(structure: Structure) -> list[str]:
    """Each leaf's dotted path, such as "blocks.0.qkv". A bare leaf has the empty path."""
    return [
        ".".join(str(getattr(entry, "field", entry.entry)) for entry in accessor)
        for accessor in structure.accessors()
    ]


def _register(cls: type) -> None:
    def take_apart(record: Any) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
        fields = attributes(record)
        names = tuple(sorted(fields))
        return [fields[name] for name in names], names, names

    def put_together(names: Any, values: Iterable[Any]) -> Any:
        return build_record(cls, zip(names, values, strict=True))

    with contextlib.suppress(ValueError):  # another thread registered it first
        optree.register_pytree_node(
            cls, take_apart, put_together, path_entry_type=optree.GetAttrEntry, namespace=_NAMESPACE
        )
