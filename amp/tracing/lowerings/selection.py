"""Compile `x[mask]` where its length does not matter, as in `x[x < 0] *= 0.1` or `x[mask].mean()`.

The length depends on the data, so no graph can hold that array. A selection computes on all of `x`
instead, and applies the mask when it is assigned or summed.
"""

import math
from typing import Any, NoReturn

import numpy as np

from amp.base.formats import Array
from amp.base.sites import caller
from amp.primitives.movement import setitem
from amp.tracing.bind import choose
from amp.tracing.escapes import refuse_compiling
from amp.tracing.term import Deferring, Term, resolved
from amp.tracing.tracer import Tracer

_PROBLEM = "a boolean index gives a shape that depends on the data here"


def refuse_selection(*_: object, **__: object) -> NoReturn:
    refuse_compiling(_PROBLEM)


class Selection(Deferring, np.lib.mixins.NDArrayOperatorsMixin):
    """It takes elementwise ops, `sum`, `mean` and assignment under the same mask, and no more."""

    __class__ = property(lambda self: np.ndarray)
    __array__ = __bool__ = __getitem__ = __setitem__ = __iter__ = __len__ = refuse_selection
    dtype = property(lambda self: self._whole.dtype)

    def __init__(self, whole: Tracer, mask: Tracer) -> None:
        self._whole, self._mask, self._site = whole, mask, caller()

    @classmethod
    def of(cls, x: Array, mask: Tracer) -> "Selection":
        mask = Tracer(mask.term, mask.region)  # A later write to the mask must not change this.
        return cls(_kept(mask, x, x.ndim), mask)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse_selection()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        if method != "__call__" or options or ufunc.signature or ufunc.nout > 1:
            refuse_selection()
        operands = [self._operand(resolved(x)) for x in inputs]
        whole = ufunc(*operands)
        # The masked elements must not put NaN in the gradient of an operand that is broadcast.
        guarded = [
            _kept(self._mask, x, whole.ndim) if _has_gradient(x) and x.ndim < whole.ndim else x
            for x in operands
        ]
        if any(a is not b for a, b in zip(operands, guarded, strict=True)):
            whole = ufunc(*guarded).astype(whole.term.dtype, copy=False)
        if out is None:
            return Selection(whole, self._mask)
        if type(out) is not Selection:
            refuse_selection()
        self._operand(out)[...] = whole
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in (np.sum, np.mean) or len(args) > 1 or kwargs:
            refuse_selection()
        return getattr(self, function.__name__)()

    def sum(self, *args: Any, **kwargs: Any) -> Array:
        if args or kwargs:
            refuse_selection()
        return np.where(_spread(self._mask, self._whole.ndim), self._whole, False).sum()

    def mean(self, *args: Any, **kwargs: Any) -> Array:
        total = self.sum(*args, **kwargs)
        count = np.sum(self._mask) * math.prod(self._whole.shape[self._mask.ndim :])
        return total / (count.astype(total.dtype) if total.dtype.kind == "f" else count)

    def assign_to(self, x: Tracer, index: Any) -> None:
        """Do `x[index] = self`."""
        if not (self._has_mask(resolved(index)) and x.shape == self._whole.shape):
            refuse_selection()
        # The precision rule is given the rank that the selection has in eager code.
        value = Term(None, operand=(self._whole.term.dtype, x.ndim - self._mask.ndim + 1))
        dtype = choose(setitem, [x.term, value], x.current_region).dtype or x.term.dtype
        x[...] = np.where(_spread(self._mask, x.ndim), self._whole.astype(dtype, copy=False), x)

    def refuse(self) -> NoReturn:
        """Refuse one that leaves the function, at the line that made it."""
        refuse_compiling(_PROBLEM, site=self._site)

    def _operand(self, x: Any) -> Any:
        if type(x) is Selection and x._whole.ndim == self._whole.ndim and self._has_mask(x._mask):
            return x._whole
        if type(x) is Selection or np.ndim(x) > self._whole.ndim - self._mask.ndim:
            refuse_selection()
        return x

    def _has_mask(self, mask: Any) -> bool:
        recording = self._mask.region.call.recording
        assert recording is not None
        return type(mask) is Tracer and recording.are_equal(mask.term, self._mask.term)


def _kept(mask: Tracer, x: Array, rank: int) -> Array:
    """Return `x` with ones where it is not selected. No gradient flows back from those."""
    return np.where(_spread(mask, rank), x, True)


def _spread(mask: Tracer, rank: int) -> Tracer:
    return mask.reshape(mask.shape + (1,) * (rank - mask.ndim))


def _has_gradient(x: Any) -> bool:
    return type(x) is Tracer and bool(x.term.open_tapes())
