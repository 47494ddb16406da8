"""The dtype that NumPy would give an op's result.

Each function takes stand-ins for the operands: an array of each one's dtype, or a Python number.
"""

import numpy as np

from amp.base.formats import BFLOAT16, FLOAT32, Array, widened


def common(*operands: Array) -> np.dtype:
    """NumPy's promotion, extended to bfloat16, which it cannot pair with float16 or integers."""
    dtypes = {x.dtype for x in operands if hasattr(x, "dtype")}
    if BFLOAT16 not in dtypes:
        return np.result_type(*operands)
    if dtypes <= {BFLOAT16, np.dtype(bool)} and complex not in map(type, operands):
        return BFLOAT16
    return np.result_type(
        FLOAT32, *(widened(x.dtype) if hasattr(x, "dtype") else x for x in operands)
    )


def inexact(*operands: Array) -> np.dtype:
    """For ops that give floats even from integers."""
    return common(*operands, 1.0)


def first(*operands: Array) -> np.dtype:
    return common(operands[0])


def complex_(*operands: Array) -> np.dtype:
    return np.promote_types(widened(inexact(*operands)), np.complex64)


def solver(*operands: Array) -> np.dtype:
    """LAPACK has no 16-bit routines, and `np.linalg` takes integers for float64."""
    return np.result_type(*(widened(inexact(x)) for x in operands))
