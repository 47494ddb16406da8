"""One view of everything that can hold an array: containers, objects and bound functions.

Unlike the trees of parameters, these may share parts, form cycles, and change during a call.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from amp.ir import trees

ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})
IMMUTABLE = (tuple, MethodType, functools.partial)


def children_of(x: Any) -> dict[Any, Any] | None:
    """What a mutable container holds, by key, index or attribute. None for anything else."""
    if isinstance(x, dict):
        return dict(x)
    if isinstance(x, list | deque):
        return dict(enumerate(x))
    return trees.attributes(x) if trees.is_record(x) else None


def reachable(root: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """All but the atoms that can be reached from `root`, depth first, each with its path."""
    seen = {id(root)}
    yield (), root
    pending = [((), iter(_items(root)))]
    while pending:
        path, items = pending[-1]
        for key, x in items:
            if type(x) not in ATOMS and id(x) not in seen:
                seen.add(id(x))
                yield (*path, key), x
                pending.append(((*path, key), iter(_items(x))))  # type: ignore[arg-type]
                break
        else:
            pending.pop()


def rebuilt(x: Any, visit: Callable[[Any], Any]) -> Any:
    """An immutable container with `visit` applied to its parts; `x` itself if none changes."""
    old = [part for _, part in _items(x)]
    new = list(map(visit, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return x
    if isinstance(x, MethodType):
        return MethodType(x.__func__, new[0])
    if isinstance(x, functools.partial):
        split = 1 + len(x.args)
        return functools.partial(
            new[0], *new[1:split], **dict(zip(x.keywords, new[split:], strict=True))
        )
    return type(x)(*new) if hasattr(x, "_fields") else type(x)(new)


def shallow_copy(x: Any) -> Any:
    if isinstance(x, dict | list | deque):
        return copy.copy(x)
    return trees.build_record(type(x), trees.attributes(x).items())


def update(container: Any, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """Change the entries of `container` from `old` to `new`, touching only those that differ."""
    changed = {key: child for key, child in new.items() if key not in old or old[key] is not child}
    removed = old.keys() - new.keys()
    if isinstance(container, list | deque):
        if changed or removed:
            container.clear()
            container.extend(new.values())
    elif isinstance(container, dict):
        for key in removed:
            del container[key]
        for key, child in changed.items():
            container[key] = child
    else:
        for name in removed:
            object.__delattr__(container, name)
        for name, child in changed.items():
            object.__setattr__(container, name, child)


def _items(x: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(x, tuple):
        return zip(getattr(x, "_fields", range(len(x))), x, strict=True)
    if isinstance(x, MethodType):
        return [("self", x.__self__)]
    if isinstance(x, functools.partial):
        return [("func", x.func), *enumerate(x.args), *x.keywords.items()]
    return (children_of(x) or {}).items()
