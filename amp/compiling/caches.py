"""Look inside `functools.cache` and `lru_cache`, whose results are state that code reads."""

import functools
import gc
import itertools
from typing import Any

import numpy as np

from amp.base.containers import ATOMS
from amp.base.devices import is_array
from amp.compiling import links

_WRAPPER = type(functools.cache(id))


def is_cache(x: Any) -> bool:
    return type(x) is _WRAPPER


def is_table(x: Any) -> bool:
    """Return whether a result is only arrays and plain values, which a guard does not compare.

    A cache may hold a table for each of many shapes, and a recording uses one.
    """
    if isinstance(x, tuple):
        return all(map(is_table, x))
    return type(x) in ATOMS or is_array(x) or isinstance(x, np.dtype | np.generic)


class Cache:
    """This is a cache as it was at one time. Only the garbage collector can list what one holds."""

    def __init__(self, name: str, wrapper: Any) -> None:
        self.name, self._wrapper, self._info = f"the cache of {name}", wrapper, wrapper.cache_info()
        self.code = getattr(wrapper.__wrapped__, "__code__", None)
        held = gc.get_referents(wrapper)
        self._entries = [x for x in held if type(x) is dict and x is not vars(wrapper)][-1]
        entries = self._entries.copy()
        self._is_bounded = self._info.maxsize is not None
        if self._is_bounded:  # its dict holds nodes of a list, and each result follows its key
            keys = set(map(id, entries))
            self.results = [x for key, x in itertools.pairwise(held) if id(key) in keys]
            self.results = [x for x in self.results if not isinstance(x, type)]
        else:
            self.results = list(entries.values())
        self.links = [self._link(key) for key in entries]
        """There is one for each entry."""

    def watched(self) -> list[links.Link]:
        """Return the links that a guard needs. Among tables, one is enough to show a clearing."""
        return self.links[-1:] if all(map(is_table, self.results)) else self.links

    def has_grown(self) -> bool:
        return self._wrapper.cache_info().misses != self._info.misses

    def undo(self) -> None:
        """Drop the entries that have come since. A bounded cache can only be emptied."""
        if not self._is_bounded:
            for key in list(self._entries)[self._info.currsize :]:
                del self._entries[key]
        elif not self._info.currsize:
            self._wrapper.cache_clear()

    def _link(self, key: Any) -> links.Link:
        link = links.to_item(self.name, self._entries, key)
        if not self._is_bounded:
            return link
        entries, size, node = self._entries, self._info.maxsize, link.value
        # A full cache evicts entries that would be made again as they were, which is no change.
        return links.to_result(
            self.name, lambda: node if len(entries) == size else entries.get(key)
        )
