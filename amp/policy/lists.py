"""Load the built-in allow, deny and follow lists, and the op names that a user may write."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from amp.base.errors import unknown_name
from amp.base.formats import NARROW_FORMATS
from amp.base.resources import LISTS
from amp.policy import document

LIST_NAMES = ("allow", "deny", "follow")
FRAMEWORKS = ("numpy", "onnx", "torch")
"""The frameworks that a policy can be for. Each has its own op names and lists."""

_ANY_FORMAT = NARROW_FORMATS[0].name

# Some ops have several spellings, and each runs the same primitive.
SYNONYMS = {
    "abs": "absolute",
    "amax": "max",
    "amin": "min",
    "conv1d": "conv",
    "conv2d": "conv",
    "conv2d_transpose": "conv_transpose",
    "conv3d": "conv",
    "conv3d_transpose": "conv_transpose",
    "dot": "matmul",
    "digamma": "psi",
    "einsum": "matmul",
    "expit": "sigmoid",
    "inner": "matmul",
    "mod": "remainder",
    "outer": "multiply",
    "vdot": "matmul",
    "vecdot": "matmul",
    "pow": "power",
    "tensordot": "matmul",
    "true_divide": "divide",
}


class Listing(NamedTuple):
    list: str
    reason: str
    """Text for the user. Code that needs the ops under one heading asks `group`."""


@functools.cache
def built_in(dtype: str, framework: str = "numpy") -> Mapping[str, Listing]:
    """Return each op's listing for the narrow format named `dtype`."""
    lists = _read(dtype if framework == "numpy" else framework)
    return {
        op: Listing(name, reason.replace("_", " "))
        for name, groups in lists.items()
        if isinstance(groups, dict)
        for reason, ops in groups.items()
        for op in _names(ops)
    }


def listed_ops(framework: str = "numpy") -> Collection[str]:
    """Return the ops that a framework's lists name, which are the same for every format."""
    return built_in(_ANY_FORMAT, framework).keys()


def group(framework: str, list_name: str, key: str) -> frozenset[str]:
    """Return the ops under one key of ONNX's or PyTorch's lists. An unknown key raises."""
    return frozenset(_names(_read(framework)[list_name][key]))


def op_name(spelling: object, framework: str = "numpy") -> str:
    """Return the name under which an op is listed."""
    name = str(getattr(spelling, "__name__", spelling)).strip().lower().rpartition(".")[2]
    if (listed := _spellings(framework).get(name)) is None:
        error = unknown_name("op", spelling, listed_ops(framework))
        if others := [other for other in FRAMEWORKS if name in _spellings(other)]:
            error = ValueError(f"{error} It is an op of `framework: {others[0]}`, not {framework}.")
        raise error
    return listed


def op_names(listed: object, framework: str = "numpy") -> tuple[str, ...]:
    """Return the listed names of one op, a list of ops, or groups of ops under their reasons."""
    return tuple(sorted({op_name(name, framework) for name in _names(listed)}))


@functools.cache
def _read(name: str) -> Any:
    return document.parse((LISTS / f"{name}.yaml").read_bytes())


@functools.cache
def _spellings(framework: str) -> Mapping[str, str]:
    names = {op.lower(): op for op in listed_ops(framework)}
    return names | SYNONYMS if framework == "numpy" else names


def _names(listed: object) -> Iterator[str]:
    if isinstance(listed, str):
        yield from listed.replace(",", " ").split()
    elif isinstance(listed, Mapping):
        for reason, group in listed.items():
            if group is None:
                raise ValueError(f"`{reason}:` lists no ops; write `reason: [op, op]` or `- op`")
            yield from _names(group)
    elif isinstance(listed, Iterable):
        for item in listed:
            yield from _names(item)
    elif listed is not None:
        yield str(getattr(listed, "__name__", listed))
