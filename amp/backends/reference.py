"""The rounding contract in NumPy: widen, compute in float32, round once.

Every other backend is tested against this one, and hands it the ops that it has no kernel for.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.updates import Coefficients, Method, Weights
from amp.ir.formats import FLOAT32, HALVES, Array
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import cast


def run(
    op: Primitive, operands: Sequence[Array], attrs: Mapping[str, Any], dtype: np.dtype | None
) -> Array:
    """Compute `op` and round its result to `dtype`; None leaves the dtype to NumPy.

    The operands are never written to. Only a movement returns an operand or a view of one.
    """
    if op.kind is Kind.MOVEMENT:
        return op.reference(*operands, **attrs)
    # Overflow is routine under a loss scaler, and a kernel could not report it anyway.
    with np.errstate(all="ignore"):
        if op is cast:
            return operands[0].astype(dtype)
        result = op.reference(*map(_widen, operands), **attrs)
        return result if dtype is None else result.astype(dtype, copy=False)


def squared_norms(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Each array's sum of squares, in float64, so that it is finite if the array is.

    The arrays are C-contiguous, and float32 or 16-bit.
    """
    with np.errstate(all="ignore"):
        return np.array([np.square(_widen(x), dtype=np.float64).sum() for x in arrays])


def update(
    method: Method, coefficients: Coefficients, grads: Sequence[np.ndarray], weights: Weights
) -> None:
    """Unscale, clip, update the masters and moments, and round the working copies, in place."""
    c = coefficients
    columns = zip(grads, weights.masters, weights.working, *weights.moments, strict=True)
    with np.errstate(all="ignore"):
        for grad, master, working, *moments in columns:
            g = _widen(grad) * c.gradient_factor + c.l2 * master
            if method is Method.ADAM:
                m, v = moments
                m[...] = c.beta1 * m + c.one_minus_beta1 * g
                v[...] = c.beta2 * v + c.one_minus_beta2 * g * g
                g = m / (np.sqrt(v) * c.second_correction + c.epsilon)
            elif method is not Method.SGD:
                (m,) = moments
                m[...] = c.beta1 * m + g
                g = g + c.beta1 * m if method is Method.NESTEROV else m
            master[...] = c.shrink * master - c.step_size * g
            if working is not master:
                working.flags.writeable = True
                working[...] = master
                working.flags.writeable = False


def _widen(x: Array) -> Array:
    return x.astype(FLOAT32) if getattr(x, "dtype", None) in HALVES else x
