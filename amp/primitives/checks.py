"""This op checks a condition on values when they are known, which in compiled code is each run."""

import numpy as np

from amp.base.formats import Array
from amp.base.sites import caller
from amp.primitives import shapes
from amp.primitives.declaration import declare, single_op


def _checked(x: Array, failed: Array, problem: str, remedy: str, fatal: bool) -> Array:
    """Copy `x`. If any of `failed` is set, first raise, or warn if that is not `fatal`."""
    if np.any(failed):
        site = caller()
        if fatal:
            raise ValueError(site.explain(problem, remedy))
        site.warn(site.explain(problem, remedy), RuntimeWarning)
    return x.copy("K")


# Compiled code drops the check if nothing uses its result.
checked = declare("checked", _checked, vjp=single_op(lambda g: g), shape_rule=shapes.like_first)
