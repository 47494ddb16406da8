"""Make and fill arrays. None of these ops has a gradient."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from amp.base.arguments import count, real
from amp.base.devices import device_of, is_array, to_device
from amp.base.formats import Array, is_float, normal_range, parse_format
from amp.ops.conventions import generator
from amp.tracing.tracer import Tracer, term_of


def logspace(
    start: float, stop: float, num: int, *, base: float = 10.0, dtype: Any = "float32"
) -> np.ndarray:
    """Return `base ** linspace(start, stop, num)`, computed in float64.

    >>> logspace(0, 3, 4, base=2, dtype="float16")
    array([1., 2., 4., 8.], dtype=float16)
    """
    return np.logspace(start, stop, count("num", num, at_least=0), base=base).astype(_dtype(dtype))


def randperm(n: int, *, rng: np.random.Generator, dtype: Any = "int64") -> np.ndarray:
    """Return the numbers below `n` in a random order. `dtype` must hold each of them exactly.

    >>> np.sort(randperm(3, rng=np.random.default_rng(0), dtype="bfloat16"))
    array([0, 1, 2], dtype=bfloat16)
    """
    n, dtype = count("n", n, at_least=0), _dtype(dtype)
    largest = 2 ** (ml_dtypes.finfo(dtype).nmant + 1) if is_float(dtype) else np.iinfo(dtype).max
    if n - 1 > largest:
        raise ValueError(f"{dtype} counts exactly only up to {largest}, so n cannot be {n}")
    return generator(rng).permutation(n).astype(dtype)


def uniform_(x: Array, *, min: float = -1.0, max: float = 1.0, rng: np.random.Generator) -> Array:
    """Fill `x`, in place, with uniform draws that lie in `[min, max)` even after rounding.

    >>> x = np.zeros(1000, np.float16)
    >>> bool(uniform_(x, min=0, max=1, rng=np.random.default_rng(0)).max() < 1)
    True
    """
    if not is_array(x) or not is_float(dtype := term_of(x).dtype):
        raise TypeError(
            f"x must be an array of floats, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    if type(x) is Tracer:
        x.assume_dtype()
    limit = normal_range(dtype)[1]
    min = real("min", min, at_least=-limit)
    max = real("max", max, above=min, at_most=limit)
    low, high, infinity = np.array([min, max, np.inf]).astype(dtype)
    low = low if float(low) >= min else np.nextafter(low, infinity)
    high = high if float(high) < max else np.nextafter(high, -infinity)
    if low > high:
        raise ValueError(f"{dtype} has no value between {min} and {max}")
    draws = np.clip(generator(rng).uniform(min, max, x.shape), float(low), float(high))
    x[...] = to_device(draws.astype(dtype), device_of(x))
    return x


def _dtype(spelling: Any) -> np.dtype:
    try:
        dtype = np.dtype(spelling)
    except TypeError:
        return parse_format(spelling)
    if not is_float(dtype) and dtype.kind not in "iu":
        raise ValueError(f"dtype must be a float or an integer, not {dtype}")
    return dtype
