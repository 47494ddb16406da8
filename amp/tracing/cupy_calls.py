"""Send each `cupy.*` call on a tracer to the lowering of the NumPy function of the same name.

CuPy's ufuncs ask their arguments, as NumPy's do. Its other functions ask nobody, so they are
wrapped when a CuPy array is first traced. A call without a tracer passes straight through.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import Array
from amp.primitives import Kind, Primitive, special
from amp.primitives.declaration import single_op
from amp.tracing.bind import bind
from amp.tracing.context import REGION
from amp.tracing.lowerings.dispatch import array, holds_tracer
from amp.tracing.lowerings.fallback import run_untraced
from amp.tracing.tracer import LOWERINGS, Tracer

_upload = Primitive(
    "upload",
    Kind.MOVEMENT,
    lambda x: sys.modules["cupy"].asarray(x),
    ("x",),
    (single_op(lambda g: g),),
)

# To `isinstance` a tracer is a CuPy array, so these would not leave themselves to it, and their
# Cython can neither take nor return one.
_METHODS = {
    "__eq__": np.equal,
    "__ne__": np.not_equal,
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__matmul__": np.matmul,
    "dot": np.dot,
}


@functools.cache
def wrap_functions(cupy: Any) -> None:
    """Make CuPy's functions dispatch on tracers. Only the first call does anything."""
    own: dict[str, Callable[..., Any]] = {
        "array": _array,
        "asanyarray": _asarray,
        "asarray": _asarray,
        "ascontiguousarray": lambda a, dtype=None: _asarray(a, dtype, "C"),
        "asnumpy": lambda a, *args, **kwargs: a.get(*args, **kwargs),
    }
    for theirs, numpys in ((cupy, np), (cupy.linalg, np.linalg), (cupy.fft, np.fft)):
        for name in dir(theirs):
            function, twin = getattr(theirs, name, None), vars(numpys).get(name)
            if theirs is cupy and name in own:
                _wrap(theirs, name, own[name])
            elif _dispatches(twin) and twin in LOWERINGS and not isinstance(function, cupy.ufunc):
                _wrap(theirs, name, functools.partial(_call_twin, twin))
    for name, twin in _METHODS.items():
        _wrap(cupy.ndarray, name, functools.partial(_call_twin, twin))


def call_kernel(tracer: Tracer, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Handle the call of a CuPy ufunc or `ElementwiseKernel` on a tracer."""
    if isinstance(kernel, sys.modules["cupy"].ufunc):
        if isinstance(twin := vars(np).get(kernel.name.removeprefix("cupy_")), np.ufunc):
            return _call_twin(twin, *args, **kwargs)
        module = sys.modules.get("cupyx.scipy.special")
        for name, op in special.SCIPY.items() if len(args) == kernel.nin and not kwargs else ():
            if getattr(module, name, None) is kernel:  # their own names follow no one pattern
                return bind(op, *args)
    return run_untraced(kernel, args, kwargs)


LOWERINGS["cupy kernel"] = call_kernel


def _dispatches(function: object) -> bool:
    """Return whether NumPy dispatches on this function's arguments, as it does not for `zeros`."""
    return isinstance(function, np.ufunc) or hasattr(function, "_implementation")


def _wrap(owner: Any, name: str, traced: Callable[..., Any]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        is_traced = holds_tracer(given) if REGION.get() else Tracer in map(type, given)
        return (traced if is_traced else function)(*args, **kwargs)

    wrapper.__module__, wrapper.__qualname__ = owner.__name__, name  # where pickle looks for it
    setattr(owner, name, wrapper)


def _call_twin(twin: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(twin, np.ufunc):
        return LOWERINGS["function"](twin, args, kwargs)
    out = kwargs.pop("out", None)
    if outs := args[twin.nin :] or (() if out is None else (out,)):
        kwargs["out"] = outs
    return LOWERINGS["ufunc"](twin, "__call__", args[: twin.nin], kwargs)


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, blocking: bool = False) -> Array:
    x = array(a)
    x = x if on_device(x.term.data) else bind(_upload, x)
    x = x if dtype is None else x.astype(dtype, copy=False)
    return x.copy(order) if order in ("C", "F") and not x.flags[f"{order}_CONTIGUOUS"] else x


def _array(
    obj: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    *,
    blocking: bool = False,
) -> Array:
    x = _asarray(obj, dtype, order)
    x = x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x
    return x.copy("K") if copy else x
