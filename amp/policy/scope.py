"""A scope holds the autocasts and `keep_fp32` blocks that are open where an op runs.

Every node of a graph carries its scope. That lets a pass choose the op's precision long after the
blocks have closed, and work out what it would be with one more autocast around them all.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from amp.base.formats import COMPLEX64, FLOAT32, MINIFLOATS, is_float, is_narrow
from amp.policy.policy import (
    Policy,
    laid_over,
    mentions_recipes,
    with_nested_recipes,
    without_recipes,
)


class Request(NamedTuple):
    """What one autocast asks for, before the autocasts around it are taken into account."""

    policy: Policy | None
    """None turns autocast off."""
    inherited: tuple[str, ...] = ()
    """The fields of the policy, "dtype" or "level", that are taken from the enclosing one."""
    tf32: bool | None = None
    """None keeps the enclosing setting."""
    assumed: bool = False
    """An optimizer supplied the policy, for a function that seemed to have none."""
    imposed: bool = False
    """An audit supplied the policy, which overrides every 16-bit autocast inside it."""
    audited: bool = False
    """It decorates the audited function itself, and is overridden even if it is float32."""


@dataclass(frozen=True, eq=False)
class Scope:
    """How precision is chosen at one place in a program. Scopes are interned, and never change."""

    requests: tuple[Request, ...] = ()
    """The open autocasts, outermost first. The next four fields follow from them."""
    policy: Policy | None = None
    """None outside autocast, where NumPy's promotion holds."""
    tf32: bool = False
    assumed: bool = False
    imposed: bool = False
    keep_fp32: bool = False
    fixed: np.dtype | None = None
    """Inside a gradient rule or a decomposition, this is the dtype of every float result."""

    def reported(self, dtype: np.dtype) -> np.dtype:
        """Return what `.dtype` reports here. Under autocast, it hides which format was chosen."""
        if self.policy is None or dtype in MINIFLOATS:  # the code itself chose a minifloat
            return dtype
        return FLOAT32 if is_float(dtype) else COMPLEX64 if dtype.kind == "c" else dtype

    def after_write(self, held: np.dtype, given: np.dtype) -> np.dtype:
        """Return the dtype of an array that held `held`, once values of `given` replace it all."""
        if self.policy is None or held == given:
            return held
        return given if is_narrow(given) and is_float(held) else self.reported(held)


PLAIN = Scope()
"""The scope of code that no autocast encloses."""


@functools.lru_cache(maxsize=1024)
def entering(outer: Scope, request: Request) -> Scope:
    """Return the scope inside an autocast. The outer lists and site entries stay in force."""
    policy = request.policy
    if any(outermost.imposed and outermost.policy is None for outermost in outer.requests):
        policy = None  # An audit is running the function as it would run without amp.
    elif policy is not None and outer.policy is not None:
        if outer.imposed and (policy.dtype != "float32" or request.audited):
            merged = laid_over(policy, outer.policy, ())
        else:
            merged = laid_over(outer.policy, policy, request.inherited)
        # An audit has the audited function's own recipes in its policy, and first runs with none.
        is_audited_apart = outer.imposed and (request.audited or not mentions_recipes(outer.policy))
        inner = without_recipes(policy) if is_audited_apart else policy
        policy = with_nested_recipes(merged, outer.policy, inner)
    return replace(
        outer,
        requests=(*outer.requests, request),
        policy=policy,
        tf32=bool(outer.tf32 and policy) if request.tf32 is None else request.tf32,
        assumed=request.assumed,
        imposed=request.imposed or outer.imposed,
    )


@functools.lru_cache(maxsize=1024)
def keeping_fp32(outer: Scope) -> Scope:
    """Return the scope inside a `keep_fp32` block."""
    return outer if outer.keep_fp32 else replace(outer, keep_fp32=True)


@functools.cache
def fixed_to(dtype: np.dtype, tf32: bool) -> Scope:
    """Return the scope of a gradient rule or a decomposition, which no policy reaches."""
    return Scope(tf32=tf32, fixed=dtype)


@functools.lru_cache(maxsize=1024)
def under(policy: Policy, scope: Scope) -> Scope:
    """Return what `scope` would be if the whole program were decorated with `policy`."""
    if scope.fixed is not None:
        return scope
    inner = functools.reduce(entering, (Request(policy), *scope.requests), PLAIN)
    return keeping_fp32(inner) if scope.keep_fp32 else inner
