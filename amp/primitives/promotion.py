"""Dtype rules, which give the dtype that NumPy would give an op's result.

Each function takes stand-ins for the operands: an array of each one's dtype, or a Python number.
"""

import numpy as np

from amp.base.formats import BOOL, EXTENSIONS, FLOAT32, Array, widened


def common(*operands: Array) -> np.dtype:
    """Promote as NumPy does, and also formats like bfloat16, which it cannot pair with others."""
    dtypes = {x.dtype for x in operands if hasattr(x, "dtype")}
    if EXTENSIONS.isdisjoint(dtypes):
        return np.result_type(*operands)
    if len(numeric := dtypes - {BOOL}) == 1 and complex not in map(type, operands):
        return numeric.pop()
    return np.result_type(
        FLOAT32, *(widened(x.dtype) if hasattr(x, "dtype") else x for x in operands)
    )


def inexact(*operands: Array) -> np.dtype:
    """Promote for an op that gives floats even from integers."""
    return common(*operands, 1.0)


def first(*operands: Array) -> np.dtype:
    return common(operands[0])


def accumulated(x: Array) -> np.dtype:
    """Promote for a sum or a product, which NumPy takes in full-width integers."""
    dtype = common(x)
    return np.dtype({"b": np.intp, "i": np.intp, "u": np.uintp}.get(dtype.kind, dtype))


def real(x: Array) -> np.dtype:
    return np.real(x).dtype


def complex_(*operands: Array) -> np.dtype:
    return np.promote_types(widened(inexact(*operands)), np.complex64)


def solver(*operands: Array) -> np.dtype:
    """Promote as `np.linalg` does, which has no 16-bit routines and takes integers as float64."""
    return np.result_type(*(widened(inexact(x)) for x in operands))
