"""Casts that do nothing in one precision and something in another.

Eager execution skips them. `make_graph` records them, since `insert_casts` may yet change the
dtypes around them.
"""

import numpy as np

from amp.base.formats import Array, is_inexact
from amp.policy.rule import Reason
from amp.primitives.elementwise import cast
from amp.primitives.movement import identity
from amp.tracing.bind import bind_as
from amp.tracing.box import Origin
from amp.tracing.tracer import Tracer


def needless_cast(x: Tracer, reason: Reason) -> Tracer:
    """Return `x`, which has the dtype asked for. In a graph it is a cast, and a view of `x`."""
    region, dtype = x.current_region, x.term.dtype
    if region.call.notes is None or region.scope.fixed is not None or not is_inexact(dtype):
        return x
    view = bind_as(dtype, cast, x, reason=reason)
    view.origin = Origin(identity, x, (), {}, x.root, x.root._term)
    return view


def cast_like(x: Array, model: Array, reason: Reason = Reason.EXPLICIT) -> Array:
    """Return `x.astype(model.dtype, copy=False)`, and note in a graph whose dtype that is."""
    notes = model.current_region.call.notes if type(model) is Tracer else None
    if notes is None or type(x) is not Tracer:
        return x.astype(np.dtype(model.dtype), copy=False)
    result = bind_as(model.dtype, cast, x, reason=reason)
    notes.models[result.term.identity()] = model.term
    return result
