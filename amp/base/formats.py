"""The floating-point formats, and the ways people spell them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from amp.base.errors import unknown_name

Array: TypeAlias = Any
"""A NumPy array or scalar, a Python number, or a tracer that stands for one."""

FLOAT16: np.dtype = np.dtype(np.float16)
BFLOAT16: np.dtype = np.dtype(ml_dtypes.bfloat16)
FLOAT32: np.dtype = np.dtype(np.float32)
COMPLEX64: np.dtype = np.dtype(np.complex64)

HALVES = frozenset({FLOAT16, BFLOAT16})

_FORMATS = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32}
_SYNONYMS = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


def parse_format(spelling: object) -> np.dtype:
    """The dtype for a name such as "float16" or "BF16", or for a NumPy type."""
    if isinstance(spelling, np.dtype):
        name = spelling.name
    elif isinstance(spelling, type) and issubclass(spelling, np.generic):
        name = spelling.__name__
    else:
        name = str(spelling)
    key = name.strip().lower()
    key = _SYNONYMS.get(key, key)
    if key not in _FORMATS:
        raise unknown_name("dtype", name, _FORMATS)
    return _FORMATS[key]


def is_float(dtype: np.dtype) -> bool:
    """Like `dtype.kind == "f"`, which is false for bfloat16."""
    return dtype.kind == "f" or dtype == BFLOAT16


def is_inexact(dtype: np.dtype) -> bool:
    """Whether values of this dtype can carry a gradient."""
    return dtype.kind in "fc" or dtype == BFLOAT16


def is_inexact_number(x: object) -> bool:
    """Whether `x` is a Python or NumPy scalar that can carry a gradient."""
    return isinstance(x, float | complex | np.generic) and is_inexact(np.asarray(x).dtype)


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in HALVES else dtype


def widest(first: np.dtype, second: np.dtype) -> np.dtype:
    """The narrowest dtype that holds both. For float16 with bfloat16 that is float32."""
    return first if first == second else np.promote_types(widened(first), widened(second))


def normal_range(dtype: np.dtype) -> tuple[float, float]:
    """The smallest and largest magnitudes that `dtype` holds at its full precision."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_normal), float(info.max)
