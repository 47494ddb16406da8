"""Moving arrays between the host and a GPU with their strides and their misalignment."""

import ctypes

import numpy as np
from numpy.lib.array_utils import byte_bounds


def sent(cp, x):
    """Its allocation ends with its last element, so that the sanitizer sees any overreach."""
    if not (x.dtype.isnative and x.size):
        return cp.asarray(x)
    low, high = byte_bounds(x)
    padding = low % 16
    memory = cp.asarray(np.frombuffer(bytes(padding) + ctypes.string_at(low, high - low), np.uint8))
    return cp.ndarray(x.shape, x.dtype, memory.data + (padding + x.ctypes.data - low), x.strides)


def brought_back(cp, x, original, copy):
    """If `x` is a view of `copy`, that same view of `original`."""
    if isinstance(copy, cp.ndarray) and cp.may_share_memory(x, copy):
        assert x.data.ptr == copy.data.ptr
        raw = original.view(f"V{x.itemsize}")
        return np.lib.stride_tricks.as_strided(raw, x.shape, x.strides).view(x.dtype)
    host = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes), strides=x.strides if x.size else None)
    host[...] = x.get()
    return host
