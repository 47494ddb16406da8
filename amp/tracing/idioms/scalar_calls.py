"""These handlers run in place of `math.exp`, `np.float32` and the like, which return plain numbers.

They step in only where that number would lose a gradient or could not be compiled.
"""

import functools
from typing import Any

import numpy as np

from amp.tracing.idioms.buffer import needs_tracer
from amp.tracing.idioms.interception import substitute
from amp.tracing.idioms.operands import arrays_in
from amp.tracing.lowerings.dispatch import array

_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cos cosh degrees exp exp2 expm1 fabs hypot log log10
    log1p log2 pow radians sin sinh sqrt tan tanh
"""


def _math(ufunc: np.ufunc, original: Any, *args: Any) -> Any:
    if not any(map(needs_tracer, args)) or any(map(np.ndim, args)):
        return original(*args)
    if ufunc is np.log and len(args) == 2:
        return np.log(args[0]) / np.log(args[1])
    return ufunc(*(x * 1.0 for x in args)) if len(args) == ufunc.nin else original(*args)


def _scalar_type(original: Any, *args: Any) -> Any:
    if not any(map(needs_tracer, arrays_in(args))):
        return original(*args)
    return array(*args).astype(original)[()]


for _name in _SAME_NAME.split():
    substitute(f"math.{_name}", functools.partial(_math, getattr(np, _name)))
for _name in ("float16", "float32", "float64"):
    substitute(f"numpy.{_name}", _scalar_type, by_name=False)
