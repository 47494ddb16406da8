"""Read one `--inputs` option as the arguments of a call."""

import inspect
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from amp.base.errors import unknown_name
from amp.base.formats import is_numeric
from amp.cli.targets import load_function


def load_call(source: str, signature: inspect.Signature) -> inspect.BoundArguments:
    given = load_batch(source)
    if Path(source).suffix.lower() in _READERS:
        return _bound(_arguments(source, given), source, signature)
    return as_call(given, source, signature)


def as_call(made: Any, source: str, signature: inspect.Signature) -> inspect.BoundArguments:
    """Bind what a user's function returned to the model's signature.

    A tuple or a list is taken as positional arguments, a dict of parameter names as keyword
    arguments, and anything else as the only argument.
    """
    by_name = isinstance(made, Mapping) and not signature.parameters.keys().isdisjoint(made)
    return _bound(made if by_name or type(made) in (tuple, list) else (made,), source, signature)


def _bound(given: Any, source: str, signature: inspect.Signature) -> inspect.BoundArguments:
    try:
        return _by_name(given, signature) if isinstance(given, Mapping) else signature.bind(*given)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{source}: {error} (the function takes {', '.join(signature.parameters)})"
        ) from None


def load_batch(source: str) -> Any:
    """Return a file's arrays, by name or in order, or whatever a function returns."""
    suffix = Path(source).suffix.lower()
    if suffix in _READERS:
        return _read(source, suffix)
    if ":" not in source:
        raise ValueError(
            f"{source}: inputs are a .npz, .npy or .safetensors file, or FILE.py:FUNCTION"
        )
    make = load_function(source)
    try:
        inspect.signature(make).bind()
    except TypeError:
        raise ValueError(
            f"{source} must take no arguments, and return those of the model"
        ) from None
    return make()


def _by_name(given: Mapping[str, Any], signature: inspect.Signature) -> inspect.BoundArguments:
    parameters = signature.parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for name in given.keys() - parameters.keys():
            raise unknown_name("argument", name, parameters)
    by_position = [n for n, p in parameters.items() if p.kind is p.POSITIONAL_ONLY and n in given]
    rest = {name: value for name, value in given.items() if name not in by_position}
    return signature.bind(*(given[name] for name in by_position), **rest)


def _read(path: str, suffix: str) -> Any:
    try:
        arrays = _READERS[suffix](path)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error)
        cause = "it holds pickled objects, which are never loaded" if is_pickle else error
        raise ValueError(f"{path} is not a readable {suffix} file: {cause}") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or (
            array.dtype.kind == "V" and not is_numeric(array.dtype)
        ):
            raise ValueError(f"{path}: {name!r} has no dtype. For bfloat16, use .safetensors")
    if arrays and all(re.fullmatch(r"arr_\d+", name) for name in arrays):  # np.savez(file, x, y)
        return [arrays[name] for name in sorted(arrays, key=lambda name: int(name[4:]))]
    return arrays


def _arguments(path: str, arrays: Any) -> Any:
    if isinstance(arrays, list):
        return list(map(_argument, arrays))
    return {name: _argument(value) for name, value in _nested(path, arrays).items()}


def _argument(value: Any) -> Any:
    """Turn an array of rank 0 into a Python number, since a file has no other way to hold one."""
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value


def _nested(path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    """Nest arrays by their dotted names, in dicts, or in lists where the keys count from 0."""
    groups: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        head, _, rest = name.partition(".")
        groups.setdefault(head, {})[rest] = array
    tree = {}
    for head, group in groups.items():
        if "" in group and len(group) > 1:
            raise ValueError(f"{path}: {head!r} is both an array and a group of arrays")
        branch = group[""] if "" in group else _nested(path, group)
        counted = isinstance(branch, dict) and branch.keys() == set(map(str, range(len(branch))))
        tree[head] = [branch[str(i)] for i in range(len(branch))] if counted else branch
    return tree


def _numpy(path: str) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        if not file.read(6).startswith((b"PK", b"\x93NUMPY", b"\x80")):
            raise ValueError("it does not begin as one")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def _safetensors(path: str) -> dict[str, np.ndarray]:
    open(path, "rb").close()  # Python's own error names the path and the cause.
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    except (AttributeError, TypeError) as error:  # It looks the dtype up in NumPy.
        raise ValueError(f"one of its dtypes is not supported ({error})") from None


_READERS = {".npy": _numpy, ".npz": _numpy, ".safetensors": _safetensors}
