"""Bind `setitem` and `index_add`, whose result is their first operand with a part changed.

If the caller donates that operand, which it will not read again, and it is a working copy, the op
is done in place. Tapes see the same op either way.
"""

from collections.abc import Sequence

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import STORAGE_ONLY, Array
from amp.policy.rule import Reason
from amp.primitives import Primitive
from amp.primitives.accumulation import index_add
from amp.primitives.movement import Index
from amp.tracing.bind import bind, bind_as, choose
from amp.tracing.context import OBSERVERS
from amp.tracing.tracer import Tracer, term_of
from amp.tracing.working_copies import Donated, Whole, as_working_copy, in_working_copy


def update(
    op: Primitive, x: Tracer, y: Array, *arrays: Array, index: Index, donate: bool
) -> Tracer:
    """Bind `setitem` or `index_add`. With `donate`, the result may take the memory of `x`."""
    if donate:
        x = _donated(choose(op, [x.term, term_of(y)], x.current_region).dtype, op, x, y, arrays)
    return _reusable(bind(op, x, y, *arrays, index=index))


def update_as(
    dtype: np.dtype | None,
    op: Primitive,
    x: Array,
    y: Array,
    *arrays: Array,
    index: Index,
    donate: bool,
) -> Tracer:
    """Do what `update` does, with a result of `dtype`."""
    x = _donated(dtype, op, x, y, arrays) if donate and type(x) is Tracer else x
    return _reusable(bind_as(dtype, op, x, y, *arrays, reason=Reason.WRITE, index=index))


def is_unwatched(x: Tracer) -> bool:
    """Return whether nothing needs to see the array as it was before a write, and after it."""
    sees_all = any(not hasattr(observe, "allows_donation") for observe in OBSERVERS.get())
    return not sees_all and x.current_region.call.notes is None


def _donated(
    dtype: np.dtype | None, op: Primitive, x: Tracer, y: Array, arrays: Sequence[Array]
) -> Tracer:
    """Return `x`, marked for an update in place if it is a working copy that fits the result."""
    term = x.term
    if type(term) is not Whole or dtype not in (None, term.dtype) or not is_unwatched(x):
        return x
    if op is index_add and dtype in STORAGE_ONLY:  # the sum must be rounded only once
        return x
    indices = list(map(term_of, arrays))
    is_elsewhere = any(on_device(z.data) > on_device(term.data) for z in (term_of(y), *indices))
    if is_elsewhere or any(index.borrowed is term.borrowed for index in indices):
        return x
    donated = Donated(term.data, term.borrowed)
    donated.value, donated.tapes = term.identity(), term.tapes
    return Tracer(donated, x.region)


def _reusable(result: Array) -> Array:
    """Make the fresh result of an update a working copy, unless the ops are going into a graph."""
    if type(result) is Tracer and not in_working_copy(result.term):
        call = result.region.call
        if call.recording is None and call.notes is None and result.size and result.ndim:
            result._term = as_working_copy(result.term)
    return result
