"""Give a buffer the interface of an array. Each op runs in plain NumPy, or else on its tracer."""

import copy
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.base.formats import Array, widened
from amp.base.sites import is_installed, is_library
from amp.tracing.idioms.buffer import Buffer, adopted, copied, needs_tracer
from amp.tracing.idioms.memory import Memory, refuse_plain_read
from amp.tracing.idioms.operands import arrays_in, mapped
from amp.tracing.lowerings.dispatch import array, holds_tracer
from amp.tracing.tracer import LOWERINGS, Tracer

_WRITE_TO_FIRST = {"at", "copyto", "fill", "fill_diagonal", "put_along_axis", "putmask"}
_TAKE_VIEWS = {
    *("array_split", "dsplit", "hsplit", "split", "unstack", "vsplit"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "expand_dims", "ravel", "reshape", "squeeze"),
    *("broadcast_to", "diagonal", "flip", "fliplr", "flipud", "sliding_window_view"),
    *("matrix_transpose", "moveaxis", "rollaxis", "swapaxes", "transpose"),
}
_READS = "bool complex contains float format index int len reduce_ex repr str"


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any], writes: bool = False) -> Any:
    """Call a function with buffers among its arguments. With `writes`, it changes the first."""
    arrays = arrays_in((*args, *kwargs.values()))
    buffers = [x for x in arrays if type(x) is Buffer]
    name = getattr(function, "__name__", "")
    targets = _targets(args, kwargs, writes or name in _WRITE_TO_FIRST)
    is_followed = any(x.is_followed for x in buffers)
    is_traced = (
        any(type(x) is Tracer or needs_tracer(x) for x in arrays)
        or any(memory.loan is None for memory in targets)
        or (is_followed and name not in _TAKE_VIEWS and not _is_plain_work(arrays))
    )

    def operand(x: Buffer) -> Array:
        if not is_traced:
            return x.plain()
        if function is _store and x is args[0] and targets:  # It is not read, so it may be behind.
            return x.tracer()
        return x.traced() if x.memory in targets else x.resolved()

    given = {id(x): operand(x) for x in buffers}
    replace = functools.partial(mapped, lambda x: given.get(id(x), x))
    result = function(*map(replace, args), **{key: replace(x) for key, x in kwargs.items()})
    returned = {id(given[id(x)]): x for x in buffers}

    def finish(x: Any, position: int | None = None) -> Any:
        if id(x) in returned:
            return returned[id(x)]
        if type(x) is Tracer:
            return _real_again(x, arrays, name) if is_followed else x
        if type(x) is not np.ndarray or is_traced:
            return x
        if not any(np.may_share_memory(x, given.get(id(y), y)) for y in arrays):
            return adopted(x, is_followed) if any(y.is_open for y in buffers) else x
        if len(buffers) == 1 and args and args[0] is buffers[0]:
            return buffers[0].viewed(x, _taking(function, args[1:], kwargs, position))
        return x

    if type(result) is list or isinstance(result, tuple):
        parts = [finish(x, position) for position, x in enumerate(result)]
        return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
    return finish(result)


def _targets(args: Sequence[Any], kwargs: dict[str, Any], writes_to_first: bool) -> list[Memory]:
    """Return the memory of each buffer that a call writes to, and that may take traced values."""
    named = (kwargs.get(name) for name in ("a", "arr", "dst"))
    written = arrays_in([kwargs.get("out"), *((args[:1] or named) if writes_to_first else ())])
    buffers = [x for x in written if type(x) is Buffer and x.is_open]
    for x in buffers:
        if x.memory and x.memory.loan and not (x.is_cut_off or x.flags.writeable):
            raise ValueError("assignment destination is read-only")
    return [x.memory for x in buffers if x.memory]


def _is_plain_work(arrays: Sequence[Array]) -> bool:
    """Return whether an op is on float64 vectors.

    These keep their precision, so that probabilities which were normalised there still sum to 1.
    """
    return all(
        x.ndim < 2 and (type(x) is not Buffer or not x.is_followed or x.dtype == np.float64)
        for x in arrays
    )


def _real_again(result: Tracer, operands: Sequence[Array], name: str) -> Array:
    """Return the result of an op on real arrays as a real array, which C code can take."""
    were_real = not any(needs_tracer(x) or (type(x) is Tracer and x.ndim) for x in operands)
    if not were_real or not result.ndim or result.root.watchers or needs_tracer(result):
        return result
    dtype, is_asked = result.term.dtype, name == "astype"
    return copied(result, dtype if is_asked else widened(dtype), is_asked=is_asked)


def _taking(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], position: int | None
) -> Callable[[Array], Array]:
    """Return the function that takes a view again, from copies of what the user may yet change."""
    args, kwargs = copy.deepcopy((args, kwargs))
    if position is None:
        return lambda x: function(x, *args, **kwargs)
    return lambda x: function(x, *args, **kwargs)[position]


def _getitem(self: Buffer, index: Any) -> Any:
    if self.is_cut_off or _is_traced_index(index):
        return _apply(_load, (self, index), {})
    index, whole = _plain_index(index), self.plain()
    part = whole[index]
    if type(part) is np.ndarray and np.may_share_memory(part, whole):
        return self.viewed(part, operator.itemgetter(index))
    if not self.is_followed or _is_plain_work([self]):
        return adopted(part, self.is_followed) if self.is_open else part
    return _real_again(self.element(index, part), [self], "")


