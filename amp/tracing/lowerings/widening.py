"""Keep a lowering of several steps out of 16 bits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.policy.scope import keeping_fp32
from amp.tracing.context import OUTSIDE, REGION, setting
from amp.tracing.lowerings.dispatch import array
from amp.tracing.tracer import Tracer


def in_float32(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Return `lowering` as if it were inside a `keep_fp32` block."""

    @functools.wraps(lowering)
    def kept(*args: Any, **kwargs: Any) -> Any:
        tracers = (x for x in (*args, *kwargs.values()) if type(x) is Tracer)
        region = REGION.get() or next((x.current_region for x in tracers), OUTSIDE)
        if region is OUTSIDE:
            return lowering(*args, **kwargs)
        with setting(REGION, region.within(keeping_fp32(region.scope))):
            return lowering(*args, **kwargs)

    return kept


def as_double(x: Any) -> Array:
    """Promote `x` for a function that NumPy computes in float64, which autocast counts as float32.

    A cast would be obeyed under autocast too, and a product is left to the rule.
    """
    return array(x) * np.float64(1)
