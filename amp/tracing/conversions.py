"""Some casts do nothing in one precision and something in another.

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


def cast_like(x: Array, model: Array) -> Array:
    """Return `x.astype(model.dtype, copy=False)`, and note in a graph whose dtype that is."""
    if type(model) is not Tracer or model.current_region.call.notes is None:
        return x.astype(model.dtype, copy=False)
    return cast_after(model, x, model.dtype, Reason.EXPLICIT)


def cast_after(model: Tracer, x: Array, dtype: np.dtype, reason: Reason) -> Tracer:
    """Cast `x` to `dtype`, which was worked out from the dtype of `model`."""
    result = bind_as(dtype, cast, x, reason=reason)
    if notes := model.current_region.call.notes:
        notes.models[result.term.identity()] = model.term
    return result
