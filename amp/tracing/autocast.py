"""`autocast` and `keep_fp32`."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, overload

from amp.ir.errors import PrecisionWarning, TracingError
from amp.ir.sites import caller
from amp.policy.policy import Policy, overridden
from amp.policy.rule import Operand, entry_casts
from amp.tracing.bind import convert
from amp.tracing.boundary import Boundary
from amp.tracing.context import REGION, Region, move_to
from amp.tracing.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")

_ENCLOSING: ContextVar[tuple[Region | None, ...]] = ContextVar("amp.enclosing", default=())


class _Block:
    """A change of region that `with` makes. It holds no state, so it may be reused and shared."""

    def _changed(self, region: Region | None) -> Region | None:
        raise NotImplementedError

    def __enter__(self) -> None:
        region = REGION.get()
        move_to(self._changed(region))
        _ENCLOSING.set((*_ENCLOSING.get(), region))

    def __exit__(self, *exception: object) -> None:
        *rest, region = _ENCLOSING.get()
        move_to(region)
        _ENCLOSING.set(tuple(rest))


class _Autocast(_Block):
    def __init__(self, policy: Policy | None, *, assumed: bool = False) -> None:
        self.policy = policy
        self.assumed = assumed

    def _changed(self, region: Region | None) -> Region:
        if region is None:
            raise TracingError(
                caller().explain(
                    "`with amp.autocast()` has nothing to intercept outside traced code",
                    "Use it as a decorator, on a function that takes its arrays as arguments.",
                )
            )
        return dataclasses.replace(region, policy=self.policy, assumed=False)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self(function.__func__))
        check_traceable(function, "autocast")
        reported: set[str] = set()

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            policy, outer = self.policy, REGION.get()
            if policy and outer and outer.assumed and policy.dtype != "float32":
                _check_agreement(policy, outer.policy)
            narrows = (
                policy is not None and policy.level == "O2" and not (outer and outer.keep_fp32)
            )
            adapt = _cast_on_entry if narrows else None
            with Boundary(adapt, policy=policy, assumed=self.assumed) as boundary:
                call = boundary.region.call
                low_ops = call.low_ops
                inner, inner_args, inner_kwargs = boundary.enter((function, args, kwargs))
                result = boundary.release(inner(*inner_args, **inner_kwargs))
            if policy is not None and not (outer and outer.policy and not outer.assumed):
                for problem in _problems(policy, function, call.low_ops > low_ops, call.matched):
                    if problem not in reported:
                        reported.add(problem)
                        caller().warn(problem, PrecisionWarning)
            return result

        wrapper.__amp_policy__ = self.policy  # type: ignore[attr-defined]
        return wrapper


@overload
def autocast(dtype: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def autocast(
    dtype: Any = None,
    *,
    level: str | None = None,
    policy: Policy | str | os.PathLike[str] | None = None,
    allow: Any = (),
    deny: Any = (),
    enabled: bool = True,
) -> _Autocast: ...
def autocast(
    dtype: Any = None,
    *,
    level: str | None = None,
    policy: Policy | str | os.PathLike[str] | None = None,
    allow: Any = (),
    deny: Any = (),
    enabled: bool = True,
) -> Any:
    """Run a NumPy function in mixed precision. It takes and returns plain arrays.

    `dtype` and `level` default to those of `policy`, and else to "float16" and "O1". `allow` and
    `deny` move ops to those lists. Inside traced code it also works as a `with` block.

    >>> import numpy as np
    >>> @autocast("bfloat16")
    ... def layer(x, w):
    ...     h = x @ w
    ...     return h, h.sum()
    >>> [result.dtype.name for result in layer(np.ones((2, 3)), np.ones((3, 4)))]
    ['bfloat16', 'float32']
    """
    is_function = callable(dtype) and not isinstance(dtype, type)
    if is_function or isinstance(dtype, classmethod):
        return autocast(level=level, policy=policy, allow=allow, deny=deny, enabled=enabled)(dtype)
    if isinstance(policy, str | os.PathLike):
        policy = Policy.load(policy)
    elif not isinstance(policy, Policy | None):
        raise TypeError(f"policy must be a path or an amp.Policy, not {type(policy).__name__}")
    chosen = overridden(policy or Policy(), dtype, level, allow, deny)
    return _Autocast(chosen if enabled else None)


def under_optimizer(function: Callable[P, R], policy: Policy) -> Callable[P, R]:
    """`function` as an optimizer runs it: under `policy`, unless it has one that agrees."""
    inner: Any = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    for candidate in (inner, type(inner).__call__):
        if hasattr(candidate, "__amp_policy__"):
            _check_agreement(candidate.__amp_policy__, policy)
            return function
    return _Autocast(policy, assumed=True)(function)


class _KeepFp32(_Block):
    def _changed(self, region: Region | None) -> Region | None:
        return region and dataclasses.replace(region, keep_fp32=True)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        check_traceable(function, "keep_fp32")

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return wrapper


@overload
def keep_fp32() -> _KeepFp32: ...
@overload
def keep_fp32(function: Callable[P, R], /) -> Callable[P, R]: ...
def keep_fp32(function: Callable[..., Any] | None = None, /) -> Any:
    """A block or decorator whose ops run in float32. Outside traced code it does nothing.

    >>> import numpy as np
    >>> @autocast("float16")
    ... def project(x, w):
    ...     h = x @ w
    ...     with keep_fp32():
    ...         return h @ w
    >>> project(np.ones((1, 1)), np.full((1, 1), 300.0))
    array([[90000.]], dtype=float32)
    """
    return _KeepFp32() if function is None else _KeepFp32()(function)


def check_traceable(function: object, name: str) -> None:
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"amp.{name} takes a function or a method, not {function!r}")
    deferred = (
        inspect.isgeneratorfunction,
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
    )
    if any(test(function) for test in deferred):
        raise TypeError(
            f"amp.{name} cannot wrap a generator or a coroutine, whose body runs after the call "
            "has returned. Wrap the function that computes one step."
        )


def _cast_on_entry(tracer: Tracer) -> Tracer:
    region, term = tracer.current_region, tracer.term
    assert region.policy is not None
    for dtype in entry_casts(region.policy, Operand(*term.operand)):
        term = convert(term, dtype, region, "level O2")
    if term is tracer.term:
        return tracer
    narrowed = Tracer(term, region)
    if tracer.region is region:
        narrowed.home = tracer.home
    else:
        narrowed.lock = "level O2 made it a 16-bit copy of an array that is traced further out"
    return narrowed


def _check_agreement(decorated: Policy | None, optimizers: Policy | None) -> None:
    if decorated and optimizers and decorated.dtype != optimizers.dtype:
        raise ValueError(
            f"the function is decorated with autocast({decorated.dtype!r}), but the optimizer has "
            f"dtype={optimizers.dtype!r}. Give both the same dtype."
        )


def _problems(policy: Policy, function: Any, ran_low: bool, matched: set[Any]) -> list[str]:
    name = getattr(function, "__qualname__", type(function).__name__)
    problems = [
        f"the policy's site entry ({entry}) matched no op in {name}; has the source changed?"
        for entry in policy.sites
        if entry not in matched
    ]
    if not ran_low and policy.dtype != "float32":
        problems.append(
            f"no op in {name} ran in {policy.dtype}. Autocast sees the arrays that arrive as "
            "arguments or on `self`, and starts to use 16 bits at a matmul."
        )
    return problems
