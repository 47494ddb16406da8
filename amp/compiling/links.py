"""A link is a place that code reads: an item, an attribute, or a variable of a closure.

Its look-up is a C function wherever it can be, since a guard runs them all at each call.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from amp.base.containers import cell_contents

MISSING: Any = type("Missing", (), {})()
"""This is the value of a name that is not bound."""


class Link(NamedTuple):
    name: str
    look_up: Callable[[], Any]
    value: Any
    """This is what the look-up gave when the link was made."""
    put: Callable[[Any], None] | None
    """This binds a value there, where that can be done."""


def to_result(name: str, look_up: Callable[[], Any], put: Any = None) -> Link:
    return Link(name, look_up, look_up(), put)


def to_cell(name: str, cell: CellType) -> Link:
    return to_result(
        name, functools.partial(cell_contents, cell, MISSING), functools.partial(_put_cell, cell)
    )


def to_item(name: str, x: Any, key: Any) -> Link:
    """Link to an item of a mapping or a sequence. The look-up raises if a sequence has shrunk."""
    put = functools.partial(_put_item, x, key) if type(x) in (dict, list) else None
    if isinstance(x, dict):
        return to_result(name, functools.partial(dict.get, x, key, MISSING), put)
    if isinstance(x, Mapping):
        return to_result(name, functools.partial(x.get, key, MISSING))
    return to_result(name, functools.partial(operator.getitem, x, key), put)


def to_attribute(name: str, x: Any, attribute: str) -> Link:
    """Link to an attribute that `x` holds, without running a property or the user's setter."""
    look_up = functools.partial(getattr, x, attribute, MISSING)
    if not isinstance(x, FunctionType | threading.local) and not is_stored(x, attribute):
        look_up = functools.partial(vars(x).get, attribute, MISSING)
    base = type if isinstance(x, type) else type(x) if isinstance(x, threading.local) else object
    return to_result(name, look_up, functools.partial(_put_attribute, base, x, attribute))


def is_stored(x: Any, attribute: str) -> bool:
    """Return whether `x` has this attribute, and reading it runs no code."""
    if isinstance(inspect.getattr_static(type(x), "__getattribute__"), FunctionType):
        return False
    value = inspect.getattr_static(x, attribute, MISSING)
    if not hasattr(type(value), "__get__"):
        return value is not MISSING
    if isinstance(x, type):
        return False
    is_slot = isinstance(value, MemberDescriptorType) and hasattr(value.__objclass__, "__slots__")
    return is_slot or getattr(x, "__dict__", {}).get(attribute) is value


def _put_cell(cell: CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _put_attribute(base: Any, x: Any, attribute: str, value: Any) -> None:
    if value is MISSING:
        base.__delattr__(x, attribute)
    else:
        base.__setattr__(x, attribute, value)


def _put_item(x: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        del x[key]
    else:
        x[key] = value
