"""`check_nan_inf` stops at the op that makes the first inf or NaN."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from amp.base.devices import to_host
from amp.base.errors import NonFiniteError
from amp.base.formats import Array, is_inexact, is_narrow, normal_range, widened
from amp.ir.graph import Node
from amp.primitives import Kind
from amp.primitives.elementwise import cast
from amp.tracing.context import OBSERVERS, setting
from amp.tracing.term import Term


def check_nan_inf(function: Callable[..., Any] | None = None, /) -> Any:
    """In a block or a decorated function, raise `NonFiniteError` at the first inf or NaN.

    It watches the traced ops, forward and backward. One that only passes on an inf or NaN is not
    at fault. A -inf is taken for a mask, so turning it into NaN is.

    >>> import amp, numpy as np
    >>> x = np.full((1, 1), 300.0)
    >>> with check_nan_inf():  # doctest: +ELLIPSIS
    ...     amp.autocast("float16")(lambda x: x @ x)(x)
    Traceback (most recent call last):
    amp.base.errors.NonFiniteError: ... matmul overflows float16 (largest value 9e+04, limit 65504)
    ...
    """
    return _checking() if function is None else _checking()(function)


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    with setting(OBSERVERS, (*OBSERVERS.get(), _inspect)):
        yield


def _inspect(node: Node, operands: Sequence[Term], out: Term) -> None:
    if node.op.kind is Kind.MOVEMENT or not is_inexact(out.dtype):
        return
    result = _wide(out.data)
    if np.isfinite(result).all():
        return
    result, inputs = to_host(result), [_wide(to_host(term.data)) for term in operands]
    finite: Array = True
    sound: Array = True
    for x in node.op.values(inputs):
        is_finite = np.isfinite(x)
        is_sound = is_finite | (x == -np.inf)
        if node.op.kind is not Kind.ELEMENTWISE:
            is_finite, is_sound = is_finite.all(), is_sound.all()
        finite, sound = finite & is_finite, sound & is_sound
    at_fault = np.where(np.isnan(result), sound, finite & np.isinf(result))
    if at_fault.any():
        raise _error(node, inputs, result, at_fault)


def _error(node: Node, inputs: list[Array], result: Array, at_fault: Array) -> NonFiniteError:
    dtype = node.output.dtype
    what = f"the cast {node.explanation}" if node.op is cast and not node.explicit else node.op.name
    if node.backward_of is not None:
        what = f"the gradient of {node.backward_of}"
    with np.errstate(all="ignore"):
        unrounded = np.broadcast_to(node.op.reference(*inputs, **node.attrs), result.shape)
    largest = np.max(np.abs(unrounded[at_fault]))
    if is_overflow := is_narrow(dtype) and bool(np.isfinite(largest)):
        limit = normal_range(dtype)[1]
        problem = f"{what} overflows {dtype} (largest value {largest:.3g}, limit {limit:g})"
        remedy = "Keep it in float32 with `with amp.keep_fp32():`."
        if node.explicit and node.backward_of is None:
            remedy = "Its dtype was asked for, or autocast is off here, so no policy can widen it."
        if node.backward_of is not None:
            remedy += " Under a loss scaler, a rare overflow is normal and only skips the step."
    else:
        problem = f"{what} gives {result[at_fault].flat[0]} in {dtype}"
        remedy = "Its operands are at fault, not its precision; they lie in: " + ", ".join(
            f"[{np.min(x):.3g}, {np.max(x):.3g}]" for x in node.op.values(inputs) if np.size(x)
        )
    error = NonFiniteError(node.site.explain(problem, remedy))
    error._is_overflow = is_overflow
    return error


def _wide(x: Array) -> Array:
    return x.astype(widened(x.dtype), copy=False) if hasattr(x, "dtype") else x