def _setitem(self: Buffer, index: Any, value: Any) -> None:
    if not (self.is_cut_off or _is_traced_index(index)):
        index = _plain_index(index)
        is_constant = type(value) in (int, float) or issubclass(type(value), np.generic)
        if is_constant and not self.is_followed and self.flags.writeable:
            return _store(self.plain(), index, value)
    return _apply(_store, (self, index, value), {}, writes=True)


def _load(x: Array, index: Any) -> Array:
    return LOWERINGS[operator.getitem](x, index)


def _store(x: Array, index: Any, value: Any) -> None:
    x[index] = value


def _is_traced_index(index: Any) -> bool:
    if type(index) is slice:
        return needs_tracer(index.start) or needs_tracer(index.stop)
    return any(map(_is_traced_index, index)) if type(index) is tuple else needs_tracer(index)


def _plain_index(index: Any) -> Any:
    """Return an index with no tracer in it. A view keeps its index, so this is a copy."""
    if type(index) is tuple:
        return tuple(map(_plain_index, index))
    if type(index) is Tracer:
        return np.array(index.term.data)[()]
    return index.plain() if type(index) is Buffer else index


def _ufunc(self: Buffer, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if self.is_cut_off and any(x.dtype == object for x in arrays_in(inputs)):
        refuse_plain_read()  # `plain.dot(x)` multiplies by an emptied array of rank 0
    if method == "__call__":
        inputs = tuple(
            array(x) if type(x) in (list, tuple) and holds_tracer(x) else x for x in inputs
        )
    return _apply(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)


def _clip(x: Array, min: Any = None, max: Any = None, out: Any = None) -> Array:
    return np.clip(x, min, max, out=out)


def _method(name: str) -> Callable[..., Any]:
    def call(x: Array, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    call.__name__ = name
    # A plain array's method would not hand a traced operand to amp, but NumPy's function does.
    function = {"clip": _clip, "dot": np.dot, "take": np.take}.get(name, call)
    return lambda self, *args, **kwargs: _apply(function, (self, *args), kwargs, name == "sort")


def _attribute(name: str) -> property:
    """Return an attribute of the array itself or, once that is cut off, of the tracer."""
    own = vars(np.ndarray)[name]

    def get(self: Buffer) -> Any:
        if self.is_cut_off:
            # A library that asks for the layout, as numba does, is about to use the memory.
            file = sys._getframe(1).f_code.co_filename
            if name in ("flags", "strides") and is_installed(file) and not is_library(file):
                refuse_plain_read()
            if name in ("dtype", "itemsize", "strides"):
                return self.described(name)
            return getattr(self.tracer(), name)
        return own.__get__(self if name in ("base", "flags", "setflags") else self.plain())

    def put(self: Buffer, value: Any) -> None:
        if name in ("dtype", "strides") and not self.is_cut_off:
            own.__set__(self, value)
            self.memory = None  # No view of the tracer is like it now, so it is a plain array.
        else:
            setattr(self.readable(), name, value)

    return property(get, Buffer.set_shape if name == "shape" else put)


def _read(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.readable(), name)(*args)


def _astype(self: Buffer, dtype: Any, *args: Any, **kwargs: Any) -> Array:
    if not kwargs.get("copy", True) and np.dtype(dtype) == self.dtype == np.float64:
        return self  # Its tracer may be narrower, but NumPy would not copy.
    return _method("astype")(self, dtype, *args, **kwargs)


def _multiply(self: Buffer, other: Any) -> Array:
    """Leave `*` to an `np.matrix`, as Python does for a plain array on its left."""
    return self.readable() * other if type(other) is np.matrix else np.ndarray.__mul__(self, other)


def _export(self: Buffer, flags: int) -> memoryview:
    """Export a plain view, since emptying an array frees what NumPy 2.5 has exported of it.

    Python calls this from 3.12 on, which that NumPy needs.
    """
    return refuse_plain_read() if self.is_cut_off else self.plain().data


def _public(name: str) -> Any:
    is_op = callable(vars(Tracer).get(name)) and name not in ("item", "tolist")
    return _method(name) if is_op else _attribute(name)


_INTERFACE = {
    **{name: _public(name) for name in dir(np.ndarray) if name[0] != "_" and name != "resize"},
    **{f"__{name}__": _read(f"__{name}__") for name in _READS.split()},
    "flat": property(LOWERINGS["flat"], lambda self, x: self.flat.__setitem__(slice(None), x)),
    "astype": _astype,
    "T": property(lambda self: np.transpose(self)),
    "mT": property(lambda self: np.matrix_transpose(self)),
    "__array_function__": lambda self, function, _, args, kwargs: _apply(function, args, kwargs),
    "__array_ufunc__": _ufunc,
    "__buffer__": _export,
    "__copy__": lambda self: self.copy("K"),
    "__deepcopy__": lambda self, memo: self.copy("K"),
    "__getitem__": _getitem,
    "__imatmul__": lambda self, other: np.matmul(self, other, out=self),
    "__iter__": lambda self: (self[i] for i in range(len(self))),
    "__mul__": _multiply,
    "__setitem__": _setitem,
}
for _name, _member in _INTERFACE.items():
    setattr(Buffer, _name, _member)
