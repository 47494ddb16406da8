"""Quantise a weight to int8 once, for inference."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from amp import backends
from amp.base.arguments import count
from amp.base.devices import device_of, to_device, to_host
from amp.base.formats import FLOAT32, INT8, Array, is_float
from amp.base.recipes import ROUNDINGS, Rounded, Rounding
from amp.ops.conventions import floats, on_tracers
from amp.passes.recipes import on_grid
from amp.primitives.elementwise import cast
from amp.primitives.scaled import integer_codes, packed_matmul
from amp.tracing.bind import bind
from amp.tracing.tracer import Tracer, term_of

LONGEST_SUM = (2**31 - 1) // 127**2
"""A weight has at most this many rows, so that a sum of products fits in 32 bits."""
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class PackedInt8:
    """Stands for a matrix on the right of `@`, and holds it as int8 codes."""

    codes: Array
    """The transpose of the matrix, so that each column's codes are contiguous."""
    scale: Array
    """The float32 value that the largest code stands for, in each column."""
    bits: int = 8

    __amp_container__ = True
    __array_ufunc__ = None  # NumPy then leaves `x @ packed` to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[::-1]

    def __rmatmul__(self, x: Array) -> Array:
        return _product(x, self.codes, self.scale, self.bits)

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("a packed weight works only on the right of `@`, as in `x @ weight`")


def pack_int8(weight: Array, scale: Array = None, *, bits: int = 8) -> PackedInt8:
    """Quantise a matrix once, so that `x @ packed` runs on integer instructions.

    That gives what `x @ weight` does under `autocast(matmul="int8")`, and reads half the bytes of a
    16-bit weight. `scale` and `bits` are those of `fake_quantize(weight, scale, axis=1)`, and the
    scale may also be one number. A gradient flows to `x`, and none to the weight.

    >>> packed = pack_int8(np.array([[1.0, 0], [-0.5, 2]]))
    >>> packed.codes.tolist(), (np.ones(2, np.float32) @ packed).round(2)
    ([[127, -64], [0, 127]], array([0.5, 2. ], dtype=float32))
    """
    if Tracer in (type(weight), type(scale)):
        raise TypeError('pack a weight once, outside traced code; or use autocast(matmul="int8")')
    if count("bits", bits, at_least=2) > 8:
        raise ValueError(f"bits must be at most 8, not {bits}")
    matrix = np.asarray(to_host(weight))
    if matrix.ndim != 2 or not matrix.size or not is_float(matrix.dtype):
        raise ValueError(f"weight must be a matrix of floats, not {matrix.dtype} {matrix.shape}")
    if len(matrix) > LONGEST_SUM:
        raise ValueError(f"weight has {len(matrix)} rows, and int32 can sum {LONGEST_SUM} products")
    columns = backends.current().run(cast, [matrix], {}, FLOAT32).T
    maxima = np.maximum(columns.max(1), -columns.min(1))
    if not np.isfinite(maxima).all():
        raise ValueError(f"column {np.isfinite(maxima).argmin()} of weight holds an inf or a NaN")
    if scale is not None:
        maxima = _checked(np.asarray(to_host(scale), FLOAT32), len(maxima))
    codes, rounding = np.empty(columns.shape, INT8), _int8(bits)
    for start in range(0, len(codes), step := max(_ELEMENTS_AT_ONCE // len(matrix), 1)):
        part = slice(start, start + step)
        codes[part] = integer_codes(columns[part], rounding, maxima[part])[0]
    device = device_of(weight)
    return PackedInt8(to_device(codes, device), to_device(maxima, device), bits)


def _checked(scale: np.ndarray, columns: int) -> np.ndarray:
    if scale.shape not in ((), (1,), (columns,)):
        raise ValueError(f"scale has shape {scale.shape}, but the weight has {columns} columns")
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise ValueError("scale must be finite, and not negative")
    return np.broadcast_to(scale, columns).copy()


def _int8(bits: int) -> Rounding:
    return ROUNDINGS["int8"].with_given_maxima(2 ** (bits - 1) - 1)


@on_tracers
def _product(x: Array, codes: Array, scale: Array, bits: int) -> Array:
    if codes.dtype != INT8 or codes.ndim != 2 or scale.shape != codes.shape[:1]:
        raise ValueError(
            "a packed weight needs int8 codes of rank 2, and a scale for each row of them"
        )
    if codes.shape[1] > LONGEST_SUM:
        raise ValueError(f"int32 can sum {LONGEST_SUM} products, not {codes.shape[1]}")
    if (x := floats(x)).shape[-1:] != codes.shape[1:]:
        raise ValueError(f"matmul: the shapes {x.shape} and {codes.shape[::-1]} do not fit")
    rows = x if x.ndim > 1 else x[None]
    left, maxima = on_grid(ROUNDINGS["int8"], term_of(rows).grid, -2)
    given = [Tracer(term, rows.region) for term in maxima]
    result = bind(packed_matmul, rows, codes.T, *given, scale, rounded=Rounded((left, _int8(bits))))
    return result if x.ndim > 1 else result[0]
