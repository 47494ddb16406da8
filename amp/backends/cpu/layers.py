"""Run dropout and max pooling. Each returns None for a case that it leaves to the reference."""

from ctypes import c_float, c_int, c_int64, c_uint64, c_void_p
from typing import Any

import numpy as np

from amp.backends.cpu.runtime import Library, core, empty, including, is_addressable
from amp.backends.protocol import Attrs, Operands
from amp.base.formats import BOOL, FORMATS, Array

_kernels = Library(
    "layers",
    including("cpu/layers.cpp"),
    amp_pool_argmax=(None, c_void_p, c_int, c_void_p, c_void_p),
    amp_dropout_mask=(None, c_void_p, c_int64, c_uint64, c_uint64),
    amp_dropout=(None, c_void_p, c_int, c_void_p, c_int, c_int64, c_float, c_uint64, c_uint64),
)


def dropout(operands: Operands, attrs: Attrs, dtype: Any) -> Array:
    x, scale, key = operands
    if not is_addressable(x) or dtype not in FORMATS or np.ndim(scale):
        return None
    x, out = x if x.flags.c_contiguous else core.amp_cast(x, x.dtype, False), empty(x.shape, dtype)
    ends = (x.ctypes.data, FORMATS[x.dtype].code, out.ctypes.data, FORMATS[dtype].code)
    _kernels.amp_dropout(*ends, x.size, float(scale), int(key), attrs["threshold"])
    return out


def dropout_mask(operands: Operands, attrs: Attrs, _: Any) -> Array:
    out = empty(attrs["to"], BOOL)
    _kernels.amp_dropout_mask(out.ctypes.data, out.size, int(operands[0]), attrs["threshold"])
    return out


def pool_argmax(operands: Operands, attrs: Attrs, _: Any) -> Array:
    (x,) = operands
    if not is_addressable(x):
        return None
    strides = [stride // x.itemsize for stride in x.strides]
    sweeps = [
        (n := x.shape[w.axis], strides[w.axis], w.count(n + sum(pad)), w.size, w.stride, pad[0])
        for w, pad in zip(attrs["along"], attrs["sides"], strict=True)
    ]
    places = [sweep[2] for sweep in sweeps]
    if min(places) < 1:
        return None
    sweeps[:0] = [(1, 0, 1, 1, 1, 0)] * (3 - len(sweeps))
    pooling = np.array([len(x), strides[0], x.shape[1], strides[1], *np.ravel(sweeps)], np.int64)
    out = np.empty((*x.shape[:2], *places), np.int32)
    _kernels.amp_pool_argmax(
        x.ctypes.data, FORMATS[x.dtype].code, pooling.ctypes.data, out.ctypes.data
    )
    return out
