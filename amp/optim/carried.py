"""Track the arrays of a parameter tree that are not trained: frozen floats, and integers.

The model may write to them, or put others in their places, so they are known by their paths.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from amp.base import containers, trees
from amp.base.devices import device_of, to_device
from amp.base.formats import Array, is_float
from amp.base.trees import Tree
from amp.tracing.term import is_plain_array


class Carried:
    def __init__(self, tree: Tree, trained: Collection[int]) -> None:
        """Find the arrays of `tree` whose positions among its leaves are not in `trained`."""
        leaves, structure = trees.flatten(tree)
        paths, keys = trees.paths(structure), trees.keys(structure)
        carried = [i for i, x in enumerate(leaves) if i not in trained and is_plain_array(x)]
        self._tree, self._keys = tree, {paths[i]: keys[i] for i in carried}
        self.originals = {paths[i]: leaves[i] for i in carried}
        self.paths = [paths[i] for i in carried]
        """Unlike the keys of `originals`, this list shows a path that two arrays share."""

    def current(self) -> dict[str, Any]:
        """Return what is now at each path, or None where there is nothing."""
        return {path: _find(self._tree, keys) for path, keys in self._keys.items()}

    def frozen(self) -> dict[str, Any]:
        return {p: x for p, x in self.current().items() if is_float(self.originals[p].dtype)}

    def restore(self, path: str, value: np.ndarray) -> None:
        """Make `value`, which the caller gives up, the contents of `path`."""
        keys, original = self._keys[path], self.originals[path]
        value = to_device(value, device_of(original))
        if (value.shape, value.dtype) == (original.shape, original.dtype):
            original[...] = value
            value = original
        if _find(self._tree, keys) is not value:
            _put(self._tree, keys, value)


def _find(node: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        node = dict(containers.parts(node)).get(key)
    return node


def _put(node: Any, keys: Sequence[Any], value: Array) -> Any:
    """Set `value` at the path `keys`, and return `node`. A tuple on the way is rebuilt."""
    if not keys:
        return value
    parts = dict(containers.parts(node))
    parts[keys[0]] = child = _put(parts.get(keys[0]), keys[1:], value)
    if isinstance(node, tuple):
        children = iter(parts.values())
        return containers.rebuilt(node, lambda _: next(children))
    containers.store(node, {keys[0]: child})
    return node
